"""The tests that compare a file's planes: nearly equal colours, and alpha."""

from functools import partial, reduce

import numpy as np

from .pixels import mosaic
from .results import ALPHA, EQUAL_PLANES, Map, Result, coarse

LEAST = 16  # pixels that count as evidence
SAMPLE = 2**20  # pixels that are studied closely


def examine_colours(planes: np.ndarray) -> Result | None:
    """A gray picture that is stored as RGB has equal planes, until something is embedded in them."""
    if len(planes) == 1:
        return None
    passed = Result(EQUAL_PLANES, "passed")
    if _spread(mosaic(planes, 64)).max() > 2 or (spread := _spread(planes)).max() > 2:
        return passed
    if (count := int(np.count_nonzero(spread))) <= LEAST or not _differ_at_random(planes, spread):
        return passed
    return Result(
        EQUAL_PLANES,
        "failed",
        f"it is a gray picture whose colour planes differ at random: in {count:,} pixels",
        count,
        LEAST,
        map=lambda: Map(coarse(spread > 0), "share of pixels whose planes differ", 0.25),
    )


def _spread(planes: np.ndarray) -> np.ndarray:
    return planes.max(0) - planes.min(0)


def _differ_at_random(planes: np.ndarray, spread: np.ndarray) -> bool:
    """A faint tint goes the same way as in the next pixel, or as in all pixels of that level."""
    rows = np.flatnonzero(spread.any(1))
    rows = rows[:: 1 + len(rows) * spread.shape[1] // SAMPLE]
    red, green, blue = planes[:, rows].astype(np.int16)
    tints = np.stack([red - green, blue - green])
    agreement = tints[..., 1:] * tints[..., :-1]
    if agreement.sum() > 0.3 * abs(agreement).sum() + 3 * np.sqrt(np.count_nonzero(agreement)):
        return False
    by_level = np.bincount((25 * green + 5 * tints[0] + tints[1] + 12).ravel(), minlength=25 * 256).reshape(
        256, 25
    )
    tinted = np.delete(by_level, 12, 1)
    return bool(tinted[tinted.max(1) > 0.8 * by_level.sum(1)].sum() < tinted.sum() / 4)


def examine_alpha(alpha: np.ndarray | None) -> Result | None:
    """The network does not see alpha. A mask has next to no lone pixels, and a message has many."""
    if alpha is None or min(alpha.shape) < 3:
        return None
    centre, sides = alpha[1:-1, 1:-1], (alpha[:-2, 1:-1], alpha[2:, 1:-1], alpha[1:-1, :-2], alpha[1:-1, 2:])
    lone = (centre > reduce(np.maximum, sides)) | (centre < reduce(np.minimum, sides))
    count = int(np.count_nonzero(lone))
    result = partial(Result, ALPHA, value=count, threshold=LEAST)
    if count <= LEAST:
        return result("passed")
    reason = f"its alpha plane is noisy, and only replaced bits were sought there: {count:,} lone pixels"
    return result("unsure", reason, map=lambda: Map(coarse(lone), "share of lone pixels in alpha", 0.1))
