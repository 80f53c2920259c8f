"""What a backend must compute, and which backend serves a device.

A backend is a module with the functions that `Backend` lists: `cpu` (Numba), `cuda` (Triton), or
`reference` (plain torch). They know nothing of autograd or of the caller's axes. `operators` calls
them, and `ops` builds the public operations and their derivatives from them.

For frames and values, every backend may rely on this:

- Tensors have three axes, (before, rows or cells, after), any strides, and at least one element.
  One position along `before` and `after`, such as a tick of one event, is a *column*.
- Frames and weights are float32 or float64, and agree. Values may also be float16 or bfloat16.
- `weights` is (K, N), one for each entry. `mask` is bool, with the shape of the values.

In return its results are new, contiguous tensors.
"""

import warnings
from collections.abc import Callable
from math import inf
from typing import Protocol

import torch
from torch import Tensor

from wirelap.projection.plan import Plan

# The value that changes nothing when it is reduced with another.
NEUTRAL = {"sum": 0.0, "mean": 0.0, "amax": -inf, "amin": inf}

# Is told how many items a list will have, before memory is taken for them. It may raise.
Admit = Callable[[int], None]


class Backend(Protocol):
    """The primitives, which every backend has; then the shortcuts, which it may set to None."""

    def gather(
        self,
        plan: Plan,
        frame: Tensor,
        weights: Tensor | None,
        mask: Tensor | None,
        combine: str,
        dtype: torch.dtype,
    ) -> Tensor:
        """Combine each cell's weighted entries by sum, prod, amax or amin; 0 where masked."""

    def scatter(
        self,
        plan: Plan,
        values: Tensor,
        weights: Tensor | None,
        mask: Tensor | None,
        reduce: str,
        empty: float,
        winners: bool,
    ) -> list[Tensor]:
        """Reduce each row's entries by sum, amax or amin, in float32 or float64.

        A row with no entries gets `empty`, which is 0 for a sum. With `winners`, a second result
        holds the int32 number of the entry that won, or -1.
        """

    def dot(self, plan: Plan, frame: Tensor, values: Tensor, mask: Tensor | None) -> Tensor:
        """(K, N): each entry's row of the frame times its cell's values, summed over columns."""

    def moments(self, plan: Plan, logits: Tensor, mask: Tensor | None, both: bool) -> list[Tensor]:
        """In one plane: each row's greatest logit, its sum of e^z and, with `both`, of z e^z.

        z is a logit less its row's greatest, the *peak*, which is never -inf.
        """

    def exponentials(
        self,
        plan: Plan,
        logits: Tensor,
        frames: Tensor,
        mask: Tensor | None,
        dtype: torch.dtype | None = None,
    ) -> Tensor:
        """Each cell's `e^z * (scale + z * slope)`, in `dtype` or else in the type of `frames`.

        `frames` stacks the peak, the scale and perhaps the slope along the rows.
        """

    def pair(self, plan: Plan, frame: Tensor, other: Tensor | None) -> Tensor:
        """Sum `frame[a] * frame[b]` over each row's cells, whose other two rows are a and b.

        With `other`, sum `frame[a] * other[b] + other[a] * frame[b]`. For bool, use and/or.
        """

    def pair_extremes(
        self, plan: Plan, frame: Tensor, winners: bool, combine: str = "prod"
    ) -> Tensor:
        """Stack two frames along the rows: the greatest `frame[a] * frame[b]` of each row, and the
        same but the least where the frame is negative. An empty row gets 0.

        With `winners`, stack instead four int32 frames: a and b of the first, then of the second.
        An empty row gets -1.

        With `combine` "sum" there is only the first half, for the greatest `frame[a] + frame[b]`.
        """

    def route(self, values: Tensor, targets: Tensor, size: int) -> Tensor:
        """Add `values[b, i, a]` to zeros at `[b, targets[b, i, a], a]`, skipping targets of -1."""

    def active(self, plan: Plan, hits: Tensor, admit: Admit) -> tuple[Tensor, Tensor]:
        """List in order the int64 (`b * after + a`, cell) pairs whose three rows are all hit."""

    def search(self, keys: Tensor, wanted: Tensor) -> Tensor:
        """The place of each wanted int64 among the ascending keys, or -1. Either may be empty."""

    def near(
        self, edges: Tensor, parents: Tensor, values: Tensor, reach: int, loops: bool, admit: Admit
    ) -> Tensor:
        """From the sorted (2, E) edges between the nodes of a tree, those between their children.

        `ActiveCells.neighbors` goes in this way from near ticks to near U, V and then W wires.

        Children are sorted by `parents` and then by `values`, which are distinct among siblings and
        not negative. Two are joined if their parents are, and their values differ by at most
        `reach`; a child is joined to itself only with `loops`. All tensors are int64.
        """

    # A shortcut does in one pass what `ops` otherwise composes of several primitives.

    # Whether `gather` takes 16-bit frames too, and `scatter` one more argument: a 16-bit type,
    # to which it rounds its result. `operators` passes them only to a call that nothing traces.
    NARROW: bool

    @property
    def combine_gradient(self) -> Callable[[Plan, Tensor, Tensor, str], Tensor] | None:
        """`(plan, frame, grad, combine)`: the frame's gradient of an unweighted prod, amax or amin
        gather."""

    @property
    def softmax_gradient(self) -> Callable[[Plan, Tensor, Tensor, torch.dtype], Tensor] | None:
        """`(plan, p, grad, dtype)`: `p * (grad - its row's sum of p * grad)`; 0 where p is 0."""

    @property
    def mp2_and_mp3(self) -> Callable[..., tuple[Tensor, Tensor]] | None:
        """`(plan, frame, reduce, combine, noted=None)`: `mp2` and `mp3`, for "amax" or "sum".

        `noted` is for the gradient of `combine` "sum": a contiguous int32 tensor shaped like the
        frame, in which the backend notes each winner. It may then choose any of several tied cells.
        """

    @property
    def coincidence_gradient(self) -> Callable[..., Tensor] | None:
        """`(plan, frame, to_mp2, to_mp3, combine, noted)`: the frame's gradient, for "amax".

        One of the two given gradients may be None.
        """

    @property
    def run_steps(self) -> Callable[..., tuple[Tensor, Tensor]] | None:
        """`(code, constants, *inputs)`: run a `steps.Code` on inputs (rows, columns). It gives the
        stored results in that form, and the sums in float64. Without it nothing is fused."""

    @property
    def project_steps(self) -> Callable[..., tuple[Tensor, Tensor]] | None:
        """`(plan, code, wiring, constants, frames, own, seed)`: gather, run the steps and scatter.

        `frames` is a list of (frames, before, size, after), and `own` of (N,) tensors.
        It gives the frames that the `steps.Wiring` writes, in that form, and the sums in float64.
        For amax and amin as many frames follow whose bits are the winning entries' numbers, or -1.
        """

    @property
    def random_bits(self) -> Callable[[Tensor, Tensor, int, int, int, int], None] | None:
        """`(out, seed, start, first, count, below)`: fill a contiguous, floating `out[row, i]` with
        whole numbers of `count` random bits. A backend with `run_steps` has it.

        Bit k is set if the top half of `mix(mix(mix(seed, row), first + k), start + i)` is less
        than `below`. `mix(key, n)` is SplitMix64's output for the state `key + n * STRIDE`, without
        its last shift, which leaves the top bits as they are.
        """


