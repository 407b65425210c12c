"""What each embedding algorithm charges for changing a pixel by one."""

from collections.abc import Callable
from functools import cache
from itertools import product

import numpy as np
import torch
from torch import Tensor

from ..spec import check_choice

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


def _hill(cover: Tensor) -> Tensor:
    def separable(x: Tensor, taps: np.ndarray) -> Tensor:
        return _pass(_pass(x, taps), taps)

    residual = separable(_padded(cover, 9, 3), np.array([0.5, -1.0, 0.5])).abs_()
    return separable(separable(residual, np.full(3, 1 / 3)).add_(1 / WET).reciprocal_(), np.full(15, 1 / 15))


COSTS = {"wow": _wow, "s-uniward": _s_uniward, "hill": _hill}


def cost_map(cover: Tensor, algorithm: str) -> Tensor:
    """float32 (H, W) for one uint8 (H, W) cover on the CPU, before 0 and 255 are considered.

    It works in tiles, so that the float64 maps and their margins stay small, whatever the shape.
    """
    cost = torch.empty_like(cover, dtype=torch.float32, memory_format=torch.contiguous_format)
    step = _TILE * max(1, _TILE // (min(cover.shape) + 3 * _BLOCK))  # a thin cover gets long tiles
    for top, left in product(*(range(0, side, step) for side in cover.shape)):
        above, before = min(top, _BLOCK), min(left, _BLOCK)
        tile = cover[top - above : top + step + _BLOCK, left - before : left + step + _BLOCK]
        kept = cost[top : top + step, left : left + step]
        kept.copy_(COSTS[algorithm](tile)[above : above + kept.shape[0], before : before + kept.shape[1]])
    return cost.clamp_max_(WET)


def planes(covers: Tensor) -> Tensor:
    """Checks covers, and returns them as (N, H, W) on the CPU."""
    if not isinstance(covers, Tensor) or covers.dtype != torch.uint8:
        found = covers.dtype if isinstance(covers, Tensor) else type(covers).__name__
        raise TypeError(f"covers must be a uint8 tensor, since ±1 is one step of 0..255; got {found}")
    if covers.dim() not in (3, 4) or covers.shape[-3] != 1 or 0 in covers.shape[-2:]:
        raise ValueError(f"covers must be gray, (N, 1, H, W) or (1, H, W); got shape {tuple(covers.shape)}")
    return covers.cpu().flatten(0, -3)


def costs(covers: Tensor, algorithm: str) -> tuple[Tensor, Tensor]:
    """The costs of +1 and of -1 at each pixel under "wow", "s-uniward" or "hill".

    `covers` is uint8 (N, 1, H, W), and both results are float32 of that shape. A forbidden change,
    such as +1 at 255, costs 1e10.

    >>> plus, minus = costs(torch.full((1, 1, 8, 8), 255, dtype=torch.uint8), "s-uniward")
    >>> plus.min().item(), minus.max().item() < 100
    (10000000000.0, True)
    """
    check_choice("algorithm", algorithm, tuple(COSTS))
    images = planes(covers)
    cost = torch.empty_like(images, dtype=torch.float32)
    for i, cover in enumerate(images):  # one at a time stays in cache
        cost[i] = cost_map(cover, algorithm)
    cost = cost.view(covers.shape).to(covers.device)
    return cost.masked_fill(covers == 255, WET), cost.masked_fill_(covers == 0, WET)
