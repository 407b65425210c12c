"""What each embedding algorithm charges for changing a pixel by one, in plain torch."""

from collections.abc import Callable
from functools import cache
from itertools import product

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from ..backends import has_cpu_kernel

WET = 1e10  # the cost of a forbidden change

Taps = tuple[float, ...]

# fmt: off
_DAUBECHIES_8 = np.array([
    -0.0544158422, 0.3128715909, -0.6756307363, 0.5853546837, 0.0158291053, -0.2840155430, -0.0004724846,
    0.1287474266, 0.0173693010, -0.0440882539, -0.0139810279, 0.0087460940, 0.0048703530, -0.0003917404,
    -0.0006754494, -0.0001174768,
])
# fmt: on
_HIGH = _DAUBECHIES_8 - _DAUBECHIES_8.mean()  # so that flat regions respond with zero
_LOW = _HIGH[::-1] * (-1) ** np.arange(16)
_COSINES = np.sqrt(2 / 9) * np.cos(np.outer(range(9), np.arange(0.5, 9)) * np.pi / 9)  # a DCT, from row 1 on
_BLOCK = 16  # and no cost depends on pixels that are further away
_TILE = 512


@cache
def _band(taps: Taps) -> Tensor:
    rows = [np.pad(taps, (shift, 2 * _BLOCK - len(taps) - shift)) for shift in range(_BLOCK)]
    return torch.from_numpy(np.stack(rows))


def _pass(x: Tensor, taps: np.ndarray) -> Tensor:
    """Correlates each row with up to 17 taps, and transposes: (H, W) to (W - 16, H).

    Each block of 16 outputs is a banded matrix times 32 inputs, far faster than a float64 convolution.
    """
    windows = x.unfold(1, 2 * _BLOCK, _BLOCK).permute(1, 2, 0)
    return torch.bmm(_band(tuple(taps)).expand(len(windows), -1, -1), windows).flatten(0, 1)


def _padded(cover: Tensor, margin: int, filterings: int) -> Tensor:
    """Mirrored by `margin` at the top and left, and by enough for whole blocks at the other sides."""
    extra = [(margin, -side % _BLOCK + filterings * _BLOCK - margin) for side in cover.shape]
    return torch.from_numpy(np.pad(cover.numpy(), extra, "symmetric")).double()


def _wavelet_cost(
    cover: Tensor, weigh: Callable[[Tensor], Tensor], finish: Callable[[Tensor], Tensor]
) -> Tensor:
    """The sum of finish(spread(weigh(|R|))) over the three detail bands R."""
    x, total = _padded(cover, 15, 2), None
    for horizontal, verticals in ((_LOW, [_HIGH]), (_HIGH, [_LOW, _HIGH])):
        rows = _pass(x, horizontal[::-1])
        for vertical in verticals:
            weights = weigh(_pass(rows, vertical[::-1]).abs_())
            part = finish(_pass(_pass(weights, abs(horizontal)), abs(vertical)))
            total = part if total is None else total.add_(part)
    assert total is not None
    return total


def _s_uniward(cover: Tensor) -> Tensor:
    return _wavelet_cost(cover, lambda r: r.add_(1).reciprocal_(), lambda spread: spread)


def _wow(cover: Tensor) -> Tensor:
    return _wavelet_cost(cover, lambda r: r, Tensor.reciprocal_)


def _separable(x: Tensor, taps: np.ndarray) -> Tensor:
    return _pass(_pass(x, taps), taps)


def _hill(cover: Tensor) -> Tensor:
    residual = _separable(_padded(cover, 9, 3), np.array([0.5, -1.0, 0.5])).abs_()
    roughness = _separable(residual, np.full(3, 1 / 3))
    return _separable(roughness.add_(1 / WET).reciprocal_(), np.full(15, 1 / 15))


def _wiener_residual(cover: Tensor) -> Tensor:
    """What a 2x2 Wiener filter takes for noise, with zeros beyond the lower and right edges."""

    def local_mean(x: Tensor) -> Tensor:
        return F.avg_pool2d(F.pad(x, (0, 1, 0, 1))[None], 2, 1)[0]

    x = cover.float()  # in which these means and variances are exact
    mean = local_mean(x)
    variance = local_mean(x * x).sub_(mean * mean)
    noise = max(variance.numpy().mean(dtype=np.float64), 1e-30)  # 0 in a black image
    return x.sub_(mean).mul_(noise).div_(variance.clamp_min_(noise))


def _fisher_information(residual: Tensor) -> Tensor:
    """MiPOD's. A pixel's variance is the mean square of the 36 highest frequencies of its 9x9 window."""
    x = _padded(residual, 7, 2)
    energy = torch.zeros([side - _BLOCK for side in x.shape], dtype=torch.float64)
    for across in range(1, 9):
        rows = _pass(x, _COSINES[across])
        for down in range(9 - across, 9):
            energy += _pass(rows, _COSINES[down]).square_()
    return _separable(energy.div_(36).clamp_min_(0.01).pow_(-2), np.full(7, 1 / 7))


COSTS = {"wow": _wow, "s-uniward": _s_uniward, "hill": _hill, "mipod": _fisher_information}


def cost_map(cover: Tensor, algorithm: str) -> Tensor:
    """float32 (H, W) for one uint8 (H, W) plane, before 0 and 255 are considered.

    It works in tiles, so that the float64 maps and their margins stay small, whatever the shape.
    """
    x = _wiener_residual(cover) if algorithm == "mipod" else cover
    cost = torch.empty(x.shape, dtype=torch.float32)
    step = _TILE * max(1, _TILE // (min(x.shape) + 3 * _BLOCK))  # a thin cover gets long tiles
    for top, left in product(*(range(0, side, step) for side in x.shape)):
        above, before = min(top, _BLOCK), min(left, _BLOCK)
        tile = x[top - above : top + step + _BLOCK, left - before : left + step + _BLOCK]
        kept = cost[top : top + step, left : left + step]
        kept.copy_(COSTS[algorithm](tile)[above : above + kept.shape[0], before : before + kept.shape[1]])
    return cost.clamp_max_(WET)


@has_cpu_kernel
def fill_costs(covers: Tensor, algorithm: str, out: Tensor) -> None:
    """Writes the cost map of each plane of dense (N, C, H, W) covers."""
    for plane, cost in zip(covers.flatten(0, 1), out.flatten(0, 1), strict=True):
        cost.copy_(cost_map(plane, algorithm))
