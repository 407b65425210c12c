"""Finds the 8x8 grid and the quantisation steps of a JPEG that an image was decoded from."""

from functools import cache
from typing import NamedTuple

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view
from scipy.fft import dct
from scipy.ndimage import maximum_filter

from .pixels import is_extreme, mosaic

BASIS = dct(np.eye(8), norm="ortho", axis=0).astype(np.float32)  # (frequency, place)
BLOCK_BASIS = np.kron(BASIS, BASIS)
# The other four coefficients are sums of pixels over 8, so the steps of a poster show in them too.
_IRRATIONAL = (np.mgrid[:8, :8] % 4).any(0).ravel()
_SHIFTED = np.concatenate([np.pad(BASIS, ((0, 0), (shift, 7 - shift))) for shift in range(8)])

PATCHES, BLOCKS = 48, 512  # samples: to propose a grid, and to fit it
LEAST_BLOCKS = 24
LEAST_FIT = 100  # nats; an image that was never a JPEG gives about none
FINE, LARGEST = 4, 256  # coefficients are counted in bins of 1 / FINE, up to LARGEST
SPECKS = 2, 24  # how many levels from the ground they reach, at a high quality and at a low one
STEPS = np.arange(1, 129)
# A step's multiples are counted in the ranges 0, 1, 2 to 3, 4 to 7 and so on.
_EDGES = (
    np.ceil(FINE * np.outer(np.r_[0, 2 ** np.arange(10) - 0.5], STEPS)).clip(0, FINE * LARGEST).astype(int)
)
_LOG_WIDTHS = np.log(np.outer(2 ** np.arange(10), STEPS), dtype=np.float32)[..., None]


class Grid(NamedTuple):
    top: int  # where the first whole block starts
    left: int
    steps: np.ndarray  # (64,)
    reach: np.ndarray  # (64,): only smaller coefficients can be rebuilt; all zero at a quality near 100

    @property
    def is_coarse(self) -> bool:
        """Whether the steps are large enough to tell a change of one level from a larger one."""
        return bool(np.square(np.minimum(self.steps, 2 * self.reach)).mean() > 16)


def luminance(planes: np.ndarray) -> np.ndarray:
    """float32 of uint8 (1 or 3, ...). Rounding gives back a decoder's own, unless it clipped a colour."""
    if len(planes) == 1:
        return planes[0].astype(np.float32)
    return np.rint(
        np.float32(0.299) * planes[0] + np.float32(0.587) * planes[1] + np.float32(0.114) * planes[2]
    )


def clipped(planes: np.ndarray) -> np.ndarray:
    return np.asarray(is_extreme(planes).any(0))


def trace(coefficients: np.ndarray) -> np.ndarray:
    """How near each coefficient is to a whole number: 0.19 or more on average after a JPEG, else 0."""
    return np.cos(np.float32(2 * np.pi) * coefficients)


def find(planes: np.ndarray) -> Grid | None:
    """For uint8 (1 or 3, H, W) planes."""
    if min(planes.shape[1:]) < 32 or (offset := _propose(planes)) is None:
        return None

    def sample(shift: int) -> np.ndarray:
        top, left = ((start + shift) % 8 for start in offset)
        return (_sample(planes[:, top:, left:], 8, BLOCKS).reshape(-1, 64) - 128) @ BLOCK_BASIS.T

    if len(on := sample(0)) < LEAST_BLOCKS:
        return None
    steps, reach, fit = _fit_steps(on)
    if fit > LEAST_FIT:
        return Grid(*offset, steps, reach)
    if len(off := sample(4)) < LEAST_BLOCKS:
        return None
    here, there = trace(on).mean(1), trace(off).mean(1)
    found = here.mean() - there.mean() > 6 * np.sqrt(here.var() / len(on) + there.var() / len(off))
    return Grid(*offset, steps, np.zeros_like(reach)) if found else None


