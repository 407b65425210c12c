"""The five networks that the two papers compare against."""

from collections import OrderedDict
from functools import partial

import torch
from torch import nn

from .. import filters
from ..layers import TLU, ConvBlock, ConvStack, FilterBank, SpatialPyramidPool, SRMResiduals
from ..layers.plain import Abs, AveragePool
from ..layers.stack import Residual
from .network import Network, perceptron


def _average_5() -> nn.Module:
    return AveragePool(5, 2, padding=2)


def ye() -> Network:
    """Ye, Ni and Yi, 2017. Each `gap` keeps the later layers' numbers, which weights files hold."""
    gap = nn.Identity

    def conv(inputs: int, outputs: int, size: int = 3) -> nn.Module:
        return nn.Sequential(OrderedDict(conv=nn.Conv2d(inputs, outputs, size), relu=nn.ReLU()))

    features = ConvStack(
        SRMResiduals(padding="valid", normalize=False, trainable=True),
        *(conv(30, 30) for _ in range(3)),
        gap(),
        nn.AvgPool2d(2),
        *(layer for inputs in (30, 32, 32) for layer in (conv(inputs, 32, 5), gap(), nn.AvgPool2d(3, 2))),
        conv(32, 16),
        gap(),
        nn.Conv2d(16, 16, 3, stride=3),
        nn.ReLU(),
    )
    return Network(features, nn.Linear(144, 2), nn.Flatten(), fixed_size=256)


def xu() -> Network:
    """Xu, Wu and Shi, 2016."""
    features = ConvStack(
        FilterBank(filters.srm()[25:26], activation=None),
        ConvBlock(1, 8, 5, negative_slope=-1.0, activation_first=True, bias=False),
        nn.Tanh(),
        _average_5(),
        ConvBlock(8, 16, 5, negative_slope=1.0),
        nn.Tanh(),
        _average_5(),
        ConvBlock(16, 32, 1),
        _average_5(),
        ConvBlock(32, 64, 1),
        _average_5(),
        ConvBlock(64, 128, 1),
    )
    return Network(features, nn.Linear(128, 2))


def yedroudj() -> Network:
    """Yedroudj, Comby and Chaumont, 2018."""
    features = ConvStack(
        SRMResiduals(activation=None, normalize=False),
        ConvBlock(30, 30, 5, negative_slope=-1.0, activation_first=True, bias=False),
        TLU(3.0),
        ConvBlock(30, 30, 5, negative_slope=1.0, threshold=2.0),
        _average_5(),
        ConvBlock(30, 32),
        _average_5(),
        ConvBlock(32, 64),
        _average_5(),
        ConvBlock(64, 128),
    )
    return Network(features, perceptron(128, 256, 1024, 2))


def zhu() -> Network:
    """Zhang, Zhu, Liu and Liu, 2020."""
    depthwise = partial(nn.Conv2d, 30, 60, 3, padding=1, groups=30)
    features = ConvStack(
        SRMResiduals(activation=None, normalize=False, trainable=True, memory_format=torch.channels_last),
        Residual(
            depthwise(), Abs(), ConvBlock(60, 30, 1), depthwise(), ConvBlock(60, 30, 1, negative_slope=1.0)
        ),
        nn.ReLU(),
        ConvBlock(30, 32),
        _average_5(),
        ConvBlock(32, 32),
        _average_5(),
        ConvBlock(32, 64),
        _average_5(),
        ConvBlock(64, 128),
    )
    return Network(features, perceptron(128 * 21, 1024, 2), SpatialPyramidPool((4, 2, 1)))


def gbras() -> Network:
    """Tabares-Soto et al., 2021. Its last two layers are 1x1 convolutions, before the average."""

    def norm(channels: int) -> nn.Module:
        layer = nn.BatchNorm2d(channels, eps=1e-3, momentum=0.8)
        layer.register_parameter("weight", None)
        return layer

    def conv(inputs: int, outputs: int, size: int = 3) -> list[nn.Module]:
        return [ConvBlock(inputs, outputs, size, negative_slope=1.0, norm=False), nn.ELU(), norm(outputs)]

    def separable(channels: int) -> list[nn.Module]:
        return [
            nn.Conv2d(channels, channels, 1, groups=channels),
            nn.Conv2d(channels, 3 * channels, 3, padding=1, groups=channels, bias=False),
            *conv(3 * channels, channels, 1),
        ]

    features = ConvStack(
        FilterBank(filters.srm(), torch.ones(30), "tanh"),
        norm(30),
        Residual(*separable(30), *separable(30)),
        *conv(30, 30),
        *conv(30, 30),
        nn.AvgPool2d(2),
        *conv(30, 60),
        Residual(*separable(60), *separable(60)),
        *(layer for _ in range(3) for layer in (*conv(60, 60), nn.AvgPool2d(2))),
    )
    head = ConvStack(*conv(60, 30, 1), *conv(30, 2, 1), SpatialPyramidPool((1,)))
    return Network(features, head, nn.Identity())
