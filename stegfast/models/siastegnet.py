"""SiaStegNet (You, Zhang and Zhao, 2021), which the Croix paper calls S-CNN."""

from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from .. import filters
from ..layers import ConvStack, FilterBank
from ..layers.stack import Residual, Sum
from .network import Network

CONTRAST = 0.1  # the weight of the second loss


def _normed(inputs: int, outputs: int, size: int = 3, stride: int = 1) -> list[nn.Module]:
    return [nn.Conv2d(inputs, outputs, size, stride, size // 2, bias=False), nn.BatchNorm2d(outputs)]


def _block(inputs: int, outputs: int) -> nn.Module:
    """It halves the maps if it widens them, and begins as its shortcut alone."""
    body = [
        *_normed(inputs, outputs, 3, 1 if inputs == outputs else 2),
        nn.ReLU(),
        *_normed(outputs, outputs),
    ]
    nn.init.zeros_(body[-1].get_parameter("weight"))
    joined = (
        Residual(*body)
        if inputs == outputs
        else Sum(ConvStack(*_normed(inputs, outputs, 1, 2)), ConvStack(*body))
    )
    return ConvStack(joined, nn.ReLU())


class SiaStegNet(Network):
    """One trunk looks at each half of the image. A stego's halves should differ, and a cover's agree."""

    def __init__(self) -> None:
        widths = (30, 30), (30, 30), (30, 30), (30, 64), (64, 64), (64, 128), (128, 128)
        trunk = ConvStack(
            FilterBank(filters.srm(False), torch.zeros(30), None, padding="valid", trainable=True),
            nn.BatchNorm2d(30),
            nn.ReLU(),
            *(_block(*pair) for pair in widths),
        )
        linear = nn.Linear(4 * 128 + 1, 2)
        init = partial(nn.init.kaiming_normal_, mode="fan_out")
        super().__init__(trunk, nn.Sequential(nn.Dropout(0.5), linear), init=init)
        nn.init.normal_(linear.weight, 0, 0.01)

    def outputs(self, images: Tensor) -> tuple[Tensor, Tensor]:
        """The logits, and the distance between the halves' features."""
        x, half = self.batch(images), images.shape[-1] // 2
        maps = [self.features(x[..., start : start + half]) for start in (0, half)]
        f, g = (self.pool(each.to(self._dtype())) for each in maps)
        distance = F.pairwise_distance(f, g)
        joined = [distance[:, None], (f + g) / 2, (f - g).square() / 2, f.minimum(g), f.maximum(g)]
        return self.head(torch.cat(joined, 1)), distance

    def forward(self, x: Tensor) -> Tensor:
        logits, _ = self.outputs(x)
        return logits if x.dim() == 4 else logits[0]

    def loss(self, outputs: Any, labels: Tensor) -> Tensor:
        logits, distance = outputs
        contrast = torch.where(labels == 0, distance, (1 - distance).relu()).square().mean()
        return super().loss(logits, labels) + CONTRAST * contrast
