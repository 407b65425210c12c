"""Tells embedding in a decoded JPEG from edits that are as small. An edit follows the picture in some way."""

import numpy as np

from .jpeg_blocks import Blocks, chroma, cut, excess, undecodable
from .jpeg_grid import BLOCK_BASIS, Grid, luminance, trace

SAMPLE = 2048  # blocks that are studied closely
NOISE = 0.72  # the deviation of one coefficient's trace
_RISING = np.argsort(np.square(np.mgrid[:8, :8]).sum(0), None, "stable")[1:]  # frequencies, but for the mean


def are_random(planes: np.ndarray, grid: Grid, blocks: Blocks, touched: np.ndarray) -> bool:
    """Whether the changes owe nothing to the picture's colours, levels or frequencies."""

    def sample(mask: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Some blocks' (P, 8, 8, N) pixels and (64, N) coefficients."""
        rows, columns = (index[:: 1 + len(index) // SAMPLE] for index in np.nonzero(mask))
        pixels = cut(planes, grid)[..., rows, columns]
        return pixels, BLOCK_BASIS @ (luminance(pixels).reshape(64, -1) - 128)

    textured = blocks.texture >= np.median(blocks.texture[blocks.usable])
    pixels, coefficients = sample(blocks.usable & textured)
    toned = _follow_colours(pixels) if blocks.strays.any() else _follow_levels(pixels)
    filtered = (
        _follow_frequencies(sample(touched)[1], grid) if grid.is_coarse else _follow_edges(coefficients)
    )
    return not (toned or filtered or _are_patches(coefficients))


def _follow_colours(pixels: np.ndarray) -> bool:
    """Under a tone curve or another decoder's conversion, neighbours of one colour stray together."""
    same, stray = np.diff(chroma(pixels), axis=1) == 0, undecodable(pixels)[:, 1:]
    return stray.mean() > 0.6 or same[stray].sum() / (stray.sum() + 30) > 0.4 * same[~stray].mean()


def _follow_levels(pixels: np.ndarray) -> bool:
    """A tone curve doubles some levels or empties them."""
    levels = luminance(pixels).astype(np.intp)
    varied = abs(levels[2:] - levels[:-2]) > 2  # a flat area would make a peak of its own
    counts = np.bincount(levels[1:-1][varied], minlength=256)
    own, beside = counts[2:-2], (counts[1:-3] + counts[3:-1]) / 2
    return bool((abs(own - beside) > 0.3 * np.maximum(own, beside) + 2.5 * np.sqrt(own + beside)).any())


def _are_patches(coefficients: np.ndarray) -> bool:
    """A gradient or a conversion to gray moves whole patches, so low frequencies lose the most trace."""
    traces = trace(coefficients)[_RISING]
    low, high = traces[:9], traces[24:]
    return high.mean() - low.mean() > 3 * NOISE * np.sqrt(1 / low.size + 1 / high.size) + 0.01


def _follow_edges(coefficients: np.ndarray) -> bool:
    """A filter moves each coefficient by a share of itself, so the large ones keep no trace at all."""
    traces = trace(coefficients[1:][abs(coefficients[1:]) > 4.5])
    return traces.sum() < 0.01 * len(traces) + 3 * NOISE * np.sqrt(len(traces))


def _follow_frequencies(coefficients: np.ndarray, grid: Grid) -> bool:
    """Single pixels change all frequencies alike. A filter or a rough decoder scales or shifts some."""
    sure = _RISING[(grid.steps[_RISING] > 2) & (grid.reach[_RISING] > 0)]
    rest = excess(coefficients, grid)[sure]
    if not rest.any():
        return False
    rebuilt = np.where(abs(coefficients[sure]) > grid.steps[sure, None] / 2, coefficients[sure] - rest, 0)
    votes = np.stack([rest, rest * np.sign(rebuilt)])
    sigmas = votes.sum(2) / np.sqrt(np.square(votes).sum(2) + 1)
    power = np.square(rest).mean(1)
    tilt = power[: len(sure) // 4].mean() / power[len(sure) // 2 :].mean()
    count = rest.shape[1]
    return np.square(sigmas).mean(1).max() > 2 + count / 100 or tilt > 1.2 + 1 / np.sqrt(count)
