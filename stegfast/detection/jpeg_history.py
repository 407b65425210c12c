"""The test of JPEG history, which needs no network and no calibration.

An image that was decoded from a JPEG can be checked against that JPEG. What differs is embedding if it is
one level at scattered pixels, whatever the picture shows there. An edit is larger, or follows the picture.
Near a quality of 100 the JPEG cannot be rebuilt, and only its trace tells how much has changed.
"""

from functools import partial

import numpy as np

from .jpeg_blocks import Blocks, measure
from .jpeg_edits import are_random
from .jpeg_grid import find, rings
from .results import JPEG_HISTORY, Map, Result, coarse

SPREAD = 1.5  # a block's errors spread further than this only if it was changed
PEAK = 2.0  # and one is larger than this only if a pixel moved by more than one level
TRACE, TRACE_NOISE = 0.185, 0.09  # an untouched block's least mean trace, and its deviation
LOST = 0.2  # of the textured blocks' trace: a caption costs less

EXACT = "its pixels are still those of a decoded JPEG"
EMBEDDED = "it is a decoded JPEG with scattered changes of one level"
CLIPPED = "it was once a JPEG, and too much of it is pure black or white to check"
EDITED = "it was once a JPEG and was edited since, which can look like embedding or hide it"


def examine(planes: np.ndarray) -> Result | None:
    """For uint8 (1 or 3, H, W) planes. None if they show no past JPEG."""
    if (grid := find(planes)) is None:
        return Result(JPEG_HISTORY, "unsure", CLIPPED) if rings(planes) else None
    blocks = measure(planes, grid)
    usable, strays = int(blocks.usable.sum()), int(blocks.strays.sum())
    misbuilt = 2 + usable // 2000  # a clean block is now and then rebuilt wrongly, but no colour strays
    differing = blocks.usable & (blocks.spread > SPREAD)
    traces = blocks.trace[differing]
    if len(traces) > misbuilt and traces.mean() > TRACE - 0.01 - 2.5 * _error(traces):
        # A change would have cost them their trace. So these steps are those of an earlier save.
        grid, differing = grid._replace(reach=np.zeros_like(grid.reach)), np.zeros_like(differing)
    broken = differing & (blocks.peak > PEAK)
    touched = ~broken & (differing | (blocks.usable & (blocks.strays > 0)))
    count = int(touched.sum())

    value: float
    threshold: float
    if grid.is_coarse or strays:
        value, threshold = count, 8 if strays else 4 * misbuilt
        small = broken.sum() <= 2 + count / 25 and (grid.is_coarse or _strays_leave_a_trace(blocks))
        extent, changes = f"in {count:,} of its {usable:,} blocks", touched | broken
    else:
        (value, small), threshold = _lost_trace(blocks), LOST
        extent, changes = f"its textured blocks have lost {value:.0%} of its trace", 1 - blocks.trace / TRACE
    result = partial(
        Result,
        JPEG_HISTORY,
        value=value,
        threshold=threshold,
        estimates={"grid": [grid.top, grid.left]},
        map=lambda: Map(coarse(np.where(blocks.usable, changes, np.nan)), "change since the JPEG", 1.0),
    )
    if count + broken.sum() <= misbuilt and strays <= 2 and (grid.is_coarse or _keeps_its_trace(blocks)):
        checked = len(planes) == 3 or blocks.usable.mean() > 0.25  # in colour, single pixels are checked too
        return result("passed", EXACT) if checked else result("unsure", CLIPPED)
    in_colour = strays or len(planes) == 1  # embedding cannot keep to the colours that a decoder gives
    if value > threshold and small and in_colour and are_random(planes, grid, blocks, touched):
        return result("failed", f"{EMBEDDED}: {extent}")
    return result("unsure", EDITED)


def _error(traces: np.ndarray) -> float:
    """The standard error of these blocks' mean trace."""
    return TRACE_NOISE / np.sqrt(len(traces))


def _quarters(blocks: Blocks) -> tuple[list[float], float]:
    """The mean trace of each quarter of the blocks, from the smoothest up; and its standard error."""
    traces = blocks.trace[blocks.usable][np.argsort(blocks.texture[blocks.usable])]
    return [float(part.mean()) for part in np.array_split(traces, 4)], 2 * _error(traces)


def _keeps_its_trace(blocks: Blocks) -> bool:
    """Whether no kind of block, and no row or column of blocks, has less trace than rounding leaves."""
    quarters, error = _quarters(blocks)
    if min(quarters) < TRACE - 3.5 * error or quarters[3] < min(quarters[:3]) - 0.02 - 4 * error:
        return False
    surplus = (blocks.trace - TRACE) * blocks.usable
    return all((surplus.sum(a) >= -5 * TRACE_NOISE * np.sqrt(blocks.usable.sum(a))).all() for a in (0, 1))


def _lost_trace(blocks: Blocks) -> tuple[float, bool]:
    """The share of its trace that the textured half has lost, and whether adaptive embedding loses it so.

    That spares the smoothest blocks, and reaches more than the roughest, which is where a caption lies.
    """
    (smoothest, smooth, rough, roughest), error = _quarters(blocks)
    intact = float(np.clip(min(smoothest, smooth), TRACE, 0.27))  # the most is that of quality 100
    return 1 - (rough + roughest) / 2 / intact, smoothest > TRACE - 0.015 and rough < intact - 2.5 * error


def _strays_leave_a_trace(blocks: Blocks) -> bool:
    """Whether blocks with a few stray colours keep some trace: large changes leave none."""
    traces = blocks.trace[blocks.usable & (blocks.strays > 0) & (blocks.strays < 4)]
    return len(traces) > 0 and traces.mean() > max(TRACE / 2, 4 * _error(traces))
