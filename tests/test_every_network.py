"""Every network's outputs, gradients and statistics on Triton, against the CPU's in float64.

`make gpu` runs them all. In the interpreter only Xu-Net runs, unless STEGFAST_ALL is set.
"""

import copy
import os

import pytest
import torch
from torch import nn

import stegfast
from benchmarks import networks
from stegfast import models

from .common import KINKED, kernels_run, misfits, photographs, relative, step
from .test_models import comparable, compare

pytest.importorskip("triton")
pytestmark = pytest.mark.parametrize("backend", ["triton"], indirect=True)


@pytest.fixture(autouse=True)
def _affordable(backend, name):
    if backend.interpreted and (
        name == "ye" or not (name.lower().startswith("xu") or os.getenv("STEGFAST_ALL"))
    ):
        pytest.skip("slow in the interpreter")


@pytest.mark.parametrize("name", models.NAMES)
@pytest.mark.parametrize("training", [True, False])
def test_a_network_of_the_package(backend, name, training):
    model = comparable(name)
    compare(model, (2, 256, 256) if model.fixed_size else (2, 35, 33), backend.device, training)


@pytest.mark.parametrize("name", networks.NETWORKS)
def test_an_accelerated_network(backend, name):
    """As in `compare`, one batch in a few has to match tightly."""
    torch.compiler.reset()
    model = networks.create(name, 33)
    for module in model.modules():
        if isinstance(module, nn.Dropout):
            module.p = 0.0  # a GPU draws other random numbers
    fast = stegfast.accelerate(copy.deepcopy(model)).to(backend.device)
    for images in photographs(16, 34, 37).float().split(2):
        fast.load_state_dict(model.state_dict())
        plain, exact = (step(copy.deepcopy(model).to(t), images.to(t)) for t in (torch.float, torch.double))
        with kernels_run() as calls:
            found = step(fast, images.to(backend.device))
        wrong = misfits(found, plain, exact)
        assert calls["pointwise_backward"]
        assert all(relative(found[tensor], exact[tensor]) < KINKED for tensor in wrong), wrong
        if not wrong:
            return
    pytest.fail(f"no batch matched; in the last, {wrong}")
