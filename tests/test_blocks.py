"""ConvBlock and ConvStack against ordinary modules in float64, on every back end."""

import copy

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn

import stegfast
from stegfast import ConvBlock, ConvStack

from .common import BLOCK, kernels_run, misfits, pixels, relative, step

WANG = {"threshold": 3.0}
CROIX = {"negative_slope": -0.1, "activation_first": True}
KINDS = {
    "3x3": WANG,
    "5x5, pooled": WANG | {"kernel_size": 5, "pool": True},
    "1x1": {"kernel_size": 1, "bias": True},
    "activation first, pooled": CROIX | {"pool": True},
    "separable": CROIX | {"separable": True},
    "no norm": {"norm": False, "negative_slope": 0.2},
    "7x7": {"kernel_size": 7},
}


def randomized(module):
    for norm in module.modules():
        if isinstance(norm, nn.BatchNorm2d):
            for tensor in (norm.weight, norm.running_var):
                nn.init.uniform_(tensor, 0.5, 2)
            for tensor in (norm.bias, norm.running_mean):
                nn.init.normal_(tensor, std=0.3)
    return module


def ordinary(block):
    """The same block from torch's own modules, sharing its state."""
    activation = [nn.LeakyReLU(block.negative_slope)]
    activation += [nn.Hardtanh(-block.threshold, block.threshold)] if block.threshold else []
    middle = [*activation, block.norm] if block.activation_first else [block.norm, *activation]
    parts = [block.dropout, block.depthwise, block.conv, *middle, nn.AvgPool2d(2) if block.pool else None]
    return nn.Sequential(*(part for part in parts if part is not None))


def oracle(module, dtype):
    """A copy that is made of torch's own modules, under the same names."""
    twin = copy.deepcopy(module).to("cpu", dtype)
    layers = twin if isinstance(twin, ConvStack) else [twin]
    twin.forward = nn.Sequential(*(ordinary(m) if isinstance(m, ConvBlock) else m for m in layers)).forward
    return twin


def compare(backend, module, x, x_grad=True):
    with stegfast.backend("reference"):
        plain, exact = (
            step(oracle(module, t), x.to(t).requires_grad_(x_grad)) for t in (torch.float, torch.double)
        )
    with kernels_run() as calls:
        found = step(module.to(backend.device), x.to(backend.device).requires_grad_(x_grad))
    assert calls and not misfits(found, plain, exact)


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("training", [True, False])
def test_block(backend, kind, training):
    block = randomized(ConvBlock(7, 19, **KINDS[kind])).train(training)
    compare(backend, block, torch.randn(2, 7, 11, 13))


@pytest.mark.parametrize("kind", KINDS)
def test_inference(backend, kind):
    with torch.no_grad():
        compare(
            backend, randomized(ConvBlock(30, 16, **KINDS[kind])).eval(), torch.randn(1, 30, 9, 18), False
        )


@given(
    channels=st.tuples(st.integers(1, 40), st.integers(1, 40)),
    shape=st.tuples(st.integers(2, 3), st.integers(2, 21), st.integers(2, 35)),
    kind=st.sampled_from(list(KINDS)),
    last=st.booleans(),
)
def test_any_shape(instruction_set, channels, shape, kind, last):
    x = torch.randn(shape[0], channels[0], *shape[1:])
    x = x.contiguous(memory_format=torch.channels_last) if last else x
    compare(instruction_set, randomized(ConvBlock(*channels, **KINDS[kind])), x)


@pytest.mark.parametrize("kind", list(KINDS)[:5])
def test_images_wider_than_a_strip(instruction_set, kind):
    """Without kinks: among this many values, one would lie within rounding of one."""
    smooth = KINDS[kind] | {"negative_slope": 1.0, "threshold": None}
    stack = ConvStack(ConvBlock(5, 17, **smooth), ConvBlock(17, 6, **smooth))
    compare(instruction_set, randomized(stack), torch.randn(1, 5, 23, 791))
    with torch.no_grad():
        compare(instruction_set, stack.eval(), torch.randn(1, 5, 23, 791), False)


