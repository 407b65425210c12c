"""Tiles give the result of one whole pass."""

import pytest
import torch

from stegfast import models
from stegfast.detection.tiling import Scanner

from .common import BLOCK, photographs, relative, settled


@pytest.mark.parametrize("name", ["wang", "croix", "croix-plain-conv", "xu", "yedroudj", "zhu", "gbras"])
@pytest.mark.parametrize(("height", "width", "tile"), [(203, 177, 64), (33, 193, 96)])
@torch.no_grad()
def test_tiling_changes_nothing(name, height, width, tile):
    image = photographs(1, height, width)
    model = settled(models.create(name), photographs(4, 64, 64))
    scanner = Scanner(model, tile)
    _, tiled = scanner.scan(image[0, 0])
    assert relative(tiled, model.features(image)) < BLOCK
    assert scanner.log_odds(tiled).item() == pytest.approx(model(image).diff().item(), rel=BLOCK, abs=BLOCK)
