"""Small layers in plain torch."""

from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from .. import reference
from ..spec import check_threshold
from ..spec.steps import Pool, Stencil


class TLU(nn.Module):
    """The truncated linear unit: a clamp to ±threshold."""

    def __init__(self, threshold: float = 3.0) -> None:
        super().__init__()
        check_threshold(threshold)
        self.threshold = threshold

    def forward(self, x: Tensor) -> Tensor:
        return reference.clamp(x, -self.threshold, self.threshold)

    def extra_repr(self) -> str:
        return str(self.threshold)


class Abs(nn.Module):
    def forward(self, x: Tensor) -> Tensor:
        return x.abs()


class AveragePool(nn.AvgPool2d):
    """`nn.AvgPool2d`, with a right gradient on CUDA too; see `reference.average`."""

    def __init__(self, kernel_size: int, stride: int, padding: int = 0) -> None:
        super().__init__(kernel_size, stride, padding)

    def forward(self, input: Tensor) -> Tensor:
        stencil = Stencil.of(self.kernel_size, self.stride, self.padding)
        assert stencil is not None
        return reference.average(input, Pool(stencil))


class SpatialPyramidPool(nn.Module):
    """Averages over an n x n grid for each level n: (N, C, H, W) to (N, C * sum of n²), at any size."""

    def __init__(self, levels: Sequence[int] = (4, 2, 1)) -> None:
        super().__init__()
        if not levels or not all(isinstance(n, int) and n > 0 for n in levels):
            raise ValueError(f"levels must be positive integers; got {levels!r}")
        self.levels = tuple(levels)

    def forward(self, x: Tensor) -> Tensor:
        return torch.cat([F.adaptive_avg_pool2d(x, n).flatten(-3) for n in self.levels], -1)

    def extra_repr(self) -> str:
        return str(self.levels)
