"""The Triton kernels that stand between cuDNN's convolutions, as torch ops."""

from collections.abc import Mapping
from functools import lru_cache

import torch
from torch import Tensor

from .. import backends, reference
from ..kernels import Parameters, allocate
from ..plan import Run, gpu
from ..spec.epilogue import Epilogue
from ..spec.steps import Conv, Slot, Step
from .registry import Derivative, Wanted, register

# The op's inputs that have a gradient: z, and these of its `Parameters`. As in torch, statistics have none.
_TRAINED = {0, *(1 + Parameters._fields.index(name) for name in ("bias", "norm_weight", "norm_bias", "skip"))}


def epilogue(run: Run, values: Mapping[Slot, Tensor]) -> list[Tensor]:
    """The run's outputs. If it starts with a convolution, cuDNN computes that but for its bias."""
    source = run.program.steps[0].source
    z = values[source].contiguous(memory_format=torch.channels_last)
    conv, settings, slots = _unpack(run, int(z.shape[1]) if run.channels is None else 0)
    if conv is not None:
        z = reference.apply(conv, {**values, source: z}, z.dtype)
    parameters, statistics = Parameters(*map(values.get, slots)), []
    if settings.batch:
        with torch.no_grad():
            mean, variance = statistics = list(moments_op(settings, z, parameters.bias))
        parameters = parameters._replace(mean=mean, variance=variance)
    return [*statistics, *epilogue_op(settings, z, *parameters)]


@lru_cache(maxsize=512)
def _unpack(run: Run, given: int) -> tuple[Step | None, Epilogue, Parameters]:
    """The convolution without its bias, the kernel's settings, and the slots of its parameters.

    `given` is the number of channels, if the plan does not know it.
    """
    steps, conv, bias = list(run.program.steps), None, None
    if isinstance(op := steps[0].op, Conv):
        conv, bias = steps.pop(0)._replace(op=op._replace(bias=None)), op.bias
    _, settings, norm, skip, mask = gpu.fuse(steps)
    slots = Parameters(bias=bias, keep=mask, skip=skip)
    if norm is not None:
        slots = slots._replace(
            mean=norm.mean, variance=norm.variance, norm_weight=norm.weight, norm_bias=norm.bias
        )
    channels, width = run.channels or (given, given)
    return conv, settings._replace(channels=channels, width=width), slots


def _forward(settings: Epilogue, z: Tensor, *parameters: Tensor | None) -> list[Tensor]:
    return [backends.kernels("triton", z).pointwise(z, Parameters(*parameters), settings)]


def _fake_forward(settings: Epilogue, z: Tensor, *parameters: Tensor | None) -> list[Tensor]:
    return [allocate(z, *Parameters(*parameters).result(z, settings))]


def _backward(wanted: Wanted, grad: Tensor, z: Tensor, *parameters: Tensor | None) -> list[Tensor]:
    kernels = backends.kernels("triton", z)
    z_grad, grads = kernels.pointwise_backward(grad, z, Parameters(*parameters), wanted.settings)
    pairs = zip(wanted.among([z_grad, *grads]), wanted.among([z, *parameters]), strict=True)
    return [gradient.to(tensor.dtype) for gradient, tensor in pairs]


def _fake_backward(wanted: Wanted, grad: Tensor, *inputs: Tensor | None) -> list[Tensor]:
    return [allocate(t, t.shape, t.dtype, channels_last=t.dim() == 4) for t in wanted.among(inputs)]


moments_op = register(
    "moments",
    lambda settings, z, bias: backends.kernels("triton", z).moments(z, bias, settings),
    lambda settings, z, bias: [z.new_empty(settings.channels, dtype=torch.float32) for _ in range(2)],
)
epilogue_op = register(
    "epilogue", _forward, _fake_forward, Derivative(_backward, _fake_backward, depends=lambda _: [_TRAINED])
)
