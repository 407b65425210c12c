"""Whether an image's bit planes belong to it. This needs no network, and no calibration.

A second picture in the low bits, or a message in a high one, can escape both the network and the test for
replaced bits. So `cover` also needs this evidence. In a photograph, a bit is more often 1 where the
neighbours' higher bits say "brighter". A message cannot agree with those bits but by chance.
"""

from functools import cache

import numpy as np

from .pixels import mosaic
from .results import BIT_PLANES, Result

LOOKS = 64, 128, 512  # sides of the samples: the small ones settle most planes at little cost
SIGMAS = 4.3  # a replaced plane gets this far once in 100,000 looks
LEAST_SIGMAS = 20  # an upper plane is tested only if the higher bits change often enough to allow this many


def examine(planes: np.ndarray) -> Result | None:
    """For uint8 (P, H, W) planes."""
    if min(planes.shape[1:]) < 3:
        return None
    if all(map(_are_natural, planes)):
        return Result(BIT_PLANES, "passed")
    return Result(BIT_PLANES, "unsure", "one of its bit planes does not follow the picture")


def _are_natural(plane: np.ndarray) -> bool:
    """Bits that never change hold nothing, and are left out."""
    changing = np.bitwise_or.reduce(plane, None) ^ np.bitwise_and.reduce(plane, None)
    bits = [bit for bit in range(8) if changing >> bit & 1]
    sample = cache(lambda side: mosaic(plane, side))

    def belongs(bit: int) -> bool:
        for side in LOOKS:
            found, possible = _agreement(sample(side) >> bit)
            if found > SIGMAS:
                return True
        return bit != bits[0] and possible < LEAST_SIGMAS

    return all(map(belongs, bits[:-1] or bits))  # the highest has none above it


def _agreement(pixels: np.ndarray) -> tuple[float, float]:
    """How far the lowest bits agree with the others, in standard deviations; and how far they could.

    The prediction, and weights that favour smooth places, follow weighted-stego analysis (Ker and
    Böhme, 2008).
    """
    x, bits = (pixels & 254).astype(np.float32), (pixels[1:-1, 1:-1] & 1).astype(np.float32)
    across = x[:, 1:-1] - (x[:, :-2] + x[:, 2:]) / 2
    residuals = across[1:-1] - (across[:-2] + across[2:]) / 2
    slopes = np.square(x[1:-1, 2:] - x[1:-1, :-2]) + np.square(x[2:, 1:-1] - x[:-2, 1:-1])
    roughness = slopes + np.square(across[:-2]) + np.square(across[2:]) + 10
    votes = residuals / roughness * (bits.mean() - bits)
    deviation = max(np.sqrt(np.square(votes).sum()), 1e-9)
    return votes.sum() / deviation, np.abs(votes).sum() / deviation
