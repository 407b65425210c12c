"""SRNet (Boroumand, Chen and Fridrich, 2019), which learns its own filters."""

from functools import partial

import torch
from torch import Tensor, nn

from .. import filters
from ..layers import ConvBlock, ConvStack
from ..layers.plain import AveragePool
from ..layers.stack import Residual, Sum
from .network import Network

EPS = 1e-3


class SRNet(Network):
    suits_16_bits = False

    def __init__(self, planes: int = 1) -> None:
        block = partial(ConvBlock, bias=True, eps=EPS)
        linear = partial(block, negative_slope=1.0)

        def halving(inputs: int, outputs: int) -> nn.Module:
            return Sum(
                ConvStack(nn.Conv2d(inputs, outputs, 1, 2), nn.BatchNorm2d(outputs, EPS)),
                ConvStack(block(inputs, outputs), linear(outputs, outputs), AveragePool(3, 2, 1)),
            )

        features = ConvStack(
            block(planes, 64),
            block(64, 16),
            *(Residual(block(16, 16), linear(16, 16)) for _ in range(5)),
            *(halving(*widths) for widths in ((16, 16), (16, 64), (64, 128), (128, 256))),
            block(256, 512),
            linear(512, 512),
        )
        head = nn.Linear(512, 2)
        super().__init__(features, head, init=nn.init.kaiming_normal_, planes=planes)
        nn.init.normal_(head.weight, 0, 0.01)
        for conv in self.modules():
            if isinstance(conv, nn.Conv2d) and conv.bias is not None:
                nn.init.constant_(conv.bias, 0.2)

    def batch(self, x: Tensor) -> Tensor:
        return super().batch(x).to(self._dtype())  # it has no front end to take bytes

    @torch.no_grad()
    def quick_start(self) -> None:
        """The first layer begins high-pass, half of it as the 3x3 SRM filters, and the skips dominate."""
        first = next(self.parameters())
        first.sub_(first.mean((2, 3), keepdim=True))
        small = filters.srm()[[*range(12), *range(20, 25)], :, 1:4, 1:4]
        small *= 2**0.5 / small.flatten(1).norm(dim=1).view(-1, 1, 1, 1)
        first[: 2 * len(small)] = torch.cat([small, -small]) / self.planes
        for layer in self.features:
            if isinstance(layer, Residual):
                layer[-1].get_parameter("norm.weight").fill_(0.1)