# Each device's backend, from its first use on. Tests put another backend here.
CHOSEN: dict[torch.device, Backend] = {}


def backend_for(device: torch.device) -> Backend:
    return CHOSEN.get(device) or CHOSEN.setdefault(device, _choose(device))


def _choose(device: torch.device) -> Backend:
    # Numba and Triton are slow to import, so each waits for a device that needs it.
    from wirelap.projection.backends import reference

    if device.type == "cpu":
        from wirelap.projection.backends import cpu

        return cpu
    if device.type != "cuda":
        return reference
    try:
        import triton  # noqa: F401
    except ImportError as error:
        why = f"Triton cannot be imported ({error})"
    else:
        from wirelap.projection.backends import cuda
        from wirelap.projection.backends.cuda.launch import obstacle

        if not (why := obstacle(device)):
            return cuda
    warnings.warn(f"wirelap uses slower plain torch on this GPU: {why}", stacklevel=2)
    return reference


def peaks(
    scatter: Callable[..., list[Tensor]], plan: Plan, logits: Tensor, mask: Tensor | None
) -> Tensor:
    """The first result of `moments`, for a backend that finds it with an amax scatter."""
    (peak,) = scatter(plan, logits.detach(), None, mask, "amax", 0.0, False)
    return peak.clamp_min(torch.finfo(peak.dtype).min)  # -inf minus itself would be NaN


def beats(new: Tensor, old: Tensor, reduce: str) -> Tensor:
    """Where `new` takes over from `old`: it is strictly better, or is the first NaN."""
    return ~((new <= old if reduce == "amax" else new >= old) | old.isnan())


def unexpanded(tensor: Tensor, keep: int | None = None) -> Tensor:
    """Undo `expand`: cut each axis of stride 0 to length 1, except the axis `keep`."""
    strides = enumerate(tensor.stride())
    return tensor[tuple(slice(None if axis == keep or n else 1) for axis, n in strides)]


def starts(counts: Tensor) -> Tensor:
    """Where each of groups of these sizes starts when they are laid end to end; then their end."""
    return torch.nn.functional.pad(counts.cumsum(0), (1, 0))


def spread(counts: Tensor) -> tuple[Tensor, Tensor]:
    """For groups of these sizes laid end to end: each item's group, and its rank in the group."""
    group = torch.repeat_interleave(counts)
    return group, torch.arange(len(group), device=counts.device) - starts(counts)[group]


def bits_of(x: Tensor) -> Tensor:
    """A float32 or float64 tensor's memory, as integers."""
    return x.view(torch.int64 if x.dtype == torch.float64 else torch.int32)


def accumulator(dtype: torch.dtype) -> torch.dtype:
    """The type in which values of a floating type are added."""
    return torch.float64 if dtype == torch.float64 else torch.float32
