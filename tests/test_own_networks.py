"""A user's plain-torch network goes through the whole workflow."""

import copy
import csv
import json
import sys
from functools import partial

import numpy as np
import pytest
import safetensors.torch
import torch
from torch import nn

import stegfast
from stegfast import filters
from stegfast.training import Recipe, Stage, evaluate, loop, train

from .common import kernels_run

EASY = {"algorithm": "lsb-matching", "payload": 1.0}
quick = partial(train, **EASY, device="cpu")


class Net(nn.Module):
    def __init__(self, outputs=2):
        super().__init__()
        self.srm = nn.Conv2d(1, 30, 5, bias=False).requires_grad_(False)
        self.srm.weight.copy_(filters.srm())
        self.frozen = nn.BatchNorm2d(30).requires_grad_(False)
        self.body = nn.Sequential(nn.Conv2d(30, 8, 3), nn.BatchNorm2d(8), nn.ReLU(), nn.MaxPool2d(2))
        self.head = nn.Sequential(nn.Dropout(0.25), nn.Linear(8, outputs))

    def forward(self, x):
        return self.head(self.body(self.frozen(self.srm(x).clamp(-3, 3))).mean((2, 3)))


@pytest.fixture
def eager(monkeypatch):
    """Capturing takes seconds, and one test of it is enough."""
    monkeypatch.setattr("stegfast.models.foreign.captured", lambda backend: lambda module, x: module(x))


def same_weights(a, b):
    return all(map(torch.equal, a.state_dict().values(), b.state_dict().values()))


def test_it_trains_in_place_on_the_kernels_and_frozen_parts_stay(covers, tmp_path):
    net = Net()
    before = copy.deepcopy(net)
    with kernels_run() as kernels:
        assert quick(covers, tmp_path / "run", net, steps=1, lr=1e-4, batch=3) is net
    assert kernels and not net.training and "forward" not in vars(net) and net.head[0].p == 0.25
    assert same_weights(net.srm, before.srm) and same_weights(net.frozen, before.frozen)
    assert 0 < (net.body[0].weight - before.body[0].weight).abs().max() < 1e-4  # from its own start

    loaded = stegfast.load(tmp_path / "run" / "model.safetensors", into=Net())
    assert same_weights(loaded, net) and loaded.card == net.card
    results = [evaluate(model, covers, **EASY) for model in (net, loaded, torch.compile(net))]
    assert all(each.left_out == 18 and (each.scores == results[0].scores).all() for each in results)


def test_a_new_script_resumes_and_extends_the_run_but_not_with_other_layers(covers, tmp_path, eager):
    first = quick(covers, tmp_path / "run", Net(), steps=2)
    assert same_weights(quick(covers, tmp_path / "run", Net(), steps=2), first)
    assert quick(covers, tmp_path / "run", first, steps=3).card["steps"] == 3
    other = Net()
    other.body[2] = nn.ELU()
    with pytest.raises(FileExistsError, match="design"):
        quick(covers, tmp_path / "run", other, steps=3)


def test_what_else_a_run_knows_a_network_by(covers, tmp_path, eager):
    def make(threshold=3, bank=1.0):
        net = Net()
        net.threshold = threshold
        net.register_buffer("bank", torch.tensor(bank))
        return net

    run = partial(quick, covers, tmp_path / "run", steps=np.int64(1), seed=np.int64(1))
    run(make())
    run(make())
    safetensors.torch.save_file(make().state_dict(), tmp_path / "other.safetensors")
    for net, init in ((make(7), None), (make(bank=2.0), None), (make(), tmp_path / "other.safetensors")):
        with pytest.raises(FileExistsError, match=r"with (design|init)"):
            run(net, init=init)


def test_a_part_in_eval_mode_stays_frozen_after_init_and_when_extended(covers, tmp_path, eager):
    stegfast.save(net := Net(), tmp_path / "start.safetensors")
    net.body[1].eval()
    quick(covers, tmp_path / "run", net, steps=1, init=tmp_path / "start.safetensors")
    assert quick(covers, tmp_path / "run", net, steps=2).card["steps"] == 2
    assert not net.body[1].running_mean.any()


