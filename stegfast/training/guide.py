"""A second task for the early layers: to say which pixels were changed, and in which direction.

A label gives one number to learn from for each image, and this gives one for each pixel. The layers that
answer it have learnt to predict a pixel from its neighbours, which is most of what detection needs.
"""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ..layers.stack import can_tap, tapped
from ..models import Detector, Network
from ..models.detector import scoring
from ..models.tiling import footprint

CELL = 8  # the side of the squares over which the rate of changes is taken as known


class Guide(nn.Module):
    """A 1x1 convolution on a network's last maps of full size. It is dropped after training."""

    def __init__(self, depth: int, channels: int, planes: int) -> None:
        super().__init__()
        self.depth, self.conv = depth, nn.Conv2d(channels, 2 * planes, 1)
        for weight in self.parameters():
            nn.init.zeros_(weight)

    @classmethod
    def of(cls, model: Detector) -> "Guide | None":
        """For a built-in network whose early maps lie pixel for pixel on the image."""
        if not (isinstance(model, Network) and model.is_plain() and can_tap(model.features)):
            return None
        strides = [getattr(footprint(layer), "stride", 0) for layer in model.features]
        depth = next((i for i, stride in enumerate(strides) if stride != 1), 0)
        if not any(weight.requires_grad for weight in model.features[:depth].parameters()):
            return None
        image = torch.zeros(2, model.planes, 16, 16, device=model.device)
        with scoring(model):
            maps = model.features[:depth](image.to(next(model.parameters()).dtype))
        return cls(depth, maps.shape[1], model.planes).to(maps) if maps.shape[2:] == (16, 16) else None

    def outputs(self, model: Network, images: Tensor) -> tuple[Tensor, Tensor]:
        """The logits; and for each pixel, how much likelier its neighbours make a +1, and a -1, in logs."""
        batch = model.batch(images)
        features, ratios = tapped(model.features, batch, self.depth, self.conv)
        return model.classify(features, batch), ratios

    @staticmethod
    def loss(ratios: Tensor, images: Tensor) -> Tensor:
        """The cross-entropy of the changes, less that of their rate alone, for covers and then stegos."""
        covers, stegos = images.chunk(2)
        moved = torch.stack([stegos > covers, stegos < covers]).float()
        ratios = ratios[len(covers) :].unflatten(1, (2, -1)).transpose(0, 1)
        ratios = ratios.to(torch.float32, memory_format=torch.contiguous_format).clamp(max=10)
        chance = _chance(moved.sum(0))
        total = 1 + chance * (ratios.exp().sum(0) - 2)
        return total.log().mean() - 2 * (ratios * moved).mean()


def _chance(changed: Tensor) -> Tensor:
    """Of each direction, from the other pixels of a cell. Without it the task would be to guess the costs."""
    height, width = changed.shape[2:]
    rates = F.avg_pool2d(changed, CELL, ceil_mode=True)
    spread = rates.repeat_interleave(CELL, 2).repeat_interleave(CELL, 3)[..., :height, :width]
    return (spread - changed / CELL**2).mul_(0.5).clamp_(0.002, 0.4)
