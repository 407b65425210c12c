"""Finds stegos that were embedded with one key: they tend to change the same pixels."""

from collections.abc import Mapping

import numpy as np
import torch
from torch import Tensor

SKETCH = 2**14  # values that stand for a change map
SIGMAS = 7  # by chance, once in 10^11 comparisons
SUSPECT_SIGMAS = 3  # enough to name an image, once the set as a whole has shown a shared key
# What images share besides a key, such as a border or a JPEG grid, correlates far less than this.
LEAST_CORRELATION = 0.01


def sketch(changes: np.ndarray) -> Tensor:
    """Which of two neighbouring pixels changed, summed down to SKETCH values; correlations survive that.

    Neighbours have nearly the same chance of a change, so the key decides between them, not the content.
    The summands take fixed random signs, or a periodic pattern in the content would add up.
    """
    changed = np.pad(changes.ravel() != 0, (0, -changes.size % (2 * SKETCH))).view(np.int8)
    parts = np.diff(changed.reshape(-1, SKETCH, 2))[..., 0]
    signs = np.where(np.random.default_rng(0).random((len(parts), 1)) < 0.5, np.int8(1), np.int8(-1))
    return torch.from_numpy((parts * signs).sum(0, dtype=np.float32))


def sharing_a_key(sketches: Mapping[str, Tensor]) -> list[str]:
    """Under independent keys each product of two sketches' values is as likely + as -.

    Small images hold too few changes to show that in any one comparison. So each is also compared
    with the sum of the others, and then all those comparisons are pooled.
    """
    if len(sketches) < 2:
        return []
    maps = torch.stack(list(sketches.values()))  # (N, SKETCH)
    squares, others = maps.square(), maps.sum(0) - maps
    products, variances = (maps @ maps.T).fill_diagonal_(0), (squares @ squares.T).fill_diagonal_(0)
    shared = (products.abs() > SIGMAS * variances.sqrt()).any(1)

    lengths = maps.norm(dim=1)
    beyond_content = products.sum(1) - LEAST_CORRELATION * lengths * (lengths.sum() - lengths)
    sigmas = beyond_content / (squares * others.square()).sum(1).clamp_min(1).sqrt()
    if beyond_content.sum() > SIGMAS * (2 * variances.sum()).sqrt():
        shared |= sigmas >= min(SUSPECT_SIGMAS, sigmas.topk(2).values[1].item())
    shared |= sigmas > SIGMAS
    return [name for name, found in zip(sketches, shared, strict=True) if found]