def test_a_changed_network_of_the_package_is_not_taken_for_the_stock_one(covers, tmp_path):
    model = stegfast.models.create("xu")
    model.features[2] = nn.ELU()
    assert quick(covers, tmp_path / "run", model, steps=1) is model
    with pytest.raises(ValueError, match="weights of a changed xu"):
        stegfast.load(tmp_path / "run" / "model.safetensors")


def test_a_panel_trains_its_member_for_the_covers(covers, tmp_path):
    before = copy.deepcopy(panel := stegfast.models.create("wang-linear+colour"))
    quick(covers, tmp_path / "run", panel, steps=1)
    assert same_weights(panel.colour, before.colour) and not same_weights(panel.gray, before.gray)


def test_a_network_of_one_size_gets_whole_images(covers, tmp_path, eager, monkeypatch):
    net, shapes, step = (
        nn.Sequential(nn.Conv2d(1, 2, 9, 8), nn.Flatten(), nn.Linear(50, 2)),
        [],
        loop.Trainer.step,
    )
    monkeypatch.setattr(loop.Trainer, "step", lambda self, x: (shapes.append(x.shape), step(self, x)))
    recipe = Recipe("mine", lambda model: torch.optim.SGD(model.parameters(), 1e-9), [Stage(0, 16, 27)])
    quick(covers, tmp_path / "run", net, recipe=recipe, steps=1)
    assert shapes == [(6, 1, 48, 48)]


def test_the_command_builds_it_and_no_file_does(covers, command, tmp_path, eager):
    (tmp_path / "my_nets.py").write_text("from tests.test_own_networks import Net")
    data = "covers --algorithm lsb-matching --payload 1"
    command(f"train {data} --out run --model my_nets:Net --epochs 1 --lr 0.01 --batch 8")
    del sys.modules["my_nets"]
    assert "--into" in command(f"evaluate run/model.safetensors {data}", 2) and "my_nets" not in sys.modules
    command(f"evaluate run/model.safetensors {data} --into my_nets:Net --scores scores.csv")
    rows = list(csv.DictReader((tmp_path / "scores.csv").read_text().splitlines()))
    test = json.loads((tmp_path / "run" / "split.json").read_text())["test"]
    assert [(row["name"], row["label"]) for row in rows] == [(name, label) for name in test for label in "01"]
    assert "No module named 'absent'" in command(f"train {data} --out other --model absent:Net", 2)
    del sys.modules["my_nets"]


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (partial(Net, 1), r"must give two logits.*it gave \(2, 1\)"),
        (lambda: nn.Sequential(Net(), nn.Softmax(1)), "gives probabilities"),
        (lambda: nn.Sequential(nn.Conv2d(3, 1, 1), Net()), r"fails on images of shape \(2, 1, 48, 48\)"),
        (lambda: Net().requires_grad_(False), "no parameter that needs a gradient"),
        (lambda: Net, "call it to make one"),
    ],
)
def test_a_refusal_names_its_cause(covers, tmp_path, make, message):
    with pytest.raises((ValueError, TypeError), match=message):
        quick(covers, tmp_path / "run", make(), steps=1)
    assert not (tmp_path / "run").exists()


def test_weights_files(tmp_path):
    net, path = Net(), tmp_path / "net.safetensors"
    net.tied = net.head
    stegfast.save(torch.compile(net), path)
    other = Net()
    before = copy.deepcopy(other)
    with pytest.raises(ValueError, match=r"do not fit Net: tied\.1\.\w+ has no place"):
        stegfast.load(path, into=other)
    assert same_weights(other, before)
    other.tied = other.head
    assert same_weights(stegfast.load(path, into=other), net)

    safetensors.torch.save_file(before.state_dict(), path)
    assert same_weights(stegfast.load(path, into=Net()), before)
    torch.save(before.state_dict(), tmp_path / "net.pt")
    with pytest.raises(ValueError, match="torch pickle"):
        stegfast.load(tmp_path / "net.pt", into=Net())
