"""The Triton epilogue: skips, activations, pools and padded channels, against torch in float64."""

import copy
from functools import partial

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode

import stegfast
from benchmarks import networks
from stegfast import ConvBlock, ConvStack, FilterBank, JointResiduals, SRMResiduals, filters, models
from stegfast.layers.plain import TLU, Abs
from stegfast.layers.stack import Residual

from .common import kernels_run, misfits, photographs, pixels, relative, step
from .test_blocks import compare, randomized

pytest.importorskip("triton")
pytestmark = pytest.mark.parametrize("backend", ["triton"], indirect=True)

ACTIVATIONS = {
    "relu": nn.ReLU(),
    "leaky_relu": nn.LeakyReLU(-0.1),
    "abs": Abs(),
    "clamp": TLU(1.0),
    "hardtanh": nn.Hardtanh(-1, 0.5),
    "tanh": nn.Tanh(),
    "elu": nn.ELU(0.7),
}
POOLS = {
    "2x2": nn.AvgPool2d(2),
    "3x3/2": nn.AvgPool2d(3, 2),
    "3x3/2, padded": nn.AvgPool2d(3, 2, 1),
    "5x5/2, padded": nn.AvgPool2d(5, 2, 2),
    "5x5/2, padding not counted": nn.AvgPool2d(5, 2, 2, count_include_pad=False),
    "3x3/1, padding not counted": nn.AvgPool2d(3, 1, 1, count_include_pad=False),
    "2x2/3, with gaps": nn.AvgPool2d(2, 3),
    "2x5/2": nn.AvgPool2d((2, 5), 2, (0, 1)),
}


def check(backend, module, x, launches):
    """Of the epilogue, in each direction. `module` is of torch's own layers."""
    with stegfast.backend("reference"):
        plain, exact = (
            step(copy.deepcopy(module).to(t), x.to(t).requires_grad_()) for t in (torch.float, torch.double)
        )
    with kernels_run() as calls:
        found = step(module.to(backend.device), x.to(backend.device).requires_grad_())
    assert not misfits(found, plain, exact)
    assert calls["pointwise"] == calls["pointwise_backward"] == launches


@pytest.mark.parametrize("name", ACTIVATIONS)
@pytest.mark.parametrize("training", [True, False])
def test_an_activation_in_every_place_of_one_kernel(backend, name, training):
    activation = ACTIVATIONS[name]
    body = Residual(nn.Conv2d(7, 7, 3, padding=1), activation, nn.BatchNorm2d(7), activation)
    stack = randomized(ConvStack(body, activation, nn.AvgPool2d(3, 2, 1))).train(training)
    check(backend, stack, torch.randn(2, 7, 9, 11), 1)


@pytest.mark.parametrize("name", ACTIVATIONS)
def test_an_activation_has_torchs_values_and_gradients_at_its_kinks(backend, name):
    values = [-torch.inf, -30, -1, -0.25, -1e-6, -0.0, 0, 1e-6, 0.24, 0.26, 0.5, 1, 30, torch.inf, torch.nan]
    x, conv = torch.tensor(values).view(1, 1, 3, 5), nn.Conv2d(1, 1, 1, bias=False).requires_grad_(False)
    nn.init.ones_(conv.weight)
    expected = step(ACTIVATIONS[name], x.double().requires_grad_())
    with kernels_run() as calls:
        found = step(
            ConvStack(conv, ACTIVATIONS[name]).to(backend.device), x.to(backend.device).requires_grad_()
        )
    assert calls["pointwise_backward"]
    close = partial(torch.testing.assert_close, rtol=5e-6, atol=1e-12, equal_nan=True, check_dtype=False)
    close(found["output 0"].cpu(), expected["output 0"])
    close(found["x"].cpu().flatten()[:-1], expected["x"].flatten()[:-1])  # at NaN, torch's devices differ


@pytest.mark.parametrize("name", POOLS)
@pytest.mark.parametrize("shape", [(2, 5, 11, 13), (1, 130, 6, 5)])
def test_a_pool(backend, name, shape):
    stack = randomized(ConvStack(nn.BatchNorm2d(shape[1]), nn.Tanh(), POOLS[name]))
    check(backend, stack, torch.randn(shape), 1)


def test_a_pool_too_large_for_the_kernel_goes_to_torch_unpadded(backend):
    stack = ConvStack(nn.Conv2d(3, 30, 1), nn.ELU(), nn.AvgPool2d(9, 2, 4), nn.BatchNorm2d(30))
    check(backend, stack, torch.randn(2, 3, 11, 13), 2)


def test_a_long_chain_of_activations_takes_two_kernels(backend):
    chain = nn.LeakyReLU(-0.5), nn.Hardtanh(0.1, 1), nn.ELU(2), TLU(0.9)
    check(backend, ConvStack(nn.Conv2d(3, 5, 1), *chain, nn.BatchNorm2d(5)), torch.randn(2, 3, 5, 7), 2)


def test_more_blocks_than_programs(backend, monkeypatch):
    monkeypatch.setattr("stegfast.kernels.triton.normalization.MAX_PARTS", 19)
    stack = ConvStack(Residual(nn.BatchNorm2d(70)), nn.Tanh())
    check(backend, randomized(stack), torch.randn(3, 70, 11, 13), 1)


class Branches(nn.Module):
    """The sum comes long after its first branch, which it takes as its second operand."""

    def __init__(self):
        super().__init__()
        self.first, self.second = networks.conv_norm(3, 30), networks.conv_norm(3, 30, 1)
        self.last = nn.Conv2d(30, 5, 1)

    def forward(self, x):
        first, second = self.first(x), F.elu(self.second(x))
        joined = 3 * torch.tanh(second + first)
        return self.last(F.pad(joined, (1, 0, 0, 2)) * 2), (joined + joined).clamp(min=-0.3)


