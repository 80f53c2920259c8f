"""Lists the (cell, column) pairs whose three rows are all hit, for `ActiveCells`.

A program takes a block of cells and 32 columns, packed as bits. The kernel runs twice: it first
counts each block's pairs in each column, and then, given where each count starts, writes them
there.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from wirelap.projection.backends import Admit
from wirelap.projection.backends.cuda.bits import either, packed
from wirelap.projection.backends.cuda.launch import Pointer, Scalar, blocks, launch
from wirelap.projection.plan import Plan

BLOCK = 2048  # cells


@triton.jit
def active_kernel(
    tallies: Pointer,
    out: Pointer,
    words: Pointer,
    index: Pointer,
    count: Scalar,
    size: Scalar,
    groups: Scalar,
    BLOCK: tl.constexpr,
) -> None:
    """`tallies` is (columns, groups). Without `out` it gets counts; with it, it holds starts."""
    program = tl.program_id(0).to(tl.int64)
    word, group = program // groups, program % groups
    cells = group * BLOCK + tl.arange(0, BLOCK)
    lit = tl.where(cells < count, -1, 0)
    for k in tl.static_range(3):
        rows = tl.load(index + k * count + cells, cells < count, other=0)
        lit &= tl.load(words + word * size + rows.to(tl.int64))
    anywhere = tl.reduce(lit, 0, either)
    for bit in range(32):
        if (anywhere >> bit) & 1:
            on = (lit >> bit) & 1
            tally = tallies + (word * 32 + bit) * groups + group
            if out is None:
                tl.store(tally, tl.sum(on))
            else:
                tl.store(out + tl.load(tally) + tl.cumsum(on) - 1, cells, on != 0)


def active(plan: Plan, hits: Tensor, admit: Admit) -> tuple[Tensor, Tensor]:
    words = packed(hits)[0].T.contiguous()
    groups = blocks(plan.cells, BLOCK)

    def run(tallies: Tensor, out: Tensor | None) -> None:
        arguments = (tallies, out, words, plan.index, plan.cells, plan.size, groups)
        launch(active_kernel, len(words) * groups, words, *arguments, BLOCK=BLOCK, num_warps=8)

    counts = words.new_zeros(len(words) * 32, groups)
    run(counts, None)
    in_column = counts.sum(1)
    total = int(in_column.sum())
    admit(total)
    cells = in_column.new_empty(total)
    if total:
        run(counts.flatten().cumsum(0, dtype=torch.int32) - counts.flatten(), cells)
    return torch.repeat_interleave(in_column, output_size=total), cells
