"""The aids to a quick start, and what is particular to the later networks."""

import pytest
import torch
import torch.nn.functional as F

import stegfast
from stegfast import models
from stegfast.training.guide import Guide

from .common import BLOCK, cover_and_stego, kernels_run, photographs, relative, settled


@pytest.mark.parametrize(
    ("name", "depth"),
    [("wang", 3), ("croix", 4), ("aware", 4), ("srnet", 7), ("ye", None), ("siastegnet", None)],
)
def test_the_guide_reads_the_last_maps_of_full_size(name, depth):
    assert getattr(Guide.of(models.create(name)), "depth", None) == depth


def test_the_guide_changes_no_logit_and_its_gradient_reaches_the_early_layers():
    model, images = models.create("wang", planes=3), photographs(12, 33, 37).view(4, 3, 33, 37)
    guide = Guide.of(model)
    torch.nn.init.normal_(guide.conv.weight)
    with kernels_run() as calls:
        fused = guide.outputs(model, images)
    with stegfast.backend("reference"):
        plain = model(images), guide.conv(model.features[: guide.depth](images))
    weight = model.features[1].conv.weight
    gradients = [torch.autograd.grad(a.sum() + b.square().mean(), weight)[0] for a, b in (fused, plain)]
    assert calls and all(relative(*pair) < BLOCK for pair in zip(fused, plain, strict=True))
    assert relative(*gradients) < 0.02  # a kink may fall either way


def test_the_guides_loss_is_a_cross_entropy_less_that_of_the_rate():
    covers, ratios = torch.full((1, 1, 8, 8), 9), torch.randn(2, 2, 8, 8)
    changes = torch.randint(-1, 2, covers.shape) * (torch.rand(covers.shape) < 0.4)
    chance = (changes.abs().sum() - changes.abs()) / 128
    prior = torch.cat([1 - 2 * chance, chance, chance], 1).log()
    labels = changes[:, 0] % 3  # unchanged, +1, -1
    expected = F.cross_entropy(prior + F.pad(ratios[1:], (0, 0, 0, 0, 1, 0)), labels) - F.nll_loss(
        prior, labels
    )
    torch.testing.assert_close(Guide.loss(ratios, torch.cat([covers, covers + changes]).byte()), expected)


@pytest.mark.parametrize(("name", "count"), [("srnet", 4_779_618), ("siastegnet", 706_828)])
def test_the_published_parameter_counts(name, count):
    assert sum(weight.numel() for weight in models.create(name).parameters()) == count


def test_siastegnet_draws_a_covers_halves_together_and_a_stegos_apart():
    logits, labels = torch.zeros(3, 2), torch.tensor([0, 1, 1])
    loss = models.create("siastegnet").loss((logits, torch.tensor([0.5, 0.25, 2.0])), labels)
    assert loss == pytest.approx(F.cross_entropy(logits, labels) + 0.1 * (0.5**2 + 0.75**2) / 3)


def test_aware_net_weighs_the_places_that_an_embedding_would_change():
    images = photographs(1, 64, 64)
    images[..., 32:] = 100  # flat, and so spared
    features = torch.zeros(1, 64, 8, 8)
    features[..., :5] = 1
    even, _, weighted = models.create("aware").averages(features, images)[0, :-1].view(3, 64)[:, 0]
    assert even.item() == pytest.approx(5 / 8) and weighted > 0.9


def test_aware_nets_evidence_grows_with_the_image_up_to_a_limit():
    model = models.create("aware")
    factors = [
        model.averages(torch.ones(1, 64, side // 8, side // 8), photographs(1, side, side))[0, -1].item()
        for side in (128, 256, 512, 640)
    ]
    assert factors == pytest.approx([4**-0.4, 1, 4**0.4, 4**0.4])


def test_the_shipped_network_tells_adaptive_changes_from_uniform_ones():
    (cover, stego), model = cover_and_stego(), stegfast.load("default")
    matched = stegfast.embed(cover[None], "lsb-matching", 0.2, seed=0)
    assert model.scan(matched).adaptive < 0 < model.scan(stego[None]).adaptive


def test_a_panel_gives_each_image_to_its_member():
    panel, images = models.create("aware+colour"), photographs(6, 40, 40)
    for planes, member in ((1, panel.gray), (3, panel.colour)):
        batch = images.view(-1, planes, 40, 40)
        expected = settled(member, batch)(batch)
        assert panel(batch).equal(expected) and panel.for_planes(planes).card is panel.card
        assert panel.scan(batch[0]).odds == pytest.approx(expected[0].diff().item(), abs=BLOCK)
