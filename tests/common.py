"""Inputs and comparisons that the tests share."""

import contextlib
from collections import Counter
from importlib import resources
from typing import NamedTuple

import pytest
import torch
from torch import nn

import stegfast
from stegfast import backends
from stegfast.data.images import read_gray
from stegfast.data.mixture import resized
from stegfast.kernels import cpu

# The one table of tolerances, against float64.
FRONT_END = 1e-3  # absolute: outputs and gradients on 0..255 images
BOUND = 0.01  # an inexact response this close to the clamp's bound may fall on either side
BLOCK = 1e-4  # relative L2: a block's results, and a network's logits and statistics
# A tensor's largest error, against its largest value, or else against torch's own float32 error.
LARGEST, TORCHS = 5e-5, 4
KINKED = 0.1  # relative L2 of a gradient, if some activation lies within rounding of a kink


class Backend(NamedTuple):
    name: str
    device: str

    @property
    def interpreted(self):
        return self.name == "triton" and self.device == "cpu"


def photographs(count, height, width):
    """Distinct uint8 crops of a real photograph."""
    photo = read_gray(resources.files("stegfast") / "photographs" / "camera.png").repeat(2, 2)
    crops = [photo[150 + 37 * i % 300 :, 100 + 53 * i % 350 :][:height, :width] for i in range(count)]
    return torch.stack(crops)[:, None]


def cover_and_stego():
    """256x256, of a photograph that the shipped weights have not seen."""
    cover = resized(read_gray(resources.files("stegfast") / "photographs" / "brick.png"), 256)
    return cover, stegfast.embed(cover[None], "s-uniward", 0.4, seed=0)[0]


def pixels(*shape):
    """Integer images that are full of ties and responses on the bound, with some extreme values."""
    gentle = torch.randint(120, 126, shape)
    return torch.where(torch.rand(shape) < 0.03, torch.randint(256, shape), gentle).to(torch.uint8)


def relative(found, expected):
    return ((found.cpu().double() - expected).norm() / expected.double().norm()).item()


def misfits(found, plain, exact):
    """The names of the tensors that are further from float64 than they may be. `plain` is torch's float32."""
    assert found.keys() == exact.keys(), found.keys() ^ exact.keys()

    def error(tensors, name):
        return (tensors[name].cpu().double() - exact[name]).abs().max()

    return [
        name
        for name in exact
        if not error(found, name) <= max(LARGEST * exact[name].abs().max(), TORCHS * error(plain, name))
    ]


def step(module, x):
    """The outputs, each gradient and each buffer after one forward and backward pass, by name."""
    torch.manual_seed(1)  # for dropout, and the outputs' gradients
    module.zero_grad()
    x = x.detach().requires_grad_(x.requires_grad)
    outputs = torch.utils._pytree.tree_leaves(module(x * 1 if x.requires_grad else x))
    if losses := [(out * torch.randn(out.shape).to(out)).sum() for out in outputs if out.requires_grad]:
        sum(losses).backward()
    grads = {name: p.grad for name, p in (*module.named_parameters(), ("x", x)) if p.grad is not None}
    results = {f"output {i}": out for i, out in enumerate(outputs)} | grads | dict(module.named_buffers())
    return {name: tensor.detach().clone() for name, tensor in results.items()}


@contextlib.contextmanager
def kernels_run():
    """Counts the calls of each launcher, so that a parity test cannot compare torch with torch."""
    calls, launchers = Counter(), [(cpu, "residuals"), (cpu, "sweep")]
    if backends.HAS_TRITON:
        launchers += [(backends.kernels("triton", None), name) for name in ("residuals", "pointwise")]

    def counted(name, launch):
        return lambda *arguments: (calls.update([name]), launch(*arguments))[1]

    with pytest.MonkeyPatch.context() as patch:
        for module, forward in launchers:
            for name in (forward, f"{forward}_backward"):
                patch.setattr(module, name, counted(name, getattr(module, name)))
        yield calls


@contextlib.contextmanager
def threads(count):
    before = torch.get_num_threads()
    torch.set_num_threads(count)
    try:
        yield
    finally:
        torch.set_num_threads(before)


def assert_within(found, expected, tolerance=FRONT_END):
    """16-bit results get one unit in their last place more."""
    ulp = torch.finfo(found.dtype).eps if found.element_size() == 2 else 0
    torch.testing.assert_close(found.cpu().double(), expected.double(), atol=tolerance, rtol=ulp)


def settled(model, images):
    """In eval mode with its statistics fitted to `images`. A fresh network's logits hardly vary."""
    norms = {m: m.momentum for m in model.modules() if isinstance(m, nn.BatchNorm2d)}
    for norm in norms:
        norm.momentum = 1.0
    with torch.no_grad():
        model.train()(images)
    for norm, momentum in norms.items():
        norm.momentum = momentum
    return model.eval()
