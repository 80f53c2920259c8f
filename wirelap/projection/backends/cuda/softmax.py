"""The two passes of a softmax that exponentiate."""

import triton
import triton.language as tl
from torch import Tensor

from wirelap.projection.backends.cuda.gathering import tile_for
from wirelap.projection.backends.cuda.scattering import scatter
from wirelap.projection.backends.cuda.tiles import (
    Pointer,
    Scalar,
    Strides,
    as_bytes,
    axes_of,
    blocks,
    launch,
    locate,
    offsets,
    widened,
)
from wirelap.projection.plan import Plan


@triton.jit
def exponential_kernel(
    out: Pointer,
    out_strides: Strides,
    logits: Pointer,
    logit_strides: Strides,
    frames: Pointer,
    frame_strides: Strides,
    index: Pointer,
    mask: Pointer,
    mask_strides: Strides,
    count: Scalar,
    size: Scalar,
    inner: Scalar,
    FACTOR: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    ALIGN: tl.constexpr,
    MASK_ALIGN: tl.constexpr,
) -> None:
    """e^z, with z the logit less its row's peak, times "one", "z" or the row's "scale"."""
    outer, group, columns, exists = locate(inner, (count + ROWS - 1) // ROWS, COLUMNS, ALIGN)
    cells = group * ROWS + tl.arange(0, ROWS)
    live = exists & (cells < count)[:, None]
    rows = tl.load(index + cells, cells < count, other=0).to(tl.int64)
    z = widened(tl.load(logits + offsets(logit_strides, outer, cells, columns, ALIGN), live))
    z -= tl.load(frames + offsets(frame_strides, outer, rows, columns, ALIGN), live)
    e = tl.exp(z)
    if mask is not None:
        keep = tl.load(mask + offsets(mask_strides, outer, cells, columns, MASK_ALIGN), live)
        e = tl.where(keep != 0, e, 0.0)
    if FACTOR != "one":
        if FACTOR == "scale":
            z = tl.load(frames + offsets(frame_strides, outer, rows + size, columns, ALIGN), live)
        e = tl.where(e == 0, 0.0, e * z)
    tl.store(out + offsets(out_strides, outer, cells, columns, ALIGN), e, live)


def exponentials(
    plan: Plan, logits: Tensor, frames: Tensor, mask: Tensor | None, factor: str = "scale"
) -> Tensor:
    out, frames = frames.new_empty(logits.shape), frames.contiguous()
    axes = axes_of(out)
    shape = tile_for(axes, frames.dtype, mask)
    launch(
        exponential_kernel,
        axes.outer * blocks(plan.cells, shape["ROWS"]) * blocks(axes.inner, shape["COLUMNS"]),
        *(item for tensor in (out, logits, frames) for item in (tensor, axes.strides(tensor))),
        plan.index,
        as_bytes(mask),
        axes.strides(mask),
        plan.cells,
        plan.size,
        axes.inner,
        FACTOR=factor,
        ALIGN=axes.alignment(out, logits, frames),
        MASK_ALIGN=axes.alignment(mask),
        **shape,
    )
    return out


def moments(
    plan: Plan, logits: Tensor, peak: Tensor, mask: Tensor | None, both: bool
) -> list[Tensor]:
    return [
        scatter(plan, exponentials(plan, logits, peak, mask, factor), None, None, "sum", 0, False)[
            0
        ]
        for factor in ("one", "z")[: 1 + both]
    ]
