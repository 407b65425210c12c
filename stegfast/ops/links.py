"""The CPU's convolution pipelines as torch ops.

`link` returns a convolution's raw output with its batch statistics, and the next link takes both.
BatchNorm's backward pass therefore falls out of autograd, and costs no sweep of its own.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from ..kernels import allocate, cpu
from ..spec import Bank, Link, Pointwise, decode_optional, encode
from .registry import fake_grads, in_places, is_plain_call, register, wanted_only

_TENSORS = len(Link._fields) - 1
_LINK = ", ".join(f"Tensor? {name}" for name in Link._fields[1:])
_SETTINGS = "float[] front, float[] pointwise, float[] follower"


def link(
    x: Tensor, front: Bank | None, parts: Link, follower: Pointwise | None
) -> tuple[Tensor, Tensor, Tensor]:
    """`cpu.link_forward`, with gradients. Behind a `front`, `x` gets none."""
    return link_op(x, *parts[1:], encode(front), encode(parts.pointwise), encode(follower))


def chain(x: Tensor, front: Bank | None, links: Sequence[Link]) -> Tensor:
    """`cpu.chain`, for inference."""
    if is_plain_call(x):
        return cpu.chain(x, front, links)
    tensors = [t for parts in links for t in parts[1:]]
    pointwise = [number for parts in links for number in encode(parts.pointwise or Pointwise())]
    return chain_op(x, tensors, encode(front), pointwise)


def _unpack(arguments: Sequence[Any]) -> tuple[Tensor, Bank | None, Link, Pointwise | None]:
    x, *tensors, front, pointwise, follower = arguments
    parts = Link(decode_optional(Pointwise, pointwise), *tensors)
    return x, decode_optional(Bank, front), parts, decode_optional(Pointwise, follower)


def _fake_link(*arguments: Any) -> tuple[Tensor, Tensor, Tensor]:
    x, front, parts, follower = _unpack(arguments)
    out = allocate(x, cpu.links_shape(x, front, [parts]), torch.float32)
    statistics = 0 if follower is None else out.shape[1]
    return out, out.new_empty(statistics), out.new_empty(statistics)


def _save(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, Tensor, Tensor]) -> None:
    ctx.settings = inputs[-3:]
    out, mean, _ = output
    ctx.save_for_backward(out if ctx.settings[-1] else None, mean, *inputs[:-3])


def _differentiate(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
    wanted = ctx.needs_input_grad[:-3]
    results = link_backward_op(*grads, wanted, *ctx.saved_tensors, *ctx.settings)
    return *in_places(results, wanted), None, None, None


def _backward(*arguments: Any) -> list[Tensor]:
    grads, (wanted, out, mean, *inputs) = arguments[:3], arguments[3:]
    return wanted_only(cpu.link_backward(grads, *_unpack(inputs), out, mean, wanted), wanted)


def _fake_backward(*arguments: Any) -> list[Tensor]:
    wanted, _, _, x, *inputs = arguments[3:]
    x_grad = [allocate(x, x.shape, torch.float32)] if wanted[0] else []
    return x_grad + fake_grads(inputs[:_TENSORS], wanted[1:])


def _unpack_chain(
    x: Tensor, tensors: list[Tensor | None], front: list[float], pointwise: list[float]
) -> tuple[Tensor, Bank | None, list[Link]]:
    size, links = len(Pointwise._fields), []
    for i in range(len(tensors) // _TENSORS):
        settings = decode_optional(Pointwise, pointwise[i * size : (i + 1) * size])
        parts = tensors[i * _TENSORS : (i + 1) * _TENSORS]
        idle = settings == Pointwise() and all(t is None for t in parts[:5])
        links.append(Link(None if idle else settings, *parts))
    return x, decode_optional(Bank, front), links


link_op = register(
    f"link(Tensor x, {_LINK}, {_SETTINGS}) -> (Tensor, Tensor, Tensor)",
    lambda *arguments: cpu.link_forward(*_unpack(arguments)),
    _fake_link,
    _differentiate,
    _save,
)
link_backward_op = register(
    "link_backward(Tensor grad, Tensor mean_grad, Tensor variance_grad, bool[] wanted, Tensor? out, "
    f"Tensor out_mean, Tensor x, {_LINK}, {_SETTINGS}) -> Tensor[]",
    _backward,
    _fake_backward,
)
chain_op = register(
    "chain(Tensor x, Tensor?[] tensors, float[] front, float[] pointwise) -> Tensor",
    lambda *arguments: cpu.chain(*_unpack_chain(*arguments)),
    lambda x, *rest: allocate(x, cpu.links_shape(*_unpack_chain(x, *rest)), torch.float32),
)