def rings(planes: np.ndarray) -> bool:
    """Whether a pure black or white ground has a JPEG's specks. They show it where no block can be rebuilt.

    Only a block with an edge in it rings. So on one grid alone, hardly any block is ground with faint specks.
    """
    if min(planes.shape[1:]) < 32 or clipped(planes[:, ::7, ::7]).mean() < 0.25:
        return False
    levels = mosaic(planes[len(planes) // 2], 1024)
    rows, columns = (side // 8 for side in levels.shape)
    # How far from the ground the block around each pixel goes.
    furthest = maximum_filter(np.minimum(levels, ~levels), 8)[: 8 * rows, : 8 * columns]

    def one_grid_lacks(speck: int) -> bool:
        counts = ((furthest > 0) & (furthest <= speck)).reshape(rows, 8, columns, 8).sum((0, 2))
        return _other_grids(counts, *divmod(int(counts.argmin()), 8)).min() > 1.5 * counts.min() + 8

    return any(map(one_grid_lacks, SPECKS))


def _other_grids(scores: np.ndarray, top: int, left: int) -> np.ndarray:
    """Of (8, 8) scores, those of the grids that share no line with this one."""
    return np.delete(np.delete(scores, top, 0), left, 1)


def _sample(planes: np.ndarray, side: int, count: int) -> np.ndarray:
    """The luminance of up to `count` distinct patches that start on the grid, and are not flat or clipped."""
    windows = sliding_window_view(planes, (side, side), (1, 2))[:, ::8, ::8]
    rows, columns = windows.shape[1:3]
    found, places = [], np.random.default_rng(0).choice(rows * columns, min(rows * columns, 8 * count), False)
    for some in np.split(places, [2 * count]):  # the second part only if need be
        patches = windows[:, some // columns, some % columns].reshape(len(planes), len(some), side * side)
        values = luminance(patches[:, ~clipped(patches).any(1)])
        found.append(values[np.ptp(values, axis=1) > 2])
        if len(found[0]) >= count:
            break
    values = np.concatenate(found)
    distinct = np.unique(values @ np.sqrt(np.arange(side * side)), return_index=True)[1]
    return values[np.sort(distinct)[:count]].reshape(-1, side, side)


def _propose(planes: np.ndarray) -> tuple[int, int] | None:
    """Of the 64 grids, one whose coefficients are clearly the nearest to whole numbers, or to zero."""
    patches = _sample(planes, 15, PATCHES)
    if len(patches) < 8:
        return None
    coefficients = _SHIFTED @ (patches - 128) @ _SHIFTED.T  # (patch, top and frequency, left and frequency)
    # The trace comes first: of several compressions, only the last leaves it.
    for measure, least in ((trace(coefficients), 3), (1 / (1 + np.square(coefficients)), 1.5)):
        scores = measure.sum(0).reshape(8, 8, 8, 8).sum((1, 3))
        top, left = divmod(int(scores.argmax()), 8)
        others = _other_grids(scores, top, left)
        if scores[top, left] - others.max() > least * others.std():
            return top, left
    return None


@cache
def _fits() -> np.ndarray:
    """(bin, step): the log of how much likelier a coefficient is near the step's multiples than anywhere."""
    sizes = np.arange(FINE * LARGEST)[:, None] / FINE
    distance = abs((sizes + STEPS / 2) % STEPS - STEPS / 2)
    # The errors of rounding alone, and of changes too.
    density = 0.7 * _normal(distance, 0.31) + 0.28 * _normal(distance, 0.7)
    density[:, 0] = 0.98 + 0.25 * np.cos(2 * np.pi * distance[:, 0])  # at a step of 1 the peaks overlap
    return np.log(STEPS * density + 0.02).astype(np.float32)


def _normal(x: np.ndarray, deviation: float) -> np.ndarray:
    return np.exp(-0.5 * np.square(x / deviation)) / (deviation * np.sqrt(2 * np.pi))


def _fit_steps(coefficients: np.ndarray) -> tuple[np.ndarray, np.ndarray, float]:
    """For each frequency, the step that describes the (N, 64) coefficients most briefly.

    Also each step's reach, and how well the coefficients that are not zero fit, in nats.
    """
    bins = np.rint(abs(coefficients) * FINE).astype(np.intp)
    kept = bins < FINE * LARGEST
    tallies = np.bincount((bins + FINE * LARGEST * np.arange(64))[kept], minlength=64 * FINE * LARGEST)
    counts = tallies.reshape(64, -1).astype(np.float32)

    ranges = np.diff(np.pad(counts.T.cumsum(0), ((1, 0), (0, 0)))[_EDGES], axis=0)  # (range, step, frequency)
    brevity = (ranges * (np.log(ranges + 1e-3) - _LOG_WIDTHS)).sum(0).T + counts @ _fits()
    steps = STEPS[brevity.argmax(1)]
    steps[0] = (
        1  # the mean is left out: it shifts with brightness, and rounding in a flat block hides its step
    )

    nonzero = kept & (abs(coefficients) > np.maximum(steps / 2, 2.5))
    fits = np.where(nonzero, _fits()[bins * kept, steps - 1], 0)
    known = (fits > 0).sum(0) >= 4
    # Where all but a few were zero, the step is unknown, and larger than those that are known.
    fit, typical = (
        fits[:, known & (steps > 2) & _IRRATIONAL].sum(),
        np.quantile(steps[known], 0.75) if known.any() else 1,
    )
    steps = np.where(known | (steps == 1), steps, max(steps.max(), 16))
    reach = np.where(steps == 1, 0, np.where(known, np.inf, min(typical / 2, 3.5)))
    return steps.astype(np.float32), reach.astype(np.float32), float(fit)
