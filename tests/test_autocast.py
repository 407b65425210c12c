"""The CPU's blocks under autocast: 16-bit products and storage."""

import copy

import pytest
import torch
from torch import nn

import stegfast
from stegfast import ConvBlock, ConvStack, FilterBank
from stegfast.kernels import cpu

from .common import BLOCK, photographs, relative, step

HALF = 5e-3  # relative L2, as torch's own bfloat16 convolution has it to within a factor of two
SMOOTH = {"negative_slope": 1.0, "norm": False}


def multiplies_shorts(module, x):
    return "in 16 bits" in str(stegfast.explain(module, x))


@pytest.mark.parametrize(
    ("inputs", "outputs", "size"), [(32, 32, 3), (65, 31, 3), (29, 60, 5), (128, 127, 3)]
)
@pytest.mark.parametrize("shape", [(2, 13, 22), (1, 9, 411)])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_a_convolution_is_as_accurate_as_torchs(instruction_set, inputs, outputs, size, shape, dtype):
    stack = ConvStack(nn.AvgPool2d(3, 1), ConvBlock(inputs, outputs, size, **SMOOTH))  # pieces overlap
    x = torch.randn(shape[0], inputs, *shape[1:]).requires_grad_()
    with stegfast.backend("reference"):
        exact = step(copy.deepcopy(stack).double(), x.double())
    with torch.autocast("cpu", dtype):
        found = step(stack, x)
        assert multiplies_shorts(stack, x) == cpu.has_pair_products and found["output 0"].dtype == dtype
    assert all(relative(found[name], exact[name]) < HALF for name in exact)
    assert not multiplies_shorts(stack, x)


@pytest.mark.parametrize("sign", [1, -1])
def test_the_worst_data_cannot_overflow_a_sum(instruction_set, sign):
    """Every channel and tile is alike, in the pattern that the input transform amplifies most."""
    block, axis = ConvBlock(128, 128, **SMOOTH, bias=False), torch.tensor([1.0, 1, -1, -1] * 25)
    nn.init.constant_(block.conv.weight, sign)
    for x in (axis[:8, None] * axis, axis.roll(1)[:8, None] * axis.roll(1), torch.ones(8, 100)):
        x, results = x.expand(1, 128, -1, -1), []
        for module, enabled in ((block, True), (copy.deepcopy(block).double(), False)):
            with torch.autocast("cpu", enabled=enabled), stegfast.backend("cpu" if enabled else "reference"):
                out = module(x.to(module.conv.weight.dtype))
            results.append((out, *torch.autograd.grad(out, module.conv.weight, x.to(out.dtype))))
        assert all(
            (found - exact).abs().max() < 0.02 * exact.abs().max()
            for found, exact in zip(*results, strict=True)
        )


@pytest.mark.parametrize("scale", [1e-20, 1e25, 0.0, torch.inf, torch.nan])
def test_an_extreme_image_spoils_no_other(instruction_set, scale):
    block, x = ConvBlock(32, 32, **SMOOTH, bias=False), torch.randn(3, 32, 9, 10)
    x[:, :5], block.conv.weight.detach()[:3] = 0, 0  # dead channels
    with torch.autocast("cpu"), torch.no_grad():
        expected = block(x)
        x[1] *= scale
        found = block(x).double()
    assert torch.equal(found[::2], expected[::2].double())
    if 0 < scale < torch.inf:
        assert relative(found[1] / scale, expected[1]) < HALF and not found[:, :3].any()
    else:
        assert not found[1].any() if scale == 0 else not found[1].isfinite().any()


def test_a_non_finite_gradient_reaches_the_weights(instruction_set):
    """Loss scaling relies on it."""
    block, grad = ConvBlock(32, 32, **SMOOTH), torch.zeros(2, 32, 8, 8, dtype=torch.bfloat16)
    grad[1, 3, 4, 4] = torch.inf
    with torch.autocast("cpu"):
        block(torch.randn(2, 32, 8, 8)).backward(grad)
    assert not block.conv.weight.grad[3].isfinite().any()


@pytest.mark.parametrize("name", ["wang", "croix"])
def test_shipped_weights_keep_their_scores(instruction_set, name):
    model, images = stegfast.load(name), photographs(6, 96, 101)
    with torch.no_grad():
        expected = model(images).diff()
        with torch.autocast("cpu"):
            found, alone = model(images).float().diff(), model.features(images[2:3])
            assert torch.equal(alone, model.features(images)[2:3])
    assert (found - expected).abs().median() < 0.06


@pytest.mark.parametrize("name", ["wang", "croix"])
def test_training_stores_half_as_much(name):
    model, stored = stegfast.models.create(name).features, []
    for enabled in (False, True):
        saved = {}

        def note(tensor, saved=saved):
            saved[tensor.data_ptr()] = tensor
            return tensor

        with (
            torch.autocast("cpu", enabled=enabled),
            torch.autograd.graph.saved_tensors_hooks(note, lambda t: t),
        ):
            model(photographs(8, 64, 64))
        stored.append(sum(tensor.nbytes for tensor in saved.values()))
    assert stored[1] < 0.55 * stored[0]


def test_a_filter_layer_stays_float32():
    layer, x = (
        FilterBank(torch.randn(32, 32, 3, 3), activation=None, out_dtype=torch.float32),
        torch.randn(1, 32, 8, 8),
    )
    with torch.autocast("cpu"):
        found = layer(x)
    assert relative(found, layer(x)) < BLOCK
