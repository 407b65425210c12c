"""What one Triton kernel does between two convolutions."""

from typing import NamedTuple

from .codec import record
from .steps import Activation, Pool, Stencil

NO_POOL = Pool(Stencil(1, 1))
MAX_NUMBERED = 3  # activations with `numbers`, in one epilogue


def numbers(op: Activation) -> tuple[float, float] | None:
    """Its bounds or its slope. A model may change these at each call, so they are not compiled in."""
    if op.kind in ("relu", "abs", "tanh"):
        return None
    return (op.low, op.high) if op.kind in ("clamp", "hardtanh") else (op.slope, 0.0)


@record
class Epilogue(NamedTuple):
    """In order: a bias, `before`, BatchNorm, `between`, a skip, `after`, `pool`, and dropout's mask.

    A part whose tensor is None is left out. A product by a number is the activation "scale", by its slope.
    """

    before: tuple[Activation, ...] = ()
    between: tuple[Activation, ...] = ()
    after: tuple[Activation, ...] = ()
    pool: Pool = NO_POOL
    eps: float = 0.0
    batch: bool = False  # the mean and variance are the batch's, so the gradient runs through them
    channels: int = 0  # that hold values. Each feature map may have more, which are padding
    width: int = 0  # the result's channels, with its padding of zeros
