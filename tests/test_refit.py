"""The last layer's fit to whole images, with which the default recipe ends."""

import copy
import dataclasses

import numpy as np
import pytest
import torch
from torch import nn

from stegfast import models
from stegfast.data.images import write_gray
from stegfast.training import loop, metrics, recipes, refit, train
from stegfast.training.evaluation import score

from .common import photographs, settled


def noisy_pairs(count):
    covers = photographs(count, 32, 32).float()
    return torch.stack([covers, covers + torch.randint(-6, 7, covers.shape)], 1).clamp(0, 255).byte()


@pytest.mark.parametrize("name", ["wang", "croix", "aware", "siastegnet"])
def test_it_lowers_the_loss_and_moves_only_the_stego_logit(name):
    pairs = noisy_pairs(60)
    model = settled(models.create(name), pairs.flatten(0, 1))
    last = refit.last_layer(model)
    last.bias.data[1] += 3
    before, loss = copy.deepcopy(model.state_dict()), metrics.cross_entropy(score(model, pairs[40:]))
    refit.refit(model, pairs[:40])
    assert metrics.cross_entropy(score(model, pairs[40:])) < np.log(2) < loss
    assert abs((1 / (1 + np.exp(-score(model, pairs[:40])))).mean() - 0.5) < 0.01  # true of any such optimum
    changed = [key for key, tensor in model.state_dict().items() if not tensor.equal(before[key])]
    assert len(changed) == 2 and last.weight[0].equal(before[changed[0]][0])


def test_a_few_pairs_change_nothing():
    model = models.create("wang")
    before = model.head.weight.clone()
    refit.refit(model, noisy_pairs(refit.LEAST_PAIRS - 1))
    assert model.head.weight.equal(before)


def test_a_frozen_layer_and_a_users_network_are_left_alone():
    frozen = models.create("wang")
    frozen.head.requires_grad_(False)
    own = models.storage.resolve(nn.Sequential(nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(1, 2)))
    assert [refit.last_layer(model) for model in (frozen, own, models.create("gbras"))] == [None] * 3


def test_a_run_ends_with_it_on_whole_training_images(tmp_path, monkeypatch):
    for i, cover in enumerate(photographs(12, 40, 56)):
        write_gray(cover[0], tmp_path / "covers" / f"{i}.png")
    calls = []
    monkeypatch.setattr(loop, "refit", lambda model, pairs: calls.append([pair.shape for pair in pairs]))
    for recipe in (recipes.FAST, dataclasses.replace(recipes.FAST, name="other", refit=False)):
        options = {"algorithm": "hill", "payload": 0.4, "steps": 2, "device": "cpu"}
        train(tmp_path / "covers", tmp_path / recipe.name, recipe=recipe, **options)
    (shapes,) = calls
    assert len(shapes) == 2 * loop.REFIT_PIXELS // (40 * 56)
    assert {(*shape[:2], *sorted(shape[2:])) for shape in shapes} == {(2, 1, 40, 56)}
