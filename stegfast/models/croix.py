"""Croix-Net (de La Croix and Ahmad, 2023)."""

from collections.abc import Sequence
from functools import partial

from torch import nn

from ..layers import ConvBlock, ConvStack, SpatialPyramidPool, SRMResiduals
from .network import Network, perceptron

EPS, MOMENTUM = 1e-3, 0.8  # the paper's momentum is 0.2, in Keras's opposite convention


def croix(separable: bool = True, negative_slope: float = -0.1, levels: Sequence[int] = (4, 2, 1)) -> Network:
    block = partial(
        ConvBlock, negative_slope=negative_slope, activation_first=True, eps=EPS, momentum=MOMENTUM
    )
    ds, conv = partial(block, separable=separable), partial(block, dropout=0.1)
    features = ConvStack(
        SRMResiduals(activation="tanh"),
        nn.BatchNorm2d(30, EPS, MOMENTUM),
        ds(30, 30),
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
    pooled = 60 * sum(n * n for n in levels)
    head = perceptron(pooled, 512, 128, 2, activation=partial(nn.LeakyReLU, negative_slope))
    return Network(features, head, SpatialPyramidPool(levels), nn.init.xavier_normal_)
