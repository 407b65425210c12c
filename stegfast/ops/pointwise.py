"""The Triton kernels that stand between cuDNN's convolutions, as torch ops."""

from typing import Any

import torch
from torch import Tensor

from .. import backends
from ..kernels import allocate
from ..spec import Link, Pointwise, decode, encode
from .registry import fake_grads, in_places, register, wanted_only

_TENSORS = (
    "Tensor z, Tensor? bias, Tensor? mean, Tensor? variance, Tensor? norm_weight, Tensor? norm_bias, "
    "Tensor? keep"
)


def moments(z: Tensor, bias: Tensor | None, settings: Pointwise) -> tuple[Tensor, Tensor]:
    """The mean and biased variance that BatchNorm sees of z + bias. `pointwise` carries their gradients."""
    return moments_op(z.detach(), None if bias is None else bias.detach(), encode(settings))


def pointwise(z: Tensor, bias: Tensor | None, link: Link, batch_statistics: bool) -> Tensor:
    """The part of `link` before its convolution, applied to z + bias."""
    return pointwise_op(z, bias, *link[1:6], encode(link.pointwise), batch_statistics)


def _moments(z: Tensor, bias: Tensor | None, settings: list[float]) -> tuple[Tensor, Tensor]:
    return backends.kernels("triton", z).moments(z, bias, decode(Pointwise, settings))


def _unpack(z: Tensor, bias: Tensor | None, *rest: Any) -> tuple[Tensor, Tensor | None, Link]:
    return z, bias, Link(decode(Pointwise, rest[5]), *rest[:5])


def _fake_forward(*arguments: Any) -> Tensor:
    z, _, link = _unpack(*arguments)
    return allocate(z, link.output_shape(z.shape), z.dtype)


def _save(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    ctx.save_for_backward(*inputs[:-2])
    ctx.settings = inputs[-2:]


def _differentiate(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
    wanted = ctx.needs_input_grad[:-2]
    return (
        *in_places(pointwise_backward_op(grad, wanted, *ctx.saved_tensors, *ctx.settings), wanted),
        None,
        None,
    )


def _backward(grad: Tensor, wanted: list[bool], *arguments: Any) -> list[Tensor]:
    grads = backends.kernels("triton", grad).pointwise_backward(grad, *_unpack(*arguments), arguments[-1])
    inputs = wanted_only(arguments[:-2], wanted)
    return [g.to(t.dtype) for g, t in zip(wanted_only(grads, wanted), inputs, strict=True)]


def _fake_backward(grad: Tensor, wanted: list[bool], z: Tensor, *arguments: Any) -> list[Tensor]:
    return ([allocate(z, z.shape, z.dtype)] if wanted[0] else []) + fake_grads(arguments[:-2], wanted[1:])


moments_op = register(
    "moments(Tensor z, Tensor? bias, float[] settings) -> (Tensor, Tensor)",
    _moments,
    lambda z, bias, settings: tuple(z.new_empty(z.shape[1], dtype=torch.float32) for _ in range(2)),
)
pointwise_op = register(
    f"pointwise({_TENSORS}, float[] settings, bool batch_statistics) -> Tensor",
    lambda *arguments: backends.kernels("triton", arguments[0]).pointwise(*_unpack(*arguments)),
    _fake_forward,
    _differentiate,
    _save,
)
pointwise_backward_op = register(
    f"pointwise_backward(Tensor grad, bool[] wanted, {_TENSORS}, float[] settings, bool batch_statistics) "
    "-> Tensor[]",
    _backward,
    _fake_backward,
)
