"""Runs layers on an image of any size, a tile at a time, with the result of one whole pass."""

from collections.abc import Callable
from itertools import pairwise
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from ..layers import ConvBlock, ConvStack, FilterBank, JointResiduals, SRMResiduals
from ..layers.hooks import is_ordinary
from ..layers.stack import Residual, Sum, stateless_op, stencil_of
from ..spec.steps import Pool, Stencil

TILE = 1024  # Croix-Net then holds about 100 MB, and the overlaps add an eighth to the work


class Footprint(NamedTuple):
    stride: int = 1
    reach: int = 0  # how far an output sees beyond its own `stride` inputs

    def then(self, other: "Footprint") -> "Footprint":
        return Footprint(self.stride * other.stride, self.reach + self.stride * other.reach)

    @staticmethod
    def of(stencil: Stencil) -> "Footprint":
        span = (max(stencil.rows, stencil.columns) - 1) * stencil.dilation
        return Footprint(
            stencil.stride, max(*stencil.padding, span + 1 - stencil.stride - min(stencil.padding))
        )


def footprint(layer: Any) -> Footprint | None:
    """None unless it is known for every part: a layer of another type, or a hook, might do anything."""
    kind = type(layer)
    if not is_ordinary(layer, kind):
        return None
    if kind in (JointResiduals, SRMResiduals, FilterBank):
        margins = layer.bank().margins
        return Footprint(1, max(*margins, 4 - min(margins)))
    if kind is nn.Conv2d:
        stencil = stencil_of(layer)
        return Footprint.of(stencil) if stencil and layer.padding_mode != "circular" else None
    if kind in (nn.BatchNorm2d, nn.Dropout2d, nn.Identity):
        return Footprint() if getattr(layer, "running_mean", True) is not None else None
    if op := stateless_op(layer):
        return Footprint.of(op.stencil) if isinstance(op, Pool) else Footprint()
    if kind not in (nn.Sequential, ConvStack, Residual, Sum, ConvBlock):
        return None
    parts = [footprint(part) for part in (layer.children() if kind is ConvBlock else layer)]
    total = Footprint()
    for part in parts:
        if part is None:
            return None
        total = Footprint(part.stride, max(total.reach, part.reach)) if kind is Sum else total.then(part)
    return total.then(Footprint(2)) if kind is ConvBlock and layer.pool else total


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


def tiled(
    layers: nn.Module, image: Tensor, device: torch.device, convert: Callable[[Tensor], Tensor] = lambda x: x
) -> Tensor:
    """`layers(convert(image[None]))`, for a (planes, H, W) image, where `convert` treats each pixel alone.

    The image goes whole if the layers' footprint is not known.
    """

    def run(pixels: Tensor) -> Tensor:
        return layers(convert(pixels[None].to(device)))

    tile = TILE if len(image) == 1 else TILE * 2 // 3  # three planes give more residuals to hold
    if max(image.shape[1:]) <= tile or (known := footprint(layers)) is None:
        return run(image)
    margin = -(-known.reach // known.stride) * known.stride
    rows, columns = (_spans(side, tile, known.stride, margin) for side in image.shape[1:])

    def strip(pixels: Tensor) -> Tensor:
        return torch.cat([run(pixels[..., x])[..., kept] for x, kept in columns], 3)

    return torch.cat([strip(image[:, y])[:, :, kept] for y, kept in rows], 2)
