"""Tiles give the result of one whole pass."""

import numpy as np
import pytest
import torch
from torch import nn

from stegfast import ConvBlock, ConvStack, SRMResiduals, models
from stegfast.models import tiling

from .common import BLOCK, photographs, relative, settled


def check_scan(model, image, monkeypatch, tile):
    model = settled(model, photographs(4, 64, 64))
    whole = model.scan(image[0], mapped=True)
    monkeypatch.setattr(tiling, "TILE", tile)
    tiled = model.scan(image[0], mapped=True)
    assert tiled.odds == pytest.approx(model(image).diff().item(), rel=BLOCK, abs=BLOCK)
    assert np.abs(tiled.map - whole.map).max() < BLOCK * max(1, np.abs(whole.map).max())


@pytest.mark.parametrize(
    "name", ["wang", "croix", "croix-plain-conv", "xu", "yedroudj", "zhu", "gbras", "aware", "srnet"]
)
@pytest.mark.parametrize(("height", "width", "tile"), [(203, 177, 64), (33, 193, 96)])
@torch.no_grad()
def test_tiling_changes_nothing(name, height, width, tile, monkeypatch):
    model, image = models.create(name), photographs(1, height, width).float()
    assert tiling.footprint(model.features) is not None
    check_scan(model, image, monkeypatch, tile)
    assert relative(tiling.tiled(model.features, image[0], model.device), model.features(image)) < BLOCK


@pytest.mark.parametrize(
    ("layer", "known"),
    [
        (nn.MaxPool2d(3, 2, 1), False),
        (nn.InstanceNorm2d(8), False),
        (nn.BatchNorm2d(8, track_running_stats=False), False),
        (nn.Conv2d(8, 8, 3, padding=1, padding_mode="circular"), False),
        (nn.Conv2d(8, 8, 3, 2, 1), True),
        (nn.Conv2d(8, 8, 4, 3), True),
        (nn.Conv2d(8, 8, 3, padding=5, dilation=3), True),
    ],
)
@torch.no_grad()
def test_only_known_footprints_are_tiled(layer, known, monkeypatch):
    features = ConvStack(SRMResiduals(), ConvBlock(30, 8), layer, ConvBlock(8, 8, pool=True))
    assert (tiling.footprint(features) is not None) == known
    check_scan(models.Network(features, nn.Linear(8, 2)), photographs(1, 203, 177), monkeypatch, 64)
