"""Inputs and comparisons that the tests share."""

from importlib import resources
from typing import NamedTuple

import torch
from torch import nn

from stegfast.data.images import read_gray

# The one table of tolerances, against float64.
FRONT_END = 1e-3  # absolute: outputs and gradients on 0..255 images
BOUND = 0.01  # an inexact response this close to the clamp's bound may fall on either side
BLOCK = 1e-4  # relative L2: a block's results, and a network's logits and statistics
NETWORK_GRADIENT = 1e-2  # relative L2; some activations lie within rounding of a kink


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


def pixels(*shape):
    """Integer images that are full of ties and responses on the bound, with some extreme values."""
    gentle = torch.randint(120, 126, shape)
    return torch.where(torch.rand(shape) < 0.03, torch.randint(256, shape), gentle).to(torch.uint8)


def relative(found, expected):
    return ((found.cpu().double() - expected).norm() / expected.double().norm()).item()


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
