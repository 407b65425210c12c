"""The benchmarks compare like with like, and the GPU commands run."""

import subprocess
import sys

import pytest

from benchmarks import cases, peers
from stegfast import models

from .common import BLOCK, assert_within, photographs, relative, settled


@pytest.mark.parametrize("name", cases.LAYERS)
def test_a_layer_and_its_peer_agree(name):
    layer = cases.LAYERS[name]()
    x = cases.photographs(2, 20, 21, getattr(layer, "in_channels", 1)).float()
    assert_within(peers.PlainFrontEnd(layer)(x), layer(x))


@pytest.mark.parametrize("name", ["wang", "croix"])
def test_a_network_and_its_peer_agree(name):
    x = photographs(3, 40, 41).float()
    model = settled(models.create(name), x)
    assert relative(peers.plain_network(model)(x), model(x)) < BLOCK


@pytest.mark.slow
@pytest.mark.parametrize(
    ("command", "case"), [("gpu", "104 channels, forward, 1x7x9"), ("tiles", "30 trainable")]
)
def test_the_gpu_commands_at_toy_sizes(command, case):
    pytest.importorskip("triton")
    line = [sys.executable, "-m", f"benchmarks.{command}", "--toy", "--only", case]
    assert f"| {case}" in subprocess.check_output(line, text=True)
