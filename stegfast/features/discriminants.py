"""Fisher linear discriminants on a few of the features: fitting one, and the vote of many."""

from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from ..kernels import cpu
from . import reference
from .batches import on_kernels

RIDGE = 1e-10
GROWTHS = (0.0, 1e-12, 1e-8, 1e-4, 1.0)  # of the diagonal, tried in turn while the scatter is singular


class Discriminant(NamedTuple):
    weights: Tensor
    threshold: float
    margins: np.ndarray  # of all the samples, drawn or not; over 0 means class 1


def fit(x: Tensor, subspace: list[int], draws: np.ndarray, part: Tensor) -> Discriminant:
    """On d columns of (N, D) samples. `draws` (2, N) says how often each class drew each sample.

    `part` is float64 (N, d) scratch memory.
    """
    kernels = cpu if on_kernels() else reference
    origin = int(draws[0].argmax())  # less a drawn sample, a constant feature and its weight are exactly 0
    kernels.take_columns(x, subspace, origin, part)
    shares = torch.from_numpy(draws / draws.sum(1, keepdims=True))
    means = torch.stack([part.T @ share for share in shares])
    for growth in GROWTHS:
        if (weights := kernels.fisher_weights(part, shares, means, RIDGE, growth)) is not None:
            break
    else:
        raise ValueError(f"the features are too large to square: they reach {part.abs().max():g}")
    projections, offset = (part @ weights).numpy(), x[origin].numpy()[subspace] @ weights.numpy()
    sign, threshold = best_cut(projections, draws)
    scale = sign / (projections.std() or 1)  # so that different learners' margins compare
    return Discriminant(weights * scale, (threshold + offset) * scale, (projections - threshold) * scale)


def best_cut(projections: np.ndarray, draws: np.ndarray) -> tuple[int, float]:
    """The sign, and the midpoint between two drawn projections, that make the fewest errors."""
    drawn = np.flatnonzero(draws.any(0))
    order = drawn[np.argsort(projections[drawn])]
    values, below = projections[order], draws[:, order].cumsum(1)
    errors = below[0, -1] - below[0, :-1] + below[1, :-1]  # with class 1 above the cut
    errors = np.stack([errors, draws.sum() - errors], 1).astype(float)
    errors[values[:-1] == values[1:]] = np.inf
    cut, flipped = divmod(int(errors.argmin()), 2)
    return -1 if flipped else 1, float(values[cut] + values[cut + 1]) / 2


def vote(x: Tensor, subspaces: Tensor, weights: Tensor, thresholds: Tensor) -> Tensor:
    """float64 (N,) for (N, D) features: the share of (L, d) learners that say class 1, less that of the rest.

    Their mean margin adds less than one vote, so it decides only between samples with equal votes.
    """
    scores = []
    for part in x.split(64):
        columns = part.T.to(torch.float64, memory_format=torch.contiguous_format)
        margins = (
            F.embedding_bag(subspaces, columns, mode="sum", per_sample_weights=weights.double()).T
            - thresholds
        )
        scores.append(margins.sign().sum(1) + F.softsign(margins.mean(1)))
    return torch.cat(scores) / len(thresholds)
