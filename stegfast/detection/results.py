"""What one test says of one file."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple

import numpy as np

Outcome = Literal["passed", "failed", "unsure"]

# The tests' names, as findings give them.
REPLACED_BITS = "replaced-bits"
EQUAL_PLANES = "equal-planes"
JPEG_HISTORY = "jpeg-history"
OUTSIDE_DATA = "outside-data"
ALPHA = "alpha"
NETWORK = "network"
UNIFORM_NOISE = "uniform-noise"
UNUSED_LEVELS = "unused-levels"
BIT_PLANES = "bit-planes"

MAP_SIDE = 96  # a map has at most this many cells a side


class Map(NamedTuple):
    """Where a test's evidence lies. Values over zero speak for stego, and NaN is a place not examined."""

    values: np.ndarray  # (h, w), stretched over the image
    label: str
    reach: float  # the colour scale goes at least this far, so that faint evidence looks faint


@dataclass(frozen=True)
class Result:
    """A test that does not apply to a file gives no result."""

    test: str
    outcome: Outcome
    reason: str | None = None  # a fixed phrase; any figures follow a colon
    value: float | None = None  # what the test measured
    threshold: float | None = None  # it passes up to this
    estimates: dict[str, Any] = field(default_factory=dict)
    map: Callable[[], Map] | None = field(default=None, compare=False, repr=False)

    def as_json(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name != "map"}


def coarse(values: np.ndarray) -> np.ndarray:
    """The means of a map's squares, leaving out NaN, with at most MAP_SIDE of them a side."""
    step = -(-max(values.shape) // MAP_SIDE)
    sums = np.stack([np.nan_to_num(values), ~np.isnan(values)], dtype=np.float32)
    for axis in (1, 2):
        sums = np.add.reduceat(sums, np.arange(0, sums.shape[axis], step), axis)
    return sums[0] / np.where(sums[1], sums[1], np.nan)
