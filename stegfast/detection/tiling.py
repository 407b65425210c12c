"""Runs a network on an image of any size, a tile at a time, with the result of one whole pass."""

from itertools import pairwise

import torch
from torch import Tensor, nn

from ..layers import ConvBlock, FilterBank, JointResiduals
from ..models import Network

TILE = 1024  # Croix-Net then holds about 100 MB, and the overlaps add an eighth to the work


def _footprint(layer: nn.Module) -> tuple[int, int]:
    """The stride of a size-keeping layer, and how far an output sees beyond its own inputs."""
    if isinstance(layer, JointResiduals | FilterBank):
        return 1, 2
    if isinstance(layer, nn.Conv2d):
        return 1, layer.kernel_size[0] // 2
    if isinstance(layer, nn.AvgPool2d):
        assert isinstance(layer.stride, int) and isinstance(layer.padding, int)
        return layer.stride, layer.padding
    stride, reach = 1, 0
    for part_stride, part_reach in map(_footprint, layer.children()):
        stride, reach = stride * part_stride, reach + stride * part_reach
    return 2 * stride if isinstance(layer, ConvBlock) and layer.pool else stride, reach


def _spans(length: int, tile: int, stride: int, margin: int) -> list[tuple[slice, slice]]:
    """Cuts an axis evenly: each tile's pixels with their margins, and the part of its output to keep."""
    count = -(-length // tile)
    edges = [length * i // count // stride * stride for i in range(count)] + [length]
    spans = []
    for start, stop in pairwise(edges):
        first = max(0, start - margin)
        kept = slice((start - first) // stride, (stop - first) // stride if stop < length else None)
        spans.append((slice(first, stop + margin), kept))
    return spans


class Scanner:
    """A network cut after its last pooling. Only the early part is tiled: the late one's maps are small."""

    def __init__(self, model: Network, tile: int = TILE) -> None:
        self.model, self.tile, self.device = model, tile, next(model.parameters()).device
        depth = 1 + max(i for i, layer in enumerate(model.features) if _footprint(layer)[0] > 1)
        self.early, self.late = model.features[:depth], model.features[depth:]
        self.stride, reach = _footprint(self.early)
        self.margin = -(-reach // self.stride) * self.stride

    def scan(self, plane: Tensor) -> tuple[Tensor, Tensor]:
        """For a uint8 (H, W) plane: the early part's mean outputs, and `model.features` as (1, C, h, w)."""
        if max(plane.shape) <= self.tile:
            middle = self._early(plane)
        else:
            rows, columns = (_spans(side, self.tile, self.stride, self.margin) for side in plane.shape)
            middle = torch.cat([self._strip(plane[y], columns)[:, :, kept] for y, kept in rows], 2)
        return middle[0].mean((1, 2)), self.late(middle)

    def _strip(self, pixels: Tensor, columns: list[tuple[slice, slice]]) -> Tensor:
        return torch.cat([self._early(pixels[:, x])[..., kept] for x, kept in columns], 3)

    def _early(self, pixels: Tensor) -> Tensor:
        return self.early(pixels[None, None].to(self.device))

    def log_odds(self, features: Tensor) -> Tensor:
        """(N,) log-odds of stego, from (N, C, h, w) feature maps."""
        return self.model.head(self.model.pool(features)).diff()[:, 0]
