"""Training, evaluation and the papers' grids, at toy sizes."""

import copy
import dataclasses
import json
import shutil
import subprocess
import sys
import time
from functools import partial
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from PIL import Image
from torch.utils._python_dispatch import TorchDispatchMode

import stegfast
from stegfast import demo, devices
from stegfast.data.folders import embed_folder
from stegfast.data.images import read_gray, write_gray
from stegfast.training import evaluate, evaluation, loop, metrics, recipes, reproduce, runs, soap, train
from stegfast.training.soap import Soap

from .common import photographs

EASY = {"algorithm": "lsb-matching", "payload": 1.0}
quick = partial(train, **EASY, steps=2, device="cpu")


def same_weights(a, b):
    return all(map(torch.equal, a.state_dict().values(), b.state_dict().values()))


def test_the_fast_recipe_learns_and_is_tested_on_unseen_covers(tmp_path):
    covers, run = tmp_path / "covers", tmp_path / "run"
    for i, tile in enumerate(demo.tiles("clock_motion", 32)[:100]):
        write_gray(tile[0], covers / f"{i}.png")
    train(covers, run, **EASY, steps=50, split=(6, 1, 3))
    assert {p.name for p in run.iterdir()} == {
        "model.safetensors",
        "run.json",
        "split.json",
        "log.csv",
        "curve.png",
    }
    result = evaluate(run / "model.safetensors", covers, **EASY)
    assert result.names == json.loads((run / "split.json").read_text())["test"] and result.left_out == 70
    assert result.metrics["accuracy"].value > 0.9


@pytest.mark.parametrize(("model", "recipe"), [("wang", "fast"), ("wang", "paper"), ("croix", "paper")])
def test_a_killed_run_resumes_to_the_same_weights(covers, tmp_path, monkeypatch, model, recipe):
    steps = 20 if recipe == "fast" else 3  # through every stage
    run = partial(quick, covers, model=model, recipe=recipe, steps=steps)
    expected, step = run(tmp_path / "whole"), loop.Trainer.step

    def dies_after_one_step(trainer, images):
        if getattr(trainer, "stepped", False):
            raise KeyboardInterrupt
        trainer.stepped = True
        step(trainer, images)

    monkeypatch.setattr(loop, "CHECKPOINT_SECONDS", 0)
    monkeypatch.setattr(loop.Trainer, "step", dies_after_one_step)
    for _ in range(steps - 1):
        with pytest.raises(KeyboardInterrupt):
            run(tmp_path / "killed")
    assert same_weights(run(tmp_path / "killed"), expected)


@pytest.mark.parametrize("name", [name for name in stegfast.models.NAMES if name.startswith("croix")])
def test_croix_net_starts_shallow_and_blind_to_position(name):
    model = stegfast.models.create(name)
    model.quick_start()
    features = torch.randn(1, 60, 8, 8)
    assert torch.allclose(*(model.head(model.pool(x)) for x in (features, features.flip(2))), atol=1e-5)
    assert model.features[-1].conv.weight[:, :, 1, 1].diagonal().min() > 0.8


@pytest.mark.parametrize("name", ["wang", "croix"])
def test_a_quick_start_lets_the_early_maps_through(name):
    images = photographs(8, 64, 64)

    def likeness(model):
        early, late = (layers(images)[:, :16] for layers in (model.features[:4], model.features))
        early = torch.nn.functional.adaptive_avg_pool2d(early, late.shape[2:])
        return torch.corrcoef(torch.stack([early.flatten(), late.flatten()]))[0, 1]

    model = stegfast.models.create(name).train()
    for part in model.modules():
        part.training = not isinstance(part, torch.nn.Dropout2d)
    before = likeness(model)
    model.quick_start()
    assert abs(before) < 0.15 and likeness(model) > 0.25


def test_tuning_moves_the_weights_and_keeps_the_statistics(covers, tmp_path):
    before, after = stegfast.load("wang"), quick(covers, tmp_path / "run", init="wang", recipe="tune")
    assert all(map(torch.equal, before.buffers(), after.buffers())) and not same_weights(before, after)
    assert after.card["init"]["minutes"] == before.card["minutes"] and "calibration" not in after.card


def test_minutes_follow_the_clock(covers, tmp_path, monkeypatch):
    now, step = [0.0], loop.Trainer.step

    def read():
        now[0] += 0.001
        return now[0]

    def takes_five_seconds(trainer, images):
        now[0] += 5
        step(trainer, images)

    monkeypatch.setattr(time, "monotonic", read)
    monkeypatch.setattr(loop.Trainer, "step", takes_five_seconds)
    assert train(covers, tmp_path / "run", **EASY, minutes=1).card["steps"] == 11 and now[0] < 60


