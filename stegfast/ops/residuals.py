"""The front end as a torch op."""

from typing import Any

import torch
from torch import Tensor

from .. import backends, reference
from ..kernels import allocate
from ..spec import Bank, decode, encode
from .registry import fake_grads, in_places, is_plain_call, needs_grad, register, wanted_only


def residuals(
    x: Tensor, bank: Bank, weight: Tensor | None, bias: Tensor | None, dtype: torch.dtype, channels_last: bool
) -> Tensor:
    """`reference.residuals` on the back end that suits the call."""
    for parameter in (weight, bias):
        if parameter is not None and parameter.device != x.device:
            raise RuntimeError(f"the images are on {x.device}, but the filters are on {parameter.device}")
    name = backends.resolve(x, dtype)
    if name == "reference":
        return reference.residuals(x, bank, weight, bias, dtype, channels_last)
    if is_plain_call(x) and not needs_grad((x, weight, bias)):
        return backends.kernels(name, x).residuals(x, bank, weight, bias, dtype, channels_last)
    return residuals_op(x, weight, bias, encode(bank), dtype, channels_last, backends.choice.name)


def _forward(
    x: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    bank: list[float],
    dtype: torch.dtype,
    channels_last: bool,
    backend: str,
) -> Tensor:
    return backends.kernels(backend, x).residuals(x, decode(Bank, bank), weight, bias, dtype, channels_last)


def _fake_forward(
    x: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    bank: list[float],
    dtype: torch.dtype,
    channels_last: bool,
    backend: str,
) -> Tensor:
    return allocate(x, decode(Bank, bank).output_shape(x, weight), dtype, channels_last)


def _backward(
    grad: Tensor,
    x: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    bank: list[float],
    wanted: list[bool],
    backend: str,
) -> list[Tensor]:
    x_grad, taps_grad = backends.kernels(backend, x).residuals_backward(
        grad, x, decode(Bank, bank), weight, bias, wanted[0], wanted[1] or wanted[2]
    )
    grads = [None if x_grad is None else x_grad.to(x.dtype), None, None]
    if weight is not None and wanted[1]:
        grads[1] = (
            taps_grad[:, :-1]
            .to(weight.dtype, memory_format=torch.contiguous_format, copy=True)
            .view(weight.shape)
        )
    if bias is not None and wanted[2]:
        grads[2] = taps_grad[:, -1].to(bias.dtype, memory_format=torch.contiguous_format, copy=True)
    return wanted_only(grads, wanted)


def _save(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    x, weight, bias, ctx.bank, _, _, ctx.backend = inputs
    ctx.save_for_backward(x, weight, bias)


def _differentiate(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
    wanted = ctx.needs_input_grad[:3]
    grads = residuals_backward_op(grad, *ctx.saved_tensors, ctx.bank, wanted, ctx.backend)
    return *in_places(grads, wanted), None, None, None, None


residuals_op = register(
    "residuals(Tensor x, Tensor? weight, Tensor? bias, float[] bank, ScalarType dtype, bool channels_last, "
    "str backend) -> Tensor",
    _forward,
    _fake_forward,
    _differentiate,
    _save,
)
residuals_backward_op = register(
    "residuals_backward(Tensor grad, Tensor x, Tensor? weight, Tensor? bias, float[] bank, bool[] wanted, "
    "str backend) -> Tensor[]",
    _backward,
    lambda grad, x, weight, bias, bank, wanted, backend: fake_grads((x, weight, bias), wanted),
)
