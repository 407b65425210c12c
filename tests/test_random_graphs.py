"""`accelerate` on random graphs of every fused op, against eager torch in float64."""

import copy
import os
import random
from functools import partial

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import stegfast

from .common import kernels_run, misfits, step

GRAPHS = int(os.environ.get("STEGFAST_GRAPHS", 24))  # for each back end

SMOOTH = [torch.tanh, F.elu, nn.ELU(0.7), lambda x: 3 * x]
KINKED = [F.relu, torch.abs, nn.LeakyReLU(-0.1), nn.Hardtanh(-1, 0.5), partial(torch.clamp, min=-0.3)]
IN_PLACE = [nn.ELU(inplace=True), nn.LeakyReLU(0.2, inplace=True), torch.Tensor.relu_]
UNFUSED = [
    torch.sigmoid,
    lambda x: x.view(x.shape[0], -1).view(x.shape).cos(),
    lambda x: torch.cat([x, x], 1),
]


class Graph(nn.Module):
    """Each call takes earlier values by their numbers, so tensors and modules are shared."""

    def __init__(self, draw, x, activations):
        super().__init__()
        self.layers, self.calls, values = nn.ModuleList(), [], [x]
        while len(self.calls) < 10:
            source = len(values) - 1 if draw.random() < 0.75 else draw.randrange(len(values))
            x = values[source]
            alike = [i for i, value in enumerate(values) if value.shape == x.shape]
            call, sources = draw.choice(
                [
                    *[(self.convolution(draw, x.shape[1]), [source])] * 4,
                    *[(self.norm(draw, x.shape[1]), [source])] * 3,
                    *[(draw.choice(activations), [source])] * 3,
                    *[(torch.add, [source, draw.choice(alike)])] * 2,
                    *[(self.pool(draw), [source])] * 2,
                    (draw.choice(self.layers) if self.layers else torch.tanh, [source]),
                    (draw.choice([nn.Dropout2d(0.3), nn.ZeroPad2d((0, 1, 2, 0)), *UNFUSED]), [source]),
                ]
            )
            try:
                value = copy.deepcopy(call)(*(values[i].clone() for i in sources))
            except (RuntimeError, ValueError):  # it does not fit this value
                continue
            if value[0, 0].numel() >= 6:
                if isinstance(call, nn.Module) and call not in self.layers:
                    self.layers.append(call)
                self.calls.append(
                    (list(self.layers).index(call) if isinstance(call, nn.Module) else call, sources)
                )
                values.append(value)
        self.outputs = {len(values) - 1, draw.randrange(1, len(values))}
        for parameter in self.parameters():
            parameter.requires_grad_(draw.random() < 0.85)

    @staticmethod
    def convolution(draw, inputs):
        size = draw.choice([1, 1, 3, 3, 3, 3, 5, 5, 2, 7, (1, 3)])
        groups = draw.choice([1, 1, 1, inputs, 2 - inputs % 2])
        outputs = groups * draw.randint(1, 3 if groups > 2 else 20) if draw.random() < 0.6 else inputs
        stride, dilation = draw.choice([(1, 1)] * 6 + [(2, 1), (2, 1), (3, 1), (1, 2)])
        padding = draw.choice([0, 1, 2, (0, 3)] + ["same"] * 4 * (stride == 1))
        return nn.Conv2d(inputs, outputs, size, stride, padding, dilation, groups, draw.random() < 0.5)

    @staticmethod
    def norm(draw, channels):
        norm = nn.BatchNorm2d(
            channels, 1e-2, affine=draw.random() < 0.8, track_running_stats=draw.random() < 0.9
        )
        for tensor in (norm.weight, norm.bias, norm.running_mean, norm.running_var):
            if tensor is not None:
                nn.init.uniform_(tensor, 0.5, 1.5)
        return norm

    @staticmethod
    def pool(draw):
        size, stride = draw.choice([(2, 2), (3, 2), (5, 2), (3, 1)])
        return nn.AvgPool2d(size, stride, draw.choice([0, size // 2]), count_include_pad=draw.random() < 0.7)

    def forward(self, x):
        values = [x]
        for call, sources in self.calls:
            values.append(
                (self.layers[call] if isinstance(call, int) else call)(*[values[i] for i in sources])
            )
        return [values[i] for i in sorted(self.outputs)]


def draw_case(seed, small):
    """A graph that eager torch can run, its input, and torch's results in float32 and float64."""
    draw = random.Random(seed)
    while True:
        torch.manual_seed(draw.randrange(2**32))
        large = (
            draw.random() < 0.15 and not small
        )  # wider than a strip; among so many values one would meet a kink
        shape = (
            (1, 19, 801)
            if large
            else (draw.randint(1, 3), *(draw.randint(5, 9 if small else 27) for _ in "hw"))
        )
        x = torch.randn(shape[0], draw.choice([1, 3, 8, 16, 30]), *shape[1:])
        x = x.contiguous(memory_format=draw.choice([torch.contiguous_format, torch.channels_last]))
        graph = Graph(draw, x, SMOOTH if large else SMOOTH + KINKED + IN_PLACE).train(draw.random() < 0.6)
        x.requires_grad_(draw.random() < 0.6)
        grad_mode = partial(torch.set_grad_enabled, draw.random() < 0.8)
        try:
            with grad_mode():
                expected = [
                    step(copy.deepcopy(graph).to(t), x.to(t, copy=True)) for t in (torch.float, torch.double)
                ]
        except RuntimeError:
            continue
        return graph, x, grad_mode, expected


@pytest.mark.filterwarnings("ignore:Using padding='same'")
@pytest.mark.parametrize("number", range(GRAPHS))
def test_a_random_graph(backend, number):
    if backend.interpreted and number % 3:
        pytest.skip("slow in the interpreter")
    graph, x, grad_mode, (plain, exact) = draw_case(f"{backend.name} {number}", backend.interpreted)
    if backend.device != "cpu" and any(isinstance(layer, nn.Dropout2d) for layer in graph.layers):
        pytest.skip("a GPU draws other random numbers")
    with grad_mode(), kernels_run() as calls:
        found = step(stegfast.accelerate(graph).to(backend.device), x.to(backend.device))
    assert not misfits(found, plain, exact), (graph, graph.calls)
    assert calls or backend.name == "triton"  # whose kernels take only some of the ops
    assert all(
        found[name].stride() == plain[name].stride() or found[name].shape[1] == 1
        for name in found
        if "output" in name
    )