@pytest.mark.parametrize(("minutes", "compiling"), [(1, 3), (1, 0.001), (0.15, 10)])
def test_compiling_neither_skews_nor_uses_up_the_minutes(covers, tmp_path, monkeypatch, minutes, compiling):
    """Each of the four kinds of pass is slow the first time. A step takes a fortieth of the budget."""
    now, kinds, progress = [0.0], set(), []
    forward, step = stegfast.models.Network.forward, loop.Trainer.step

    def cold_at_first(model, x):
        kind = model.features[1].norm.training, torch.is_grad_enabled()
        now[0] += 0.001 if kind in kinds else compiling
        kinds.add(kind)
        return forward(model, x[[0, -1], :, :32, :32]).repeat_interleave(len(x) // 2, 0)

    def timed_step(trainer, images):
        now[0] += 60 * minutes / 40
        progress.append(trainer.state.progress)
        step(trainer, images)

    monkeypatch.setattr(time, "monotonic", lambda: now[0])
    monkeypatch.setattr(stegfast.models.Network, "forward", cold_at_first)
    monkeypatch.setattr(loop.Trainer, "step", timed_step)
    monkeypatch.setattr(runs, "plot_curve", lambda *arguments: None)
    unguided = dataclasses.replace(recipes.FAST, guide=lambda progress: 0)  # as on a GPU
    train(covers, tmp_path / "run", **EASY, recipe=unguided, minutes=minutes, device="cpu")
    validations = len((tmp_path / "run" / "log.csv").read_text().splitlines()) - 1
    assert len(kinds) == 4 and validations == 10 and len(progress) >= 19 and max(np.diff(progress)) < 0.11
    assert now[0] <= 60 * minutes + max(0, 4 * compiling - 15 * minutes)


def test_a_run_is_never_overwritten(covers, tmp_path):
    first = quick(covers, tmp_path / "run")
    assert same_weights(quick(covers, tmp_path / "run"), first)
    with pytest.raises(FileExistsError, match="seed 0, not 1"):
        quick(covers, tmp_path / "run", seed=1)
    (notes := tmp_path / "used" / "notes").mkdir(parents=True)
    with pytest.raises(FileExistsError, match="not empty"):
        quick(covers, notes.parent)
    (covers / "0.png").unlink()
    with pytest.raises(FileExistsError, match="covers"):
        quick(covers, tmp_path / "run")


def test_neither_transfer_nor_extra_folders_leak_into_the_test_split(covers, tmp_path):
    shutil.copytree(covers, tmp_path / "extra")
    write_gray(photographs(1, 40, 90)[0, 0], tmp_path / "extra" / "new.png")
    first = quick(covers, tmp_path / "first", extra=[tmp_path / "extra"], split=(5, 1, 4))
    assert len(first.card["trained_on"]) == 11
    quick(
        covers,
        tmp_path / "second",
        init=tmp_path / "first" / "model.safetensors",
        split_seed=9,
        trainable_filters=True,
    )
    tests = [
        set(json.loads((tmp_path / run / "split.json").read_text())["test"]) for run in ("first", "second")
    ]
    assert tests[1] < tests[0]


def test_given_jpeg_pairs(covers, tmp_path):
    for folder, quality in (("c", 95), ("s", 90)):
        (tmp_path / folder).mkdir()
        for path in covers.iterdir():
            gray = Image.open(path)
            Image.merge("RGB", [gray, gray.rotate(180), gray]).save(
                tmp_path / folder / f"{path.stem}.jpg", quality=quality
            )
    model = train(tmp_path / "c", tmp_path / "run", "xu", stegos=tmp_path / "s", steps=2)
    assert len(evaluate(model, tmp_path / "c", stegos=tmp_path / "s").names) == 2


def test_faulty_stegos_are_refused_before_training(covers, tmp_path):
    stegos, key = tmp_path / "stegos", torch.randint(2, (48, 48), dtype=torch.uint8)
    attempt = partial(train, covers, tmp_path / "run", stegos=stegos, steps=1)
    embed_folder(covers, stegos, "wow", 0.4)
    (stegos / "3.png").unlink()
    with pytest.raises(ValueError, match="no stego named 3"):
        attempt()
    for path in covers.iterdir():
        write_gray(read_gray(path).clamp_max(254) + key, stegos / path.name)
    with pytest.raises(ValueError, match="share an embedding key"):
        attempt()


def test_chance_gets_a_likely_cause(covers, tmp_path, capsys):
    train(covers, tmp_path / "run", algorithm="wow", payload=0.02, steps=1, split=(1, 3, 0))
    assert "stayed at chance. 1 steps are too few" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"minutes": 1}, "not both"),
        ({"steps": 0}, "steps must be over zero"),
        ({"payload": None}, "both an algorithm and a payload"),
        ({"model": "ye"}, r"\.png: ye takes only 256x256"),
        ({"split": (1, 0, 1)}, r"\(1, 0, 1\)"),
        ({"split": (float("nan"), 1, 1)}, "three numbers.*nan"),
        ({"split": (1, 1, float("inf"))}, "three numbers.*inf"),
        ({"device": "meta"}, "'meta' cannot be used"),
        ({"device": "cuda:99"}, "'cuda:99' cannot be used"),
        ({"recipe": "tune"}, "--init"),
        ({"recipe": "slow"}, "'slow'"),
        ({"sizes": [40, 16]}, "at least 32x32; got 16x16"),
        ({"sizes": [32, 32]}, r"\.png: .*got 32x31"),
        ({"sizes": [40], "vary": 0.5}, "two sizes"),
        ({"mix": [("wow", 9)]}, "got 9"),
        ({"device": "abacus"}, "'abacus'"),
    ],
)
def test_bad_settings_leave_nothing_behind(covers, tmp_path, options, message):
    with pytest.raises(ValueError, match=message):
        quick(covers, tmp_path / "run", **options)
    assert not (tmp_path / "run").exists()


