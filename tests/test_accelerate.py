"""`accelerate` behaves as eager torch does, however a model is written."""

import copy
import inspect
import io
import pickle
import subprocess
import sys

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

import stegfast
from benchmarks import networks

from .common import BLOCK, KINKED, kernels_run, misfits, photographs, relative, step

ENTRIES = {
    "accelerate": stegfast.accelerate,
    "compile": lambda model: torch.compile(model, backend="stegfast"),
}


@pytest.fixture(autouse=True)
def _fresh_compiler():
    torch.compiler.reset()
    with torch._dynamo.config.patch(recompile_limit=8, skip_nnmodule_hook_guards=True):  # torch's defaults
        yield


@pytest.fixture(params=ENTRIES)
def entry(request):
    return ENTRIES[request.param]


class Net(nn.Module):
    """Its forward pass is the function that it is given."""

    def __init__(self, body):
        super().__init__()
        self.body = body
        self.front, self.conv = nn.Conv2d(1, 6, 5, padding=2), nn.Conv2d(6, 6, 3, padding=1)
        self.norm = nn.BatchNorm2d(6)

    def forward(self, x):
        return self.body(self, x)

    def block(self, x):
        return F.elu(self.norm(self.conv(x)))


class Negate(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x.view_as(x)

    @staticmethod
    def backward(ctx, grad):
        return -grad


def plain(net, x):
    return net.block(net.front(x))


def views(net, x):
    pooled = F.max_pool2d(plain(net, x), 2)
    return net.front(x).view(len(x), -1), pooled.view(-1), torch.cat([pooled, pooled], 1).view(-1)


def no_grad(net, x):
    with torch.no_grad():
        x = net.front(x)
    return net.block(x)


def data_writes(net, x):
    first = net.front(x)
    net.front.weight.data *= 0.5
    net.front.weight.data[:, :, 2, 2] = -1
    return net.block(first.detach() + net.front(x).detach())


def writes_through_a_view(net, x):
    x = net.front(x)
    flat = x.flatten(1)
    x.add_(net.front(x[:, :1].detach().clone()))
    flat[:, ::2] *= 2
    return net.block(x), flat


def overwrites_an_input(net, x):
    y = net.front(x).sigmoid() * 2
    out = net.block(y.tanh())
    y.sub_(1)
    if not torch.is_grad_enabled():
        F.relu(x, inplace=True)
    return out, y, x


def reads_after_in_place(net, x):
    x = net.front(x)
    out = F.elu(x, inplace=True)
    skip = net.block(x)
    skip = skip * 1
    skip += out
    return skip, x


def branches(net, x):
    x = net.front(x)
    return net.block(x if net.training else -x)


def graph_break(net, x):
    x = net.block(net.front(x))
    if x.mean() > -9:
        x = net.block(x)
    return x.view(-1)


def numpy(net, x):
    np.random.seed(3)
    taps = torch.from_numpy(np.random.rand(6, 1, 3, 3)).to(x.dtype)
    return net.block(F.conv2d(x, taps))


def custom_function(net, x):
    return net.block(Negate.apply(net.front(x)))


def statistics_in_both_modes(net, x):
    x = plain(net, x)
    return F.batch_norm(x, net.norm.running_mean, net.norm.running_var) + net.norm.running_mean.view(-1, 1, 1)


def planes(net, x):
    return net.block(sum(net.front(plane) for plane in torch.cat([x, x * x], 1).split(1, 1)))


def pool_of_its_own_size(net, x):
    x = plain(net, x)
    return F.avg_pool2d(x, x.size()[2:]).view(x.size(0), -1)


def computed_weights(net, x):
    weight = (net.conv.weight * 2 + net.conv.weight.abs()).tanh()
    x = net.norm(F.conv2d(net.front(x), weight, padding=1))
    return F.conv2d(x, x), F.conv2d(net.conv.weight, net.conv.weight)


def dropouts(net, x):
    x = net.block(F.dropout2d(net.front(x), 0.4, net.training))
    return F.dropout2d(F.dropout(x, 0.2, net.training), 0.4, net.training)


STYLES = [
    *(views, no_grad, data_writes, writes_through_a_view, overwrites_an_input, reads_after_in_place),
    *(
        branches,
        graph_break,
        custom_function,
        statistics_in_both_modes,
        planes,
        pool_of_its_own_size,
        dropouts,
        computed_weights,
    ),
]


def compare(model, fast, x):
    """`fast` runs `model`. Returns the tensors that do not match."""
    twins = [copy.deepcopy(model).to(dtype) for dtype in (torch.float, torch.double)]
    for twin in twins:
        vars(twin).pop("forward", None)
    expected = [step(twin, x.to(next(twin.parameters()).dtype, copy=True)) for twin in twins]
    with kernels_run() as calls:
        found = {name.removeprefix("_orig_mod."): t for name, t in step(fast, x.clone()).items()}
    assert calls["sweep"]
    return {name: relative(found[name], expected[1][name]) for name in misfits(found, *expected)}


@pytest.mark.parametrize("style", STYLES)
def test_a_style_gives_eager_results(entry, style):
    fast = entry(model := Net(style))
    assert not compare(model, fast, torch.randn(2, 1, 9, 10))
    with torch.no_grad():
        assert not compare(model.eval(), fast, torch.randn(2, 1, 9, 10))


def test_numpy_keeps_its_own_random_numbers():
    assert not compare(model := stegfast.accelerate(Net(numpy)), model, torch.randn(2, 1, 9, 10))


@pytest.mark.parametrize("name", networks.NETWORKS)
def test_a_published_network(name):
    """As in test_models, one batch in a few has to match tightly."""
    model = stegfast.accelerate(networks.create(name, 33))
    for images in photographs(16, 34, 37).float().split(2):
        wrong = compare(model, model, images)
        assert all(error < KINKED for error in wrong.values()), wrong
        if not wrong:
            break
    left = {op.split()[0] for part in stegfast.explain(model, images).unfused for op in part.ops}
    assert not wrong and not left & {"conv", "conv2d", "batch_norm", "avg_pool2d", "elu", "tanh", "abs"}


@pytest.mark.parametrize(
    "kink", [nn.Hardtanh(-2, 2), stegfast.TLU(2.0), nn.ReLU(), nn.LeakyReLU(0.3), nn.ELU(2)]
)
def test_integer_responses_on_a_kink_get_torchs_gradient(instruction_set, kink):
    model = nn.Sequential(nn.Conv2d(1, 30, 5, bias=False), kink, stegfast.layers.plain.Abs())
    model[0].weight.detach().copy_(stegfast.filters.srm(normalize=False))
    assert not compare(stegfast.accelerate(model), model, torch.randint(3, (2, 1, 9, 9)).float())


def test_a_clamps_bound_gets_this_torchs_gradient():
    model = stegfast.accelerate(Net(lambda net, x: net.front(x).clamp(-2, 2)))
    model.front.weight.detach().random_(-1, 2), model.front.bias.detach().zero_()
    assert not compare(model, model, torch.randint(3, (2, 1, 9, 9)).float())


def test_it_is_the_same_model_and_its_copies_are_accelerated_too():
    model, x = Net(plain).eval(), torch.randn(1, 1, 8, 8)
    keys, parameters, expected = list(model.state_dict()), list(model.parameters()), model(x)
    assert stegfast.accelerate(stegfast.accelerate(model)) is model and type(model) is Net
    assert list(model.state_dict()) == keys and all(
        a is b for a, b in zip(model.parameters(), parameters, strict=True)
    )
    assert list(inspect.signature(model.forward).parameters) == ["x"] and relative(model(x), expected) < BLOCK
    for twin in (
        copy.deepcopy(model),
        pickle.loads(pickle.dumps(model)),
        model._replicate_for_data_parallel(),
    ):
        twin.front = nn.Conv2d(1, 6, 1)
        with kernels_run() as calls:
            assert relative(twin(x), Net.forward(twin, x)) < BLOCK and calls
    assert relative(model(x), expected) < BLOCK


def test_hooks_are_called_even_if_added_later(entry):
    fast, x, seen = entry(model := Net(plain)), torch.randn(2, 1, 8, 8), []
    fast(x)
    model.conv.register_forward_hook(lambda module, inputs, out: seen.append(out))
    model.norm.register_forward_pre_hook(lambda module, inputs: inputs[0] * 1)
    grads = [
        torch.autograd.grad(run(x).square().sum(), seen[-1])[0] for run in (fast, lambda x: plain(model, x))
    ]
    assert len(seen) == 2 and seen[0].is_contiguous() and relative(*seen) < BLOCK and relative(*grads) < BLOCK
    model.front.register_full_backward_hook(lambda module, inputs, grads: seen.append(grads[0]))
    fast(x.requires_grad_()).sum().backward()
    assert len(seen) == 4


@pytest.mark.parametrize("style", [plain, pool_of_its_own_size])
def test_new_sizes_and_modes_never_end_in_eager(entry, style):
    fast = entry(model := Net(style))
    for i, shape in enumerate([(2, 9, 9), (3, 9, 9), (1, 12, 9), (4, 31, 8), (2, 8, 8), (1, 5, 40)]):
        for training in (True, False):
            with torch.set_grad_enabled(i % 2 == 0):
                assert not compare(model.train(training), fast, torch.randn(shape[0], 1, *shape[1:]))


def test_dynamic_shapes_from_the_start():
    fast = torch.compile(
        model := networks.create("Xu-Net", 33), backend="stegfast", dynamic=True, fullgraph=True
    )
    with kernels_run() as calls:
        fast(photographs(2, 40, 41).float())
    assert calls["sweep"] == len(stegfast.explain(model, photographs(2, 40, 41).float()).fused)


def test_a_number_that_changes_at_each_call_is_not_compiled_in():
    model = stegfast.accelerate(Net(lambda net, x: net.block(net.front(x).clamp(max=net.bound) * net.bound)))
    for i in range(5):
        model.bound = 0.5 + i / 7
        with torch.compiler.set_stance("fail_on_recompile" if i > 1 else "default"):
            assert not compare(model, model, torch.randn(2, 1, 8, 8))


def test_a_cumulative_average():
    model = Net(plain)
    model.norm.momentum = None
    stegfast.accelerate(model)
    assert not any(compare(model, model, torch.randn(2, 1, 8, 8) + i) for i in range(3))


def test_autocast(entry):
    model, x = Net(views), torch.randn(2, 1, 8, 8)
    exact = copy.deepcopy(model)(x)
    with torch.autocast("cpu"), kernels_run() as calls:
        expected, found = copy.deepcopy(model)(x), entry(model)(x)
    assert calls and [t.dtype for t in found] == [t.dtype for t in expected]
    assert all(relative(*pair) < 0.01 for pair in zip(found, exact, strict=True))
    sum(t.sum() for t in found).backward()
    assert model.conv.weight.grad.dtype == torch.float32


def test_other_tracers_and_transforms_see_the_model_as_it_was_written():
    model, x = stegfast.accelerate(Net(plain).eval()), torch.randn(2, 1, 8, 8)
    torch.export.save(torch.export.export(model, (x,)), file := io.BytesIO())
    others = [
        torch.export.load(file).module(),
        torch.fx.symbolic_trace(
            nn.Sequential(stegfast.accelerate(nn.Sequential(model.front, model.conv, model.norm, nn.ELU())))
        ),
        *([torch.jit.trace(model, x)] if hasattr(torch.jit, "trace") else []),  # torch 2.16 has none
        torch.compile(model, backend="aot_eager", fullgraph=True),
        torch.vmap(lambda image: model(image[None])[0]),
        lambda x: checkpoint(model, x, use_reentrant=False),
    ]
    assert all(relative(other(x), plain(model, x)) < BLOCK for other in others)


def test_a_package_network_may_be_accelerated():
    model, x = stegfast.models.create("wang").eval(), photographs(2, 32, 32)
    expected = model(x)
    assert torch.equal(stegfast.accelerate(model)(x), expected)


def test_explain_gives_reasons_and_changes_nothing():
    model = nn.Sequential(
        *(nn.Conv2d(1, 256, 3), nn.BatchNorm2d(256), nn.Dropout2d(), nn.Conv2d(256, 256, 3, 2)),
        *(nn.AvgPool2d(2, ceil_mode=True), nn.Sigmoid()),
    )
    x = torch.randn(2, 1, 9, 9)
    state, stream = copy.deepcopy(model.state_dict()), torch.get_rng_state()
    explanation = stegfast.explain(model, x)
    assert all(map(torch.equal, state.values(), model.state_dict().values()))
    assert torch.equal(stream, torch.get_rng_state()) and "forward" not in vars(model)
    assert explanation.fused[-1].ops == ("conv 3x3 1>256 [0]", "norm", "scale")
    wide, pool, sigmoid = (part.reason for part in explanation.unfused)
    assert "oneDNN" in wide and "ceil_mode" in pool and "no kernel" in sigmoid
    assert "float64" in str(stegfast.explain(model.double(), x.double()))
    assert "float64" in str(stegfast.explain(stegfast.ConvBlock(1, 4).double(), x.double()))
    assert "graph break" in str(stegfast.explain(Net(graph_break), x))


WORKER = """
import copy, torch, stegfast
from torch import nn
from tests.common import kernels_run, relative
torch.distributed.init_process_group("gloo")
torch.manual_seed(0)
block = lambda: (nn.Conv2d(128, 128, 3, bias=False), nn.BatchNorm2d(128), nn.ELU())
class Net(nn.Sequential):  # torch.compile passes over torch's own classes inside a wrapper
    def forward(self, x):
        return super().forward(x)
model = Net(*block(), *block(), *block())  # more than one bucket
x, grads = torch.randn(2, 2, 128, 12, 12)[torch.distributed.get_rank()], []
parallel = lambda m: nn.parallel.DistributedDataParallel(m, bucket_cap_mb=1)
ways = [parallel, lambda m: parallel(stegfast.accelerate(m)), lambda m: stegfast.accelerate(parallel(m))]
for way in [*ways, lambda m: torch.compile(parallel(m), backend="stegfast")]:
    wrapped = way(twin := copy.deepcopy(model))
    with kernels_run() as calls:
        for _ in range(2):
            wrapped(x).sin().sum().backward()
    assert bool(calls) == (way is not parallel)
    grads.append(torch.cat([p.grad.flatten() for p in twin.parameters()]))
assert all(relative(each, grads[0]) < 1e-4 for each in grads)
"""


@pytest.mark.slow
def test_distributed_data_parallel():
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1"]
    subprocess.run(
        [*torchrun, "--nproc-per-node=2", "--no-python", sys.executable, "-c", WORKER],
        check=True,
        timeout=200,
    )
