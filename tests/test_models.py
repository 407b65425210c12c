"""Whole networks: parity with float64, training curves and weights files."""

import copy
import hashlib
import json

import pytest
import safetensors.torch
import torch
import torch.nn.functional as F
from torch.utils._python_dispatch import TorchDispatchMode

import stegfast
from stegfast import models

from .common import BLOCK, KINKED, kernels_run, misfits, photographs, relative, settled, step


def without_dropout(model):
    for module in model.modules():
        if isinstance(module, torch.nn.Dropout2d | torch.nn.Dropout):
            module.p = 0.0
    return model


def gradient(model):
    return torch.cat([p.grad.flatten() for p in model.parameters() if p.requires_grad])


def compare(model, shape, device, training):
    """Each tensor on its own.

    An activation within rounding of a kink moves a gradient by a percent in any float32 arithmetic, and
    about every third batch has one. A fault would show in every batch, so one tight match is asked for.
    """
    count, wrong = shape[0], []
    for images in photographs(8 * count * model.planes, *shape[1:]).view(8, count, -1, *shape[1:]):
        model = settled(without_dropout(model).to(device), images.to(device)).train(training)
        with stegfast.backend("reference"):
            plain, exact = (
                step(copy.deepcopy(model).to("cpu", t), images) for t in (torch.float, torch.double)
            )
        with kernels_run() as calls:
            found = step(model, images.to(device))
        logits = exact["output 0"]
        assert (
            calls
            and relative(found["output 0"], logits) < BLOCK
            and (logits.std(0) > 1e-3 * logits.abs().max()).all()
        )
        wrong = misfits(found, plain, exact)
        assert all(relative(found[name], exact[name]) < KINKED for name in wrong), wrong
        if not training:
            with torch.no_grad():
                assert relative(model(images.to(device)), logits) < BLOCK
        if not wrong:
            return
    pytest.fail(f"no batch matched; in the last, {wrong}")


@pytest.mark.parametrize("name", ["wang", "croix"])
@pytest.mark.parametrize("training", [True, False])
def test_both_networks_match_float64(backend, name, training):
    if backend.interpreted and not training:
        pytest.skip("slow in the interpreter, where the tests of single blocks cover eval mode")
    compare(
        models.create(name), (2, 32, 33) if backend.interpreted else (3, 39, 35), backend.device, training
    )


@pytest.mark.parametrize("name", ["wang", "croix", "aware"])
def test_three_planes_match_float64(name):
    compare(comparable(name, planes=3), (3, 39, 35), "cpu", True)


def comparable(name, **options):
    model = models.create(name, **options)
    for norm in model.modules():
        if isinstance(norm, torch.nn.BatchNorm2d) and norm.weight is not None and not norm.weight.any():
            torch.nn.init.ones_(norm.weight)  # or the layers before it would have no gradient to compare
    if model.fixed_size:  # millions of activations would always meet a kink, so it gets smooth ones
        for module in model.modules():
            for key, layer in module.named_children():
                if isinstance(layer, torch.nn.ReLU):
                    setattr(module, key, torch.nn.ELU())
    return model


@pytest.mark.parametrize("name", sorted(set(models.NAMES) - {"wang", "croix"}))
def test_the_other_networks_match_float64(name):
    model = comparable(name)
    compare(model, (2, 256, 256) if model.fixed_size else (3, 39, 35), "cpu", True)


@pytest.mark.parametrize("name", ["ye", "xu", "yedroudj", "zhu", "gbras"])
def test_a_baselines_features_leave_nothing_to_torch(name):
    with torch.no_grad():
        explanation = stegfast.explain(models.create(name).features.eval(), photographs(1, 256, 256))
    assert not explanation.unfused and len(explanation.fused) <= 6


@pytest.mark.parametrize("name", ["xu", "yedroudj", "zhu"])
@pytest.mark.parametrize("hooked", [False, True])
def test_torch_never_pads_a_channels_last_pool(name, hooked):
    """Its CUDA gradient would be wrong."""
    model, paddings = models.create(name).to(memory_format=torch.channels_last), []

    class Watcher(TorchDispatchMode):
        def __torch_dispatch__(self, op, types, arguments=(), keywords=None):
            if op is torch.ops.aten.avg_pool2d.default:
                paddings.append(arguments[3:4])
            return op(*arguments, **keywords or {})

    for layer in model.features if hooked else ():
        layer.register_forward_hook(lambda *_: None)
    with stegfast.backend("auto" if hooked else "reference"), Watcher():
        model(photographs(2, 32, 32))
    assert paddings and all(padding in ((), ([0, 0],)) for padding in paddings)


def test_a_given_networks_frozen_filters_are_kept():
    front = torch.nn.Conv2d(1, 30, 5).requires_grad_(False)
    before = copy.deepcopy(front.state_dict())
    models.Network(stegfast.ConvStack(front, stegfast.ConvBlock(30, 4)), torch.nn.Linear(4, 2))
    assert all(map(torch.equal, front.state_dict().values(), before.values()))


@pytest.mark.parametrize("name", ["wang", "croix"])
@pytest.mark.parametrize("forced", ["reference", "cpu"])
def test_bfloat16_with_float32_batch_norm(name, forced):
    images = photographs(4, 40, 40)
    model = stegfast.load(name)
    for module in model.modules():
        if isinstance(module, torch.nn.Conv2d | torch.nn.Linear):
            module.bfloat16()
    expected = copy.deepcopy(model).double()(images)
    with stegfast.backend(forced):
        assert relative(model(images), expected) < 0.05
        model.train()(images).sum().backward()
    assert all(p.grad.dtype == p.dtype and p.grad.isfinite().all() for p in model.parameters())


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
    monkeypatch.setattr("stegfast.ops.programs.GROUP_PIXELS", 1)
    images = photographs(5, 70, 45)
    model = settled(models.create(name), images)

    def grads():
        model.zero_grad()
        model(images).square().sum().backward()
        return gradient(model)

    assert torch.equal(grads(), grads())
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
        ("croix", (1, 3, 32, 32), r"takes gray.*\(N, 3, 32, 32\)"),
        ("ye", (1, 1, 64, 64), "256"),
    ],
)
def test_bad_images(name, shape, message):
    with pytest.raises(ValueError, match=message):
        models.create(name)(torch.zeros(shape))


@pytest.mark.parametrize(
    ("name", "options"),
    [*((n, {}) for n in models.NAMES), ("wang", {"trainable": True}), ("aware+colour", {})],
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
    stegfast.save(model, tmp_path / "weights")
    with pytest.raises(ValueError, match="weights of a changed wang"):
        stegfast.load(tmp_path / "weights")
    with pytest.raises(ValueError, match=r"head\.weight is \(5, 16\)"):
        stegfast.load(tmp_path / "weights", into=models.create("wang"))


def test_format_1_weights_still_fit():
    """A change to any network's keys or shapes needs a new format version and a migration."""
    with torch.device("meta"):
        states = [models.create(name).state_dict() for name in models.NAMES[:13]]
    layout = repr([[(key, tuple(value.shape)) for key, value in state.items()] for state in states])
    assert hashlib.sha256(layout.encode()).hexdigest()[:16] == "83a7efbdc1b61051"
