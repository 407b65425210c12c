"""Scores are never rounded to TF32, and batched updates are those of a loop."""

import subprocess
import sys

import pytest
import torch

import stegfast
from stegfast import devices
from stegfast.detection import calibrate, calibration, detect
from stegfast.layers import stack
from stegfast.training import evaluate


def switches():
    backends = torch.backends
    return (
        backends.cudnn.allow_tf32,
        backends.cuda.matmul.allow_tf32,
        backends.cudnn.conv.fp32_precision == "tf32",
    )


@pytest.fixture
def tf32():
    torch.backends.cudnn.allow_tf32 = torch.backends.cuda.matmul.allow_tf32 = True
    yield
    torch.backends.cudnn.allow_tf32 = torch.backends.cuda.matmul.allow_tf32 = False


@pytest.mark.usefixtures("tf32")
@pytest.mark.parametrize("command", ["detect", "calibrate", "evaluate"])
def test_scoring_turns_tf32_off_and_then_back_on(covers, tmp_path, monkeypatch, command):
    seen, run = set(), stack.run
    monkeypatch.setattr(stack, "run", lambda *arguments: seen.add(switches()) or run(*arguments))
    if command == "detect":
        assert all(switches() == (True,) * 3 for _ in detect(covers))
    elif command == "calibrate":
        monkeypatch.setattr(calibration, "LEAST_COVERS", 100)
        with pytest.raises(ValueError, match="calibration needs"):
            calibrate("default", covers, tmp_path / "out.safetensors")
    else:
        evaluate(stegfast.load("default"), covers, algorithm="lsb-matching", payload=1.0)
    assert seen == {(False,) * 3} and switches() == (True,) * 3


@pytest.mark.slow
def test_torchs_newer_switches_are_turned_off_and_restored_too():
    """In a process of its own, since using them makes the older ones unreadable."""
    code = """
import torch
from stegfast.devices import without_tf32
owners = torch.backends.cudnn.conv, torch.backends.cudnn.rnn, torch.backends.cuda.matmul
for owner, precision in zip(owners, before := ["tf32", "ieee", "tf32"]):
    owner.fp32_precision = precision
with without_tf32:
    with without_tf32:
        pass
    assert [owner.fp32_precision for owner in owners] == ["ieee"] * 3
assert [owner.fp32_precision for owner in owners] == before
"""
    subprocess.run([sys.executable, "-c", code], check=True)


@pytest.mark.parametrize("repeated", [False, True])
def test_each_is_one_call_unless_a_tensor_repeats(monkeypatch, repeated):
    calls, together = [], torch._foreach_lerp_
    monkeypatch.setattr(devices, "is_cuda", lambda device: True)
    monkeypatch.setattr(torch, "_foreach_lerp_", lambda *lists: calls.append(together(*lists)))
    first = torch.zeros(2)
    second = first if repeated else torch.zeros(2)
    devices.each("lerp_", (first, second), (torch.ones(2), torch.ones(2)), (0.5, 0.25))
    assert [first[0], second[0], len(calls)] == ([0.625, 0.625, 0] if repeated else [0.5, 0.25, 1])
