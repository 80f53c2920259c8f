"""The kinds of number in a config. None takes text or a bool."""

from numbers import Integral
from typing import Annotated

from pydantic import BeforeValidator, Field


def _plain(value: object) -> object:
    """NumPy's integers as Python's, which are all that pydantic's strict mode takes."""
    return int(value) if isinstance(value, Integral) and not isinstance(value, bool) else value


Whole = Annotated[int, Field(strict=True), BeforeValidator(_plain)]
Count = Annotated[Whole, Field(ge=1, lt=2**31)]
Seed = Annotated[Whole, Field(ge=0, lt=2**63)]

Real = Annotated[float, Field(strict=True)]
Positive = Annotated[Real, Field(gt=0)]
NonNegative = Annotated[Real, Field(ge=0)]