@pytest.mark.parametrize("frozen", ["0.", "1.conv", "1.depthwise", "norm", "bias", "weight"])
@pytest.mark.parametrize("x_grad", [True, False])
def test_frozen_parameters(backend, frozen, x_grad):
    stack = randomized(ConvStack(ConvBlock(4, 6, pool=True), ConvBlock(6, 5, separable=True, **CROIX)))
    for name, parameter in stack.named_parameters():
        parameter.requires_grad_(frozen not in name)
    compare(backend, stack, torch.randn(2, 4, 9, 10), x_grad)


@pytest.mark.parametrize("front", [stegfast.JointResiduals(padding="reflect"), stegfast.SRMResiduals("tanh")])
@pytest.mark.parametrize("training", [True, False])
def test_a_front_end_feeds_the_blocks(backend, front, training):
    between = [] if front.dct else [nn.BatchNorm2d(30)]
    stack = ConvStack(front, *between, ConvBlock(front.out_channels, 8, **WANG), ConvBlock(8, 8, 5))
    with torch.set_grad_enabled(training):
        compare(backend, randomized(stack).train(training), pixels(2, 1, 9, 11), False)


def test_dropout_draws_what_torch_draws(instruction_set):
    stack = ConvStack(ConvBlock(9, 12, dropout=0.3), ConvBlock(12, 5, dropout=0.3, pool=True))
    compare(instruction_set, randomized(stack), torch.randn(3, 9, 8, 8))


def test_dropout_drops_whole_channels_and_their_gradients(backend):
    first, second = (
        ConvBlock(16, 16, 1, norm=False, negative_slope=1.0, bias=False, dropout=p) for p in (0, 0.5)
    )
    for block in (first, second):
        nn.init.dirac_(block.conv.weight)
    x = torch.ones(4, 16, 3, 3, device=backend.device, requires_grad=True)
    out = ConvStack(first, second).to(backend.device)(x)
    out.sum().backward()
    assert out.unique().tolist() == [0, 2] and out.var((2, 3)).max() == 0
    assert torch.equal(x.grad, out)


def test_variance_stays_accurate_beside_a_large_mean(backend):
    stack = ConvStack(nn.BatchNorm2d(3, momentum=1.0))
    x = torch.randn(2, 3, 16, 16) + 1000
    stack.to(backend.device)(x.to(backend.device))
    assert relative(stack[0].running_var, x.double().var((0, 2, 3))) < BLOCK


@pytest.mark.parametrize("options", [{"momentum": None}, {"track_running_stats": False}, {"affine": False}])
def test_other_batch_norms(backend, options):
    compare(
        backend, ConvStack(ConvBlock(3, 4, norm=False), nn.BatchNorm2d(4, **options)), torch.randn(2, 3, 6, 6)
    )


@pytest.mark.parametrize("training", [True, False])
def test_an_empty_batch_leaves_no_trace(backend, training):
    block = ConvBlock(3, 4, pool=True).to(backend.device).train(training)
    out = block(torch.empty(0, 3, 8, 8, device=backend.device))
    out.sum().backward()
    assert out.shape == (0, 4, 4, 4) and block.norm.running_var.eq(1).all()
    assert all(p.grad.eq(0).all() for p in block.parameters())


def test_hooks_see_the_parts():
    stack, seen = ConvStack(stegfast.SRMResiduals(), ConvBlock(30, 4), ConvBlock(4, 5)).eval(), []
    x = pixels(1, 1, 8, 8)
    expected = stack(x)
    for part in (stack[0], stack[1], stack[2].conv):
        part.register_forward_hook(lambda module, inputs, out: seen.append(out.shape[1]))
    assert relative(stack(x), expected) < BLOCK and seen == [30, 4, 5]


