"""The Triton kernels that stand between cuDNN's convolutions, as torch ops."""

from collections.abc import Mapping
from typing import NamedTuple

import torch
from torch import Tensor

from .. import backends, reference
from ..kernels import Parameters, allocate
from ..plan import Run, gpu
from ..spec import Pointwise
from ..spec.codec import record
from ..spec.steps import Conv, Slot
from .registry import Derivative, Wanted, register


@record
class EpilogueCall(NamedTuple):
    pointwise: Pointwise
    batch_statistics: bool  # then the op also carries the gradient through the mean and variance


def epilogue(run: Run, values: Mapping[Slot, Tensor]) -> list[Tensor]:
    """The run's outputs. If it starts with a convolution, cuDNN computes that but for its bias."""
    steps = list(run.program.steps)
    z, bias = values[steps[0].source].contiguous(memory_format=torch.channels_last), None
    if isinstance(conv := steps[0].op, Conv):
        first = steps.pop(0)._replace(op=conv._replace(bias=None))
        z, bias = reference.apply(first, {**values, first.source: z}, z.dtype), conv.bias
    _, pointwise, norm, mask = gpu.epilogue(steps)
    slots = Parameters(bias=bias, keep=mask)
    if norm is not None:
        slots = slots._replace(
            mean=norm.mean, variance=norm.variance, norm_weight=norm.weight, norm_bias=norm.bias
        )
    parameters, statistics = Parameters(*map(values.get, slots)), []
    if norm is not None and norm.batch:
        detached = None if parameters.bias is None else parameters.bias.detach()
        mean, variance = statistics = list(moments_op(pointwise, z.detach(), detached))
        parameters = parameters._replace(mean=mean, variance=variance)
    return [*statistics, *epilogue_op(EpilogueCall(pointwise, bool(statistics)), z, *parameters)]


def _forward(call: EpilogueCall, z: Tensor, *parameters: Tensor | None) -> list[Tensor]:
    return [backends.kernels("triton", z).pointwise(z, Parameters(*parameters), call.pointwise)]


def _fake_forward(call: EpilogueCall, z: Tensor, *parameters: Tensor | None) -> list[Tensor]:
    images, channels, height, width = z.shape
    step = 2 if call.pointwise.pool else 1
    return [allocate(z, (images, channels, height // step, width // step), z.dtype)]


def _backward(wanted: Wanted, grad: Tensor, z: Tensor, *parameters: Tensor | None) -> list[Tensor]:
    call = wanted.settings
    z_grad, grads = backends.kernels("triton", z).pointwise_backward(
        grad, z, Parameters(*parameters), call.pointwise, call.batch_statistics
    )
    pairs = zip(wanted.among([z_grad, *grads]), wanted.among([z, *parameters]), strict=True)
    return [gradient.to(tensor.dtype) for gradient, tensor in pairs]


def _fake_backward(wanted: Wanted, grad: Tensor, z: Tensor, *parameters: Tensor | None) -> list[Tensor]:
    return wanted.among(
        [allocate(z, z.shape, z.dtype), *(None if t is None else t.new_empty(t.shape) for t in parameters)]
    )


moments_op = register(
    "moments",
    lambda pointwise, z, bias: backends.kernels("triton", z).moments(z, bias, pointwise),
    lambda pointwise, z, bias: [z.new_empty(z.shape[1], dtype=torch.float32) for _ in range(2)],
)
epilogue_op = register("epilogue", _forward, _fake_forward, Derivative(_backward, _fake_backward))
