"""Measures of pixels that several tests share."""

import numpy as np

PATCHES = 4  # along each side of a mosaic


def mosaic(pixels: np.ndarray, most: int) -> np.ndarray:
    """Patches from all over (..., H, W) pixels, joined to at most `most` a side, to bound a test's cost.

    They keep a JPEG's grid.
    """
    patch = most // PATCHES
    for axis in (-2, -1):
        if (side := pixels.shape[axis]) > most:
            starts = ((2 * np.arange(PATCHES) + 1) * side // (2 * PATCHES) - patch // 2) // 8 * 8
            pixels = pixels.take((starts[:, None] + np.arange(patch)).ravel(), axis)
    return pixels


def roughness(pixels: np.ndarray) -> np.ndarray:
    """The size of each 2x2 residual of uint8 (..., H, W) pixels."""
    return np.abs(np.diff(np.diff(pixels.astype(np.int16), axis=-2), axis=-1))


def is_extreme(pixels: np.ndarray) -> np.ndarray:
    """Where uint8 pixels are 0 or 255, and so may have been clipped."""
    return pixels + np.uint8(1) < 2  # 255 wraps to 0