WORKER = """
import os, sys, torch, stegfast.training as training
from stegfast.training.loop import Trainer
step = Trainer.step
def step_and_tell(self, images):
    step(self, images)
    torch.save([images, *self.model.parameters()], sys.argv[2] + os.environ["RANK"])
Trainer.step = step_and_tell
training.train(sys.argv[1], sys.argv[2], algorithm="wow", payload=0.4, minutes=0.1, device="cpu")
"""


@pytest.mark.slow
def test_two_processes_share_weights_and_not_batches(covers, tmp_path):
    torchrun = [
        sys.executable,
        "-m",
        "torch.distributed.run",
        "--standalone",
        "--local-addr=127.0.0.1",
        "--nproc-per-node=2",
    ]
    subprocess.run(
        [*torchrun, "--no-python", sys.executable, "-c", WORKER, covers, tmp_path / "run"],
        check=True,
        timeout=200,
    )
    first, second = (torch.load(tmp_path / f"run{rank}") for rank in range(2))
    assert not torch.equal(first[0], second[0]) and all(map(torch.equal, first[1:], second[1:]))
    assert stegfast.load(tmp_path / "run" / "model.safetensors").card["steps"] > 0


@pytest.fixture
def as_on_a_gpu(monkeypatch):
    """Call it, and the optimiser treats the CPU as a GPU."""
    stand_in = SimpleNamespace(is_cuda=lambda device: True, fetch=devices.fetch, send=devices.send)
    return partial(monkeypatch.setattr, soap, "devices", stand_in)


def test_soap_gives_each_weight_of_a_stack_its_own_update(as_on_a_gpu):
    """Also across a checkpoint, and while one of them has no gradient."""
    as_on_a_gpu()
    shapes = [(4, 6, 3, 3), (5, 3, 1, 3), (3, 4, 2, 2)]
    start = [torch.randn(shape, dtype=torch.float64) for shape in shapes]
    together, apart = ([weight.clone() for weight in start] for _ in range(2))
    groups = [together, *([weight] for weight in apart)]
    optimizers = [Soap(group, 0.01) for group in groups]
    for step in range(14):
        for number, pair in enumerate(zip(together, apart, strict=True)):
            pair[0].grad = pair[1].grad = None if (step, number) == (12, 1) else torch.randn_like(pair[0])
        for group, optimizer in zip(groups, optimizers, strict=True):
            if step == 11:
                (saved := Soap(group, 0.01)).load_state_dict(copy.deepcopy(optimizer.state_dict()))
                optimizer.load_state_dict(saved.state_dict())
            optimizer.step()
        assert step > 11 or len(optimizers[0]._stacks[0][1]) == 1
    torch.testing.assert_close(together, apart, atol=1e-7, rtol=0)
    assert all((weight - first).abs().mean() > 0.005 for weight, first in zip(together, start, strict=True))


