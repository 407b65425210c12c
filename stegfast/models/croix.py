"""Croix-Net (de La Croix and Ahmad, 2023)."""

from collections.abc import Sequence
from functools import partial

import torch
from torch import nn

from ..layers import ConvBlock, ConvStack, SpatialPyramidPool, SRMResiduals
from .network import Network, near_identity, perceptron

EPS, MOMENTUM = 1e-3, 0.8  # the paper's momentum is 0.2, in Keras's opposite convention
WIDTH = 60  # of its last maps


class CroixNet(Network):
    @torch.no_grad()
    def quick_start(self) -> None:
        """Starts it as a shallow network, which learns far sooner than eleven random layers.

        Each convolution begins near the identity, and the head sees only the pyramid's global average.
        """
        near_identity(self.features, 0.15)
        # Each ReLU would cut at its input's mean, and nine such cuts leave only a few outliers.
        for block in list(self.features)[4:]:
            block.get_parameter("conv.bias").fill_(1.25)
        first = next(self.head.parameters())  # (512, cells * WIDTH), with the global cell last
        if finer := first.shape[1] - WIDTH:
            first.mul_(4)[:, :finer] = 0


def croix(
    separable: bool = True, negative_slope: float = -0.1, levels: Sequence[int] = (4, 2, 1), planes: int = 1
) -> Network:
    block = partial(
        ConvBlock, negative_slope=negative_slope, activation_first=True, eps=EPS, momentum=MOMENTUM
    )
    ds, conv = partial(block, separable=separable), partial(block, dropout=0.1)
    features = ConvStack(
        SRMResiduals(activation="tanh"),
        nn.BatchNorm2d(30 * planes, EPS, MOMENTUM),
        ds(30 * planes, 30),
        ds(30, 30),
        conv(30, 60, pool=True),
        conv(60, 60, pool=True),
        ds(60, 60),
        ds(60, 60),
        conv(60, 60),
        conv(60, 60),
        conv(60, 60, pool=True),
        conv(60, 60),
        conv(60, 60),
    )
    pooled = WIDTH * sum(n * n for n in levels)
    head = perceptron(pooled, 512, 128, 2, activation=partial(nn.LeakyReLU, negative_slope))
    return CroixNet(features, head, SpatialPyramidPool(levels), nn.init.xavier_normal_, planes=planes)