def test_either_side_of_a_sum_takes_it(backend):
    model, x = randomized(Branches()), torch.randn(2, 3, 7, 9)
    plain, exact = (step(copy.deepcopy(model).to(t), x.to(t)) for t in (torch.float, torch.double))
    with kernels_run() as calls:
        found = step(stegfast.accelerate(model).to(backend.device), x.to(backend.device))
    assert calls["pointwise_backward"] and not misfits(found, plain, exact)
    parts = stegfast.explain(model, x.to(backend.device)).fused
    assert parts[1].ops[0].startswith("conv 3x3") and parts[1].ops[-3:] == ("add", "tanh", "scale")


def test_a_float32_skip_beside_a_16_bit_convolution(backend):
    stack = ConvStack(Residual(nn.Conv2d(8, 8, 1), nn.BatchNorm2d(8)), nn.Tanh())
    x = torch.randn(2, 8, 5, 7)
    with stegfast.backend("reference"):
        exact = step(copy.deepcopy(stack).double(), x.double().requires_grad_())
    run = torch.autocast(backend.device, torch.float16)(stack.to(backend.device))
    with kernels_run() as calls:
        out = run(x := x.to(backend.device).requires_grad_())
        torch.manual_seed(1)
        (out * torch.randn(out.shape).to(out)).sum().backward()
    assert calls["pointwise_backward"] == 1
    assert (
        max(relative(out, exact["output 0"]), relative(x.grad, exact["x"])) < 4 * torch.finfo(torch.half).eps
    )


@pytest.mark.slow
def test_a_compiled_graph_with_padding_and_a_skip_trains_at_any_size(backend):
    torch.compiler.reset()
    body = Residual(nn.Conv2d(30, 30, 3, padding=1), nn.BatchNorm2d(30))
    stack = ConvStack(nn.Conv2d(3, 30, 1), nn.ELU(), body, nn.AvgPool2d(3, 2, 1)).to(backend.device)
    twin = copy.deepcopy(stack)
    twin.compile(backend="aot_eager", fullgraph=True, dynamic=True)
    for shape in ((2, 3, 7, 9), (4, 3, 6, 5)):
        x = torch.randn(shape, device=backend.device, requires_grad=True)
        with kernels_run() as calls:
            found = step(twin, x)
        assert calls["pointwise_backward"] == 2
        torch.testing.assert_close(found, step(stack, x))


class Convolutions(TorchDispatchMode):
    """The inputs and outputs of each, as cuDNN would get them."""

    def __init__(self):
        super().__init__()
        self.widths = []

    def __torch_dispatch__(self, op, types, arguments=(), keywords=None):
        if op is torch.ops.aten.convolution.default:
            self.widths.append((arguments[0].shape[1], len(arguments[1])))
        return op(*arguments, **keywords or {})


FRONTS = {
    "fixed": (partial(SRMResiduals, "tanh"), 32),
    "given": (lambda: FilterBank(filters.srm(), torch.ones(30), "tanh", trainable=True), 32),
    "folded": (partial(JointResiduals, activation="tanh"), 72),
    "extremes last": (partial(JointResiduals, False, False, activation="tanh", trainable=True), 10),
}


@pytest.mark.parametrize("front", FRONTS)
@pytest.mark.parametrize("training", [True, False])
def test_padded_channels_change_no_result(backend, front, training):
    build, width = FRONTS[front]
    smooth = partial(ConvBlock, negative_slope=1.0, activation_first=True)
    stack = ConvStack(
        first := build(),
        smooth(first.out_channels, 30),
        Residual(nn.Conv2d(30, 90, 3, padding=1, groups=30), nn.Conv2d(90, 30, 1), nn.ELU()),
        smooth(30, 60, separable=True, pool=True),
        nn.Conv2d(60, 60, 1),
        nn.Conv2d(60, 30, 1, groups=2),
        smooth(30, 30),
    )
    x = pixels(2, 1, 7, 9)
    compare(backend, randomized(stack).train(training), x, False)
    with Convolutions() as seen:
        assert stack(x.to(backend.device)).shape[1] == 30
    assert seen.widths == [(width, 32), (32, 96), (96, 32), (32, 32), (32, 64), (64, 60), (60, 30), (30, 32)]


def test_dropout_masks_padded_channels(backend):
    if not backend.interpreted:
        pytest.skip("a GPU draws other random numbers")
    stack = ConvStack(
        ConvBlock(3, 30), ConvBlock(30, 60, dropout=0.3, pool=True), ConvBlock(60, 5, dropout=0.3)
    )
    compare(backend, randomized(stack), torch.randn(3, 3, 6, 5))


@pytest.mark.parametrize("name", ["croix", "ye", "xu", "yedroudj", "zhu", "gbras"])
@torch.no_grad()
def test_torch_gets_only_convolutions_and_those_in_eights(backend, name, monkeypatch):
    for module in ("front_end", "normalization"):  # only the plan matters here
        monkeypatch.setattr(f"stegfast.kernels.triton.{module}.launch", lambda *arguments, **constants: None)
    model = models.create(name).to(backend.device).eval()
    x = photographs(1, *[model.fixed_size or 32] * 2).to(backend.device)
    assert all(part.ops[0].startswith("conv") for part in stegfast.explain(model.features, x).unfused)
    with Convolutions() as seen:
        model.features(x)
    assert all(width % 8 == 0 or width == 1 for pair in seen.widths for width in pair)
