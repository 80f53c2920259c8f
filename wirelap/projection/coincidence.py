"""The result of `Projector.coincidence`. Saved results name this module, so it stays here."""

from typing import NamedTuple

from torch import Tensor


class Coincidence(NamedTuple):
    """With p the product of a cell's other two channels: `reduce(p)` and `reduce(frame * p)`.

    With `combine="sum"`, both products are sums.
    """

    mp2: Tensor
    mp3: Tensor
