"""Compares each 8x8 block, and each colour, with the nearest that a JPEG decoder could have given."""

from functools import cache
from typing import NamedTuple

import numpy as np

from .jpeg_grid import BLOCK_BASIS, Grid, clipped, luminance, trace

STRIP = 2**16  # pixels at a time, so that they stay in the cache


class Blocks(NamedTuple):
    """Each is (rows, columns) of whole blocks."""

    usable: np.ndarray  # no pixel was clipped
    spread: np.ndarray  # of the pixels' errors: rounding alone gives up to 1
    peak: np.ndarray  # the largest error
    trace: np.ndarray  # see `jpeg_grid.trace`
    texture: np.ndarray
    strays: np.ndarray  # pixels whose colour no decoder gives


def cut(planes: np.ndarray, grid: Grid) -> np.ndarray:
    """A view of (P, H, W) planes as (P, 8, 8, rows, columns)."""
    rows, columns = (planes.shape[1] - grid.top) // 8, (planes.shape[2] - grid.left) // 8
    whole = planes[:, grid.top : grid.top + 8 * rows, grid.left : grid.left + 8 * columns]
    return whole.reshape(-1, rows, 8, columns, 8).transpose(0, 2, 4, 1, 3)


def excess(coefficients: np.ndarray, grid: Grid) -> np.ndarray:
    """How far (64, N) coefficients lie from their steps' nearest multiples; 0 where that is in doubt."""
    steps = grid.steps[:, None]
    rest = coefficients - steps * np.rint(coefficients / steps)
    return rest * ((abs(coefficients) < grid.reach[:, None]) & (abs(rest) < 0.4 * steps))


def measure(planes: np.ndarray, grid: Grid) -> Blocks:
    view = cut(planes, grid)
    rows, columns = view.shape[3:]
    parts = []
    for strip in np.array_split(view, min(rows, -(-view[0].size // STRIP)), 3):
        pixels = strip.reshape(len(planes), 64, -1)
        coefficients = BLOCK_BASIS @ (luminance(pixels) - 128)
        error = BLOCK_BASIS.T @ excess(coefficients, grid)
        low, high, lost = error.min(0), error.max(0), clipped(pixels)
        strays = (undecodable(pixels) & ~lost).sum(0, np.uint8) if len(planes) == 3 else np.zeros_like(low)
        texture = np.minimum(abs(coefficients[1:]), 8).sum(0)
        parts.append(
            (~lost.any(0), high - low, np.maximum(high, -low), trace(coefficients).mean(0), texture, strays)
        )
    return Blocks(*(np.concatenate(each).reshape(rows, columns) for each in zip(*parts, strict=True)))


def chroma(pixels: np.ndarray) -> np.ndarray:
    """For uint8 (3, ...): a number for each pair of red less green and blue less green."""
    red, green, blue = pixels.astype(np.int32)
    return 512 * red + blue - 513 * (green - 255)


def undecodable(pixels: np.ndarray) -> np.ndarray:
    """Whether no whole Y, Cb and Cr give each of uint8 (3, ...) colours. That is so for three in four."""
    return _undecodable().take(chroma(pixels))


@cache
def _undecodable() -> np.ndarray:
    cb, cr = np.mgrid[-128:128, -128:128]
    offsets = np.stack([1.402 * cr, -0.344136 * cb - 0.714136 * cr, 1.772 * cb])
    table = np.ones(512 * 512, bool)
    for slack in np.ndindex(2, 2, 2):  # decoders round their constants differently
        colours = np.rint(offsets + 0.04 * (np.reshape(slack, (3, 1, 1)) - 0.5))
        table[chroma(colours[:, np.ptp(colours, axis=0) < 256])] = False
    return table
