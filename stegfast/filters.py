"""The taps of the fixed filters, from their formulas. All are 5x5 cross-correlations."""

import numpy as np
import torch
from torch import Tensor

SRM_CHANNELS, DCT_CHANNELS, DISTINCT_DCT_CHANNELS, MINMAX_CHANNELS = 30, 64, 25, 10

# First, second and third order, 3x3 SQUARE with its EDGEs, 5x5 SQUARE with its EDGEs.
GROUP_SIZES = (8, 4, 8, 5, 5)
GROUP_DIVISORS = (1, 2, 3, 4, 12)
SRM_DIVISORS = tuple(d for d, size in zip(GROUP_DIVISORS, GROUP_SIZES, strict=True) for _ in range(size))

# On five samples, DCT frequency 5 is zero, 6 is minus 4, and 7 is minus 3: (frequency, sign).
DCT_ALIASES = ((0, 1), (1, 1), (2, 1), (3, 1), (4, 1), (0, 0), (4, -1), (3, -1))

_COMPASS = ((-1, 0), (-1, 1), (0, 1), (1, 1), (1, 0), (1, -1), (0, -1), (-1, -1))  # N, NE, .. NW
_SQUARE_3 = np.pad([[-1, 2, -1], [2, -4, 2], [-1, 2, -1]], 1)
_SQUARE_5 = np.array(
    [[-1, 2, -2, 2, -1], [2, -6, 8, -6, 2], [-2, 8, -12, 8, -2], [2, -6, 8, -6, 2], [-1, 2, -2, 2, -1]]
)


def _along(direction: tuple[int, int], taps_by_step: dict[int, int]) -> np.ndarray:
    taps = np.zeros((5, 5))
    for step, tap in taps_by_step.items():
        taps[2 + step * direction[0], 2 + step * direction[1]] = tap
    return taps


def _with_edges(square: np.ndarray) -> list[np.ndarray]:
    north = square * (np.arange(5) <= 2)[:, None]
    return [square, *(np.rot90(north, -turns) for turns in range(4))]


def _as_weight(taps: np.ndarray, dtype: torch.dtype) -> Tensor:
    return torch.from_numpy(taps.reshape(-1, 1, 5, 5) + 0.0).to(dtype)  # + 0.0 clears negative zeros


def srm(normalize: bool = True, dtype: torch.dtype = torch.float32) -> Tensor:
    """The 30 SRM filters, (30, 1, 5, 5). They are integers unless `normalize` divides each by its order."""
    taps = np.stack(
        [_along(d, {0: -1, 1: 1}) for d in _COMPASS]
        + [_along(d, {-1: 1, 0: -2, 1: 1}) for d in _COMPASS[:4]]
        + [_along(d, {-1: 1, 0: -3, 1: 3, 2: -1}) for d in _COMPASS]
        + _with_edges(_SQUARE_3)
        + _with_edges(_SQUARE_5)
    )
    return _as_weight(taps / np.reshape(SRM_DIVISORS, (-1, 1, 1)) if normalize else taps, dtype)


def dct(dtype: torch.dtype = torch.float32, distinct: bool = False) -> Tensor:
    """The 64 DCT filters, (64, 1, 5, 5); filter 8i + j has vertical frequency i and horizontal j.

    With `distinct`, only the 25 with both frequencies under 5. The rest are zero or repeat these.
    """
    frequency, sample = np.ogrid[:5, :5]
    basis = np.sqrt(np.where(frequency, 2, 1) / 5) * np.cos(np.pi * frequency * (2 * sample + 1) / 10)
    basis[np.abs(basis) < 1e-12] = 0
    if not distinct:
        basis = np.stack([sign * basis[alias] for alias, sign in DCT_ALIASES])
    return _as_weight(np.einsum("iy,jx->ijyx", basis, basis), dtype)


def fold(weight: Tensor, first: int) -> Tensor:
    """Rewrites a convolution's weight to read the 25 distinct DCT channels in place of all 64.

    `weight` is (O, I, h, w), with the DCT channels from `first` on; the result has 39 fewer inputs.
    The activations are odd, so a negated response stays negated, and the result is exact.
    """
    before, grid, after = weight.split([first, DCT_CHANNELS, weight.shape[1] - first - DCT_CHANNELS], 1)
    grid = grid.unflatten(1, (8, 8))
    for axis in (1, 2):
        unique, repeated, _, negated = grid.split([3, 2, 1, 2], axis)
        grid = torch.cat([unique, repeated - negated.flip(axis)], axis)
    return torch.cat([before, grid.flatten(1, 2), after], 1)
