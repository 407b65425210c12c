"""Weighted-stego votes (Ker and Böhme, 2008), summed by row, by column and by level.

A pixel's vote is how far it lies above what its eight neighbours predict, weighted to favour smooth
places. In a photograph that says nothing of its low bits. A replaced bit b moves the pixel by half of
2^b on average: up if it is now 1, and down if it is 0. So the votes, signed by that bit, measure the share
of pixels in which it was replaced. In colour, the mean of the other two planes is taken off first,
which removes most of the picture.
"""

from typing import NamedTuple

import numpy as np
import torch

from .. import backends
from ..kernels import cpu

BITS = 4  # rows and columns are summed for this many low bits
CALM = 5.0  # added to a neighbourhood's variance, so that no weight is infinite
STRIP = 64  # rows that the reference holds at a time


class Tally(NamedTuple):
    """Sums over all pixels but the outermost."""

    rows: np.ndarray  # (2 + BITS, H): weights, squared votes, then the votes signed by each bit
    columns: np.ndarray  # (2 + BITS, W): the same
    levels: np.ndarray  # (4, 256): pixels, weights, squared votes, votes


def tally(planes: np.ndarray, plane: int) -> Tally:
    """For one of uint8 (1 or 3, H, W) planes."""
    pixels = torch.from_numpy(planes)
    if backends.resolve(pixels, torch.float32) != "cpu":
        return reference(planes, plane)
    rows, columns, levels = (sums.numpy() for sums in cpu.tally_votes(pixels, plane, BITS, CALM))
    return Tally(rows.astype(float), columns.sum(0, float), levels.sum(0).T)


def reference(planes: np.ndarray, plane: int) -> Tally:
    _, height, width = planes.shape
    sums = Tally(np.zeros((2 + BITS, height)), np.zeros((2 + BITS, width)), np.zeros((4, 256)))
    for top in range(0, height - 2, STRIP):
        strip = planes[:, top : top + STRIP + 2].astype(np.float32)
        x = strip[plane] - (strip.sum(0) - strip[plane]) / 2
        centre, own = x[1:-1, 1:-1], planes[plane, top : top + STRIP + 2][1:-1, 1:-1]
        variance = (_window(x * x, 1) - centre**2) / 8 - np.square((_window(x, 1) - centre) / 8)
        weights = 1 / (variance + CALM)
        votes = weights * _window(x, -2) / 4
        terms = np.stack([weights, votes**2, *(np.where(own >> b & 1, votes, -votes) for b in range(BITS))])
        sums.rows[:, top + 1 : top + 1 + len(own)] = terms.sum(2)
        sums.columns[:, 1:-1] += terms.sum(1)
        for total, term in zip(sums.levels, (np.ones_like(votes), weights, votes**2, votes), strict=True):
            total += np.bincount(own.ravel(), term.ravel(), 256)
    return sums


def _window(x: np.ndarray, middle: float) -> np.ndarray:
    """Filters both ways with the taps 1, `middle`, 1."""
    x = x[:-2] + middle * x[1:-1] + x[2:]
    return x[:, :-2] + middle * x[:, 1:-1] + x[:, 2:]
