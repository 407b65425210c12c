"""Small parts of an image that stand for the whole, so that a test's cost is bounded."""

import numpy as np

PATCHES = 4  # along each side of a mosaic


def mosaic(pixels: np.ndarray, most: int) -> np.ndarray:
    """Patches from all over (..., H, W) pixels, joined to at most `most` pixels a side."""
    patch = most // PATCHES
    for axis in (-2, -1):
        if (side := pixels.shape[axis]) > most:
            starts = (2 * np.arange(PATCHES) + 1) * side // (2 * PATCHES) - patch // 2
            pixels = pixels.take((starts[:, None] + np.arange(patch)).ravel(), axis)
    return pixels


def roughness(pixels: np.ndarray) -> np.ndarray:
    """The size of each 2x2 residual of uint8 (..., H, W) pixels."""
    return abs(np.diff(np.diff(pixels.astype(np.int16), axis=-2), axis=-1))
