"""What the kernels of csrc/features compute, in plain NumPy and torch, with their launchers' results."""

import numpy as np
import torch
from numpy.lib.stride_tricks import sliding_window_view
from torch import Tensor

from . import table


def cooccurrences(x: Tensor, weights: Tensor | None, all_steps: bool) -> Tensor:
    """(N, 2, histograms, 625) for uint8 (N, 1, H, W): the runs down columns, then those along rows."""
    maps = [None] * len(x) if weights is None else weights[:, 0].numpy()
    counts = [_cooccurrences(*each, all_steps) for each in zip(x[:, 0].numpy(), maps, strict=True)]
    return torch.from_numpy(np.stack(counts))


def _cooccurrences(image: np.ndarray, weights: np.ndarray | None, all_steps: bool) -> np.ndarray:
    histograms = table.histograms(all_steps)
    counts = np.zeros((2, len(histograms), table.BINS))
    for family in table.FAMILIES:
        windows = sliding_window_view(image.astype(np.int16), family.taps().shape[1:])
        residuals = [
            sum(w * windows[..., y, x] for (y, x), w in np.ndenumerate(t) if w) for t in family.taps()
        ]
        values = {q: family.quantise(np.stack(residuals), q) for q in family.steps_of(all_steps)}
        for direction in (0, 1):
            heaviest = None
            if weights is not None:
                centres = weights[family.margin : -family.margin, family.margin : -family.margin]
                heaviest = np.max(_runs(centres, direction), 0).ravel()
            for place, histogram in enumerate(histograms):
                for members in histogram.sets[direction] if histogram.family is family else ():
                    planes = values[histogram.q][list(members)]
                    for plane in planes if histogram.is_spam else (planes.min(0), 4 - planes.max(0)):
                        a, b, c, d = _runs(plane, direction)
                        bins = (25 * a + 5 * b + c).astype(np.int16) * 5 + d
                        counts[direction, place] += np.bincount(bins.ravel(), heaviest, table.BINS)
    return counts


def _runs(plane: np.ndarray, axis: int) -> list[np.ndarray]:
    """The first, second, third and fourth values of each run of four along an axis."""
    return list(np.moveaxis(sliding_window_view(plane, 4, axis), -1, 0))


def dct_counts(x: Tensor, basis: Tensor, thresholds: Tensor) -> Tensor:
    """(N, 64, 25, 4): for each mode and phase, how many responses reach each of four thresholds."""
    counts, vectors = np.zeros((len(x), 8, 8, 25, 4)), basis.numpy()
    rows, columns = (phases(side - 7) for side in x.shape[2:])
    first_bins = 5 * (5 * rows[:, None] + columns)
    for image, found in zip(x[:, 0].numpy(), counts, strict=True):
        for vertical, horizontal in np.ndindex(8, 8):
            if not horizontal:
                sums = sliding_window_view(image, 8, 0) @ vectors[vertical]
            sizes = np.abs(sliding_window_view(sums, 8, 1) @ vectors[horizontal])
            bins = first_bins + sum((sizes >= limit).view(np.int8) for limit in thresholds.tolist())
            histograms = np.bincount(bins.ravel(), minlength=125).reshape(25, 5)
            found[vertical, horizontal] = histograms[:, :0:-1].cumsum(1)[:, ::-1]
    return torch.from_numpy(counts).flatten(1, 2)


def phases(count: int) -> np.ndarray:
    """Each position's distance from the nearest line of the 8x8 grid."""
    return np.minimum(np.arange(count) % 8, -np.arange(count) % 8)


def take_columns(x: Tensor, columns: list[int], origin: int, out: Tensor) -> None:
    """Fills float64 (N, d) with these columns of (N, D) samples, less their values in the row `origin`."""
    out.copy_(x[:, columns]).sub_(x[origin, columns])


def fisher_weights(x: Tensor, shares: Tensor, means: Tensor, ridge: float, growth: float) -> Tensor | None:
    """Solves (Σ₀ + Σ₁ + ridge) w = μ₁ - μ₀ for (N, d) samples, of which each class has (2, N) shares.

    The diagonal also grows by `growth` times itself. Gives None unless the sum is positive definite.
    """
    labels, rows = shares.nonzero().T
    centred = (x[rows] - means[labels]) * shares[labels, rows, None].sqrt()
    scatter = centred.T @ centred
    scatter.diagonal().mul_(1 + growth).add_(ridge)
    factor, failed = torch.linalg.cholesky_ex(scatter)
    return None if failed else torch.cholesky_solve(means.diff(dim=0).T, factor)[:, 0]
