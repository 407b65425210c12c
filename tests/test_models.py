"""Whole networks: parity with float64, training curves and weights files."""

import copy
import hashlib
import json

import pytest
import safetensors.torch
import torch
import torch.nn.functional as F

import stegfast
from stegfast import models

from .common import BLOCK, NETWORK_GRADIENT, photographs, relative, settled


def without_dropout(model):
    for module in model.modules():
        if isinstance(module, torch.nn.Dropout2d):
            module.p = 0.0
    return model


def gradient(model):
    return torch.cat([p.grad.flatten() for p in model.parameters() if p.requires_grad])


def compare(model, images, device, training):
    model = settled(without_dropout(model).to(device), images.to(device)).train(training)
    exact, labels = copy.deepcopy(model).cpu().double(), torch.arange(len(images)) % 2
    found = model(images.to(device))
    with stegfast.backend("reference"):
        expected = exact(images)
    assert relative(found, expected) < BLOCK and (expected.std(0) > 1e-3 * expected.abs().max()).all()
    for ours, theirs in zip(model.buffers(), exact.buffers(), strict=True):
        assert relative(ours, theirs) < BLOCK
    F.cross_entropy(found, labels.to(device)).backward()
    F.cross_entropy(expected, labels).backward()
    assert relative(gradient(model), gradient(exact)) < NETWORK_GRADIENT
    if not training:
        with torch.no_grad():
            assert relative(model(images.to(device)), expected) < BLOCK


@pytest.mark.parametrize("name", ["wang", "croix"])
@pytest.mark.parametrize("training", [True, False])
def test_both_networks_match_float64(backend, name, training):
    if backend.interpreted and not training:
        pytest.skip("slow in the interpreter, where the tests of single blocks cover eval mode")
    images = photographs(2, 32, 33) if backend.interpreted else photographs(4, 67, 53)
    compare(models.create(name), images, backend.device, training)


@pytest.mark.parametrize("name", sorted(set(models.NAMES) - {"wang", "croix"}))
def test_the_other_networks_match_float64(name):
    model = models.create(name)
    compare(model, photographs(2, 256, 256) if model.fixed_size else photographs(4, 67, 53), "cpu", True)


@pytest.mark.parametrize("name", ["wang", "croix"])
def test_200_steps_give_the_same_curve_with_and_without_the_kernels(name):
    start, covers = models.create(name), photographs(4, 32, 32)
    batches = [torch.cat([covers, stegfast.embed(covers, "lsb-matching", 1.0, seed)]) for seed in range(200)]

    def curve(backend):
        model, losses = copy.deepcopy(start), []
        optimizer = torch.optim.AdamW(model.parameters(), 3e-4)
        torch.manual_seed(0)
        with stegfast.backend(backend):
            for batch in batches:
                losses.append(F.cross_entropy(model(batch), torch.arange(8) // 4))
                optimizer.zero_grad()
                losses[-1].backward()
                optimizer.step()
        return torch.stack(losses).detach()

    fused, plain = curve("cpu"), curve("reference")
    torch.testing.assert_close(fused[:3], plain[:3], atol=2e-3, rtol=0)
    torch.testing.assert_close(fused.view(5, 40).mean(1), plain.view(5, 40).mean(1), atol=0.05, rtol=0)
    assert fused[-40:].mean() < 0.5


@pytest.mark.parametrize("name", ["wang", "croix"])
def test_results_repeat_and_ignore_the_rest_of_the_batch(instruction_set, name, monkeypatch):
    monkeypatch.setattr("stegfast.kernels.cpu._GROUP_PIXELS", 1)
    images = photographs(5, 70, 45)
    model = settled(models.create(name), images)

    def step():
        model.zero_grad()
        model(images).square().sum().backward()
        return gradient(model)

    assert torch.equal(step(), step())
    with torch.no_grad():
        assert torch.equal(model.features(images)[1], model.features(images[1]))


def test_sizes_follow_the_descriptions():
    values = sum(v.numel() for k, v in models.create("gbras").state_dict().items() if "num_batches" not in k)
    assert values == 166_598
    assert models.create("wang").features[1].conv.weight.shape == (32, 104, 3, 3)
    assert [layer.in_features for layer in models.create("croix").head[::2]] == [1260, 512, 128]


@pytest.mark.parametrize(
    ("name", "shape", "message"),
    [
        ("wang", (1, 1, 31, 64), "31x64"),
        ("croix", (1, 3, 32, 32), r"\(1, 3, 32, 32\)"),
        ("ye", (1, 1, 64, 64), "256"),
    ],
)
def test_bad_images(name, shape, message):
    with pytest.raises(ValueError, match=message):
        models.create(name)(torch.zeros(shape))


@pytest.mark.parametrize(
    ("name", "options"), [*((n, {}) for n in models.NAMES), ("wang", {"trainable": True})]
)
def test_save_and_load(tmp_path, name, options):
    model = models.create(name, **options)
    images = photographs(2, model.min_size, model.min_size)
    model.card["note"] = "kept"
    stegfast.save(settled(model, images), tmp_path / "model.safetensors")
    loaded = stegfast.load(tmp_path / "model.safetensors")
    assert not loaded.training and loaded.card == model.card and torch.equal(loaded(images), model(images))
    assert [p.requires_grad for p in loaded.parameters()] == [p.requires_grad for p in model.parameters()]


def test_bad_weights_files(tmp_path):
    path = tmp_path / "weights"
    stegfast.save(models.create("xu"), path)
    cases = {
        "damaged": path.read_bytes()[:-9],
        "checksum": path.read_bytes()[:-9] + b"scratched",
        "match its checksum": path.read_bytes().replace(b"xu", b"ye"),
        "did not write": safetensors.torch.save({"a": torch.ones(1)}),
        "newer stegfast": safetensors.torch.save({}, {"stegfast": json.dumps({"version": 99})}),
    }
    for cause, content in cases.items():
        path.write_bytes(content)
        with pytest.raises(ValueError, match=cause):
            stegfast.load(path)


def test_weights_without_a_checksum_load(tmp_path):
    state = models.create("xu").state_dict()
    header = {"version": 1, "model": "xu", "options": {}, "card": {}}
    safetensors.torch.save_file(state, tmp_path / "weights", {"stegfast": json.dumps(header)})
    assert torch.equal(stegfast.load(tmp_path / "weights").head.weight, state["head.weight"])


def test_a_changed_network_is_not_saved_as_the_original(tmp_path):
    model = models.create("wang")
    model.head = torch.nn.Linear(16, 5)
    with pytest.raises(ValueError, match=r"head\.weight"):
        stegfast.save(model, tmp_path / "weights")


def test_format_1_weights_still_fit():
    """A change to any network's keys or shapes needs a new format version and a migration."""
    with torch.device("meta"):
        states = [models.create(name).state_dict() for name in models.NAMES[:13]]
    layout = repr([[(key, tuple(value.shape)) for key, value in state.items()] for state in states])
    assert hashlib.sha256(layout.encode()).hexdigest()[:16] == "83a7efbdc1b61051"