@pytest.mark.parametrize("late", [False, True], ids=["fresh bases", "late bases"])
def test_soap_beats_adam_on_correlated_inputs(as_on_a_gpu, late):
    if late:
        as_on_a_gpu()
    x = torch.randn(64, 1, 3, 3) + 0.05 * torch.randn(64, 6, 3, 3)
    target = torch.conv2d(x, torch.randn(4, 6, 3, 3))

    def final_loss(kind):
        weight = torch.zeros(4, 6, 3, 3, requires_grad=True)
        optimizer = kind([weight], 0.05, weight_decay=0.0)
        for step in range(100):
            optimizer.param_groups[0]["lr"] = 0.3 * (1 - step / 100)
            optimizer.zero_grad()
            (loss := (torch.conv2d(x, weight) - target).square().mean()).backward()
            optimizer.step()
        return loss.item()

    assert final_loss(Soap) < final_loss(torch.optim.Adam) / 2


def test_training_needs_no_float64_on_its_device(covers, tmp_path, monkeypatch):
    """Apple's lack it. The host's part, the eigendecomposition, is left out."""
    step, draw, found = loop.Trainer.step, loop.Trainer.draw, []

    class Watcher(TorchDispatchMode):
        def __torch_dispatch__(self, op, types, arguments=(), keywords=None):
            out = op(*arguments, **keywords or {})
            found.extend(t.dtype for t in torch.utils._pytree.tree_leaves(out) if torch.is_tensor(t))
            return out

    def watched(method, *arguments):
        with Watcher():
            return method(*arguments)

    monkeypatch.setattr(soap, "_eigenvectors", lambda c, sides: torch.eye(c.shape[1]).expand_as(c))
    monkeypatch.setattr(loop.Trainer, "step", lambda *arguments: watched(step, *arguments))
    monkeypatch.setattr(loop.Trainer, "draw", lambda *arguments: watched(draw, *arguments))
    with stegfast.backend("reference"):
        quick(covers, tmp_path / "run")
    assert torch.float32 in found and torch.float64 not in found


def test_evaluate_runs_a_given_network_on_the_given_device(covers, monkeypatch):
    model, used = stegfast.load("default"), []
    with pytest.raises(ValueError, match="'abacus' cannot be used"):
        evaluate(model, covers, **EASY, device="abacus")
    monkeypatch.setattr("stegfast.models.storage.choose_device", torch.device)
    monkeypatch.setattr(evaluation, "evaluate_names", lambda network, *rest: used.append(network))
    evaluate(model, covers, **EASY, device="meta")
    assert next(used[0].parameters()).is_meta and next(model.parameters()).is_cpu


def test_metrics_on_a_case_worked_by_hand():
    scores = np.array([[-3, 4], [-2, 3], [1, -1], [2, 0.5]])
    expected = {"accuracy": 5 / 8, "tpr": 3 / 4, "fpr": 1 / 2, "pe": 1 / 4, "auc": 3 / 4, "md5": 1 / 2}
    expected["wauc"] = pytest.approx((2 * 0.4 + 0.1 + 0.25) / 1.4)
    assert metrics.figures(scores) == expected
    few, many = metrics.estimates(scores), metrics.estimates(np.tile(scores, (50, 1)))
    assert all(
        few[k].low <= many[k].low <= expected[k] <= many[k].high <= few[k].high
        for k in ("accuracy", "fpr", "auc")
    )


def test_reproduce_resumes_and_tabulates(covers, tmp_path):
    write_gray(photographs(1, 64, 64)[0, 0], tmp_path / "second" / "a.png")
    run = partial(reproduce, covers=covers, steps=1, device="cpu")
    table = run("wang", out=tmp_path / "wang", rows=["wang+transfer_wow_0.4", "ye"])
    assert "| wang+transfer | wow 0.4 | 92.0 |" in table and "ye was left out" in table
    assert "--second" in run("croix", out=tmp_path / "croix", rows=["croix+pooled"])
    again = partial(
        run, "croix", out=tmp_path / "croix", rows=["croix+*_wow_0.2"], second=tmp_path / "second"
    )
    assert (table := again()).count("| wow 0.2 |") == 4 and again() == table
    with pytest.raises(ValueError, match="'zhu' matches no cell"):
        run("wang", out=tmp_path / "wang", rows=["zhu"])