@pytest.mark.parametrize("how", ["global hook", "forward"])
def test_a_global_hook_or_a_replaced_forward_is_called(how, request):
    stack, seen = ConvStack(stegfast.SRMResiduals(), ConvBlock(30, 4), ConvBlock(4, 5), nn.Tanh()).eval(), []
    parts, x = [stack[0], stack[1], stack[2].conv, stack[2].norm, stack[3]], pixels(1, 1, 8, 8)
    expected = stack(x)
    if how == "global hook":
        hook = nn.modules.module.register_module_forward_hook(lambda module, *_: seen.append(module))
        request.addfinalizer(hook.remove)
    for part in parts if how == "forward" else ():
        part.forward = lambda x, part=part: (seen.append(part), type(part).forward(part, x))[1]
    assert relative(stack(x), expected) < BLOCK and all(part in seen for part in parts)


def test_a_training_pass_leaves_an_earlier_eval_passes_gradient_alone(backend):
    block, x = randomized(ConvBlock(5, 4)).to(backend.device), torch.randn(2, 5, 6, 7, device=backend.device)
    expected = torch.autograd.grad(block.eval()(x).sum(), block.parameters())
    out = block(x)
    block.train()(x + 1)
    assert all(map(torch.equal, torch.autograd.grad(out.sum(), block.parameters()), expected))


@pytest.mark.parametrize("options", [{}, {"norm": False}, {"norm": False, "negative_slope": 1.0}])
def test_the_output_may_be_overwritten(instruction_set, options):
    block, x = ConvBlock(5, 4, **options), torch.randn(2, 5, 6, 7)
    grads = [
        torch.autograd.grad(double(block(x), 2).sum(), block.conv.weight)[0]
        for double in (torch.mul, torch.Tensor.mul_)
    ]
    assert torch.equal(*grads)


@pytest.mark.parametrize(("inputs", "outputs", "size"), [(150, 130, 3), (129, 135, 5)])
@pytest.mark.parametrize("shape", [(3, 5, 7), (1, 49, 45)])
def test_wide_blocks(instruction_set, inputs, outputs, size, shape):
    block = randomized(ConvBlock(inputs, outputs, size, negative_slope=1.0, activation_first=True))
    compare(instruction_set, block.eval(), torch.randn(shape[0], inputs, *shape[1:]))


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_a_16_bit_block_runs_the_kernels(instruction_set, dtype):
    block, x = randomized(ConvBlock(6, 9, pool=True)).to(dtype), torch.randn(2, 6, 8, 9).to(dtype)
    expected = oracle(block, torch.double)(x.double())
    with kernels_run() as calls:
        found = block(x)
    assert calls and found.dtype == dtype and relative(found, expected) < torch.finfo(dtype).eps


def test_a_stack_of_torchs_own_layers_keeps_their_layout_and_their_writes():
    stack, x = ConvStack(nn.ReLU(inplace=True), nn.Conv2d(5, 4, 3), nn.ELU()), torch.randn(2, 5, 6, 7)
    with kernels_run() as calls:
        assert stack(x).is_contiguous() and x.min() == 0
    assert calls


def test_pool_is_not_a_size():
    with pytest.raises(ValueError, match="got 3"):
        ConvBlock(3, 4, pool=3)


@pytest.mark.parametrize(
    ("x", "error", "message"),
    [
        (torch.zeros(2, 5, 8, 8), ValueError, "takes 3 channels; got 5"),
        (torch.zeros(2, 3, 1, 8), ValueError, r"too small.*\(2, 3, 1, 8\)"),
        (torch.zeros(3, 8), ValueError, r"\(3, 8\)"),
        (torch.zeros(2, 3, 8, 8, dtype=torch.uint8), TypeError, "uint8"),
        (torch.zeros(2, 3, 8, 8, dtype=torch.float64), TypeError, "float64"),
    ],
)
def test_bad_input(x, error, message):
    with pytest.raises(error, match=message):
        ConvBlock(3, 4, pool=True)(x)
