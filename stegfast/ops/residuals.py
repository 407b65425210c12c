"""The front end as a torch op."""

from typing import NamedTuple

import torch
from torch import Tensor

from .. import backends, reference
from ..kernels import allocate
from ..spec import Bank
from ..spec.codec import record
from .registry import Derivative, Wanted, register


@record
class Residuals(NamedTuple):
    bank: Bank
    dtype: torch.dtype
    channels_last: bool
    backend: str  # "auto" follows the tensor, since a saved graph may change device


def residuals(
    x: Tensor, bank: Bank, weight: Tensor | None, bias: Tensor | None, dtype: torch.dtype, channels_last: bool
) -> Tensor:
    """`reference.residuals` on the back end that suits the call."""
    for parameter in (weight, bias):
        if parameter is not None and parameter.device != x.device:
            raise RuntimeError(f"the images are on {x.device}, but the filters are on {parameter.device}")
    if backends.resolve(x, dtype) == "reference":
        return reference.residuals(x, bank, weight, bias, dtype, channels_last)
    return residuals_op(Residuals(bank, dtype, channels_last, backends.choice.name), x, weight, bias)[0]


def _forward(call: Residuals, x: Tensor, weight: Tensor | None, bias: Tensor | None) -> list[Tensor]:
    kernels = backends.kernels(call.backend, x)
    return [kernels.residuals(x, call.bank, weight, bias, call.dtype, call.channels_last)]


def _fake_forward(call: Residuals, x: Tensor, weight: Tensor | None, bias: Tensor | None) -> list[Tensor]:
    return [allocate(x, call.bank.output_shape(x.shape, weight), call.dtype, call.channels_last)]


def _backward(
    wanted: Wanted, grad: Tensor, x: Tensor, weight: Tensor | None, bias: Tensor | None
) -> list[Tensor]:
    for_x, for_weight, for_bias = wanted.inputs
    x_grad, taps_grad = backends.kernels(wanted.settings.backend, x).residuals_backward(
        grad, x, wanted.settings.bank, weight, bias, for_x, for_weight or for_bias
    )
    grads = [x_grad.to(x.dtype)] if for_x else []
    for tensor, needed, taps in ((weight, for_weight, slice(-1)), (bias, for_bias, -1)):
        if tensor is not None and needed:
            part = taps_grad[:, taps].to(tensor.dtype, memory_format=torch.contiguous_format, copy=True)
            grads.append(part.view(tensor.shape))
    return grads


def _fake_backward(wanted: Wanted, grad: Tensor, *inputs: Tensor | None) -> list[Tensor]:
    return [t.new_empty(t.shape) for t in wanted.among(inputs)]


residuals_op = register("residuals", _forward, _fake_forward, Derivative(_backward, _fake_backward))
