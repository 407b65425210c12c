"""Reads a node of Dynamo's graph as a step. Each reader has the signature of the torch call that it reads."""

import math
import operator
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.fx import Node

from ..spec import Padding
from ..spec.steps import TORCH_CLAMP, Activation, Add, Conv, Norm, Op, Pool, Scale, Stencil

MAX_POOL = 8  # past this side, a pool is a global average in disguise
KERNEL_TYPES = torch.float32, torch.bfloat16, torch.float16


class Unmatched(Exception):
    """The message says why torch keeps the node."""


class Match(NamedTuple):
    """An op whose slots are still nodes, or None for a call that returns its input."""

    source: Node
    op: Op | None
    in_place: bool = False
    dropout: float = 0.0  # the chance behind a Scale's mask, which is drawn at each call


def example(node: Any) -> Tensor | None:
    """The fake tensor that stood for a node while tracing."""
    value = node.meta.get("example_value") if isinstance(node, Node) else None
    return value if isinstance(value, Tensor) else None


def layout(node: Node) -> torch.memory_format | None:
    """The memory format that eager torch gives a node, if it is one of the usual two."""
    if (value := example(node)) is None:
        return None
    from torch._prims_common import is_channels_last_contiguous_or_false, is_contiguous_or_false

    if is_contiguous_or_false(value):
        return torch.contiguous_format
    return torch.channels_last if is_channels_last_contiguous_or_false(value) else None


def name_of(node: Node) -> str:
    return node.target if isinstance(node.target, str) else getattr(node.target, "__name__", str(node.target))


def _fixed(*values: Any) -> None:
    if any(isinstance(value, Node) for value in torch.utils._pytree.tree_leaves(values)):
        raise Unmatched("one of its settings is computed as the model runs")


def _numbers(*values: Any) -> None:
    """A float may be a node, as when Dynamo has seen it change. A region then reads it at each call."""
    if any(example(value) is not None for value in values):
        raise Unmatched("one of its settings is a tensor")


def _conv(
    input: Node,
    weight: Any,
    bias: Any = None,
    stride: Any = 1,
    padding: Any = 0,
    dilation: Any = 1,
    groups: Any = 1,
) -> Match:
    _fixed(stride, padding, dilation, groups)
    outputs, depth, *size = map(int, weight.meta["example_value"].shape)
    if (stencil := Stencil.of(size, stride, padding, dilation)) is None:
        raise Unmatched("its stride or dilation differs between the axes")
    return Match(input, Conv(weight, bias, depth * groups, outputs, stencil, groups))


def _norm(
    input: Node,
    running_mean: Any,
    running_var: Any,
    weight: Any = None,
    bias: Any = None,
    training: Any = False,
    momentum: Any = 0.1,
    eps: Any = 1e-5,
) -> Match:
    _fixed(training)
    _numbers(momentum, eps)
    return Match(input, Norm(running_mean, running_var, weight, bias, eps, training, momentum))


def _pool(
    input: Node,
    kernel_size: Any,
    stride: Any = None,
    padding: Any = 0,
    ceil_mode: Any = False,
    count_include_pad: Any = True,
    divisor_override: Any = None,
) -> Match:
    _fixed(kernel_size, stride, padding)
    pool = Pool.of(kernel_size, stride, padding, ceil_mode, count_include_pad, divisor_override)
    if pool is None:
        raise Unmatched("it has ceil_mode, a divisor, or a stride that differs between the axes")
    if max(pool.stencil.rows, pool.stencil.columns) > MAX_POOL:
        raise Unmatched(f"its kernel is over {MAX_POOL}x{MAX_POOL}")
    return Match(input, pool)


def _pad(input: Node, pad: Any, mode: str = "constant", value: Any = None) -> Match:
    _fixed(pad, value)
    if mode != "constant" or value or len(pad) != 4 or min(pad) < 0:
        raise Unmatched("only zeros around the rows and columns have a kernel")
    left, right, top, bottom = pad
    return Match(input, Pool(Stencil(1, 1, padding=Padding(top, bottom, left, right))))


def _activation(input: Node, inplace: bool, kind: str, **settings: Any) -> Match:
    _numbers(*settings.values())
    return Match(input, Activation(kind, **settings), inplace)


def _elu(input: Node, alpha: Any = 1.0, inplace: bool = False) -> Match:
    _numbers(alpha)
    if (alpha.meta["example_value"] if isinstance(alpha, Node) else alpha) <= 0:
        raise Unmatched("its alpha is not positive")
    return _activation(input, inplace, "elu", slope=alpha)


def _clamp(input: Node, min: Any = None, max: Any = None) -> Match:
    return _activation(
        input,
        False,
        TORCH_CLAMP,
        low=-math.inf if min is None else min,
        high=math.inf if max is None else max,
    )


def _add(input: Any, other: Any) -> Match:
    from torch.fx.experimental.symbolic_shapes import sym_eq

    first, second = example(input), example(other)
    if (
        first is None
        or second is None
        or first.dim() != second.dim()
        or not sym_eq(first.shape, second.shape)
    ):
        raise Unmatched("it is not the sum of two feature maps of one shape")
    return Match(input, Add(other))


def _multiply(input: Any, other: Any) -> Match:
    source, factor = (other, input) if example(input) is None else (input, other)
    if example(factor) is not None:
        raise Unmatched("only a product with a number has a kernel")
    return Match(source, Scale(factor))


def _dropout(
    channels: bool, input: Node, p: Any = 0.5, training: bool = True, inplace: bool = False
) -> Match:
    if not training or p == 0:
        return Match(input, None)
    if not channels:
        raise Unmatched("only dropout of whole channels has a kernel")
    _fixed(p)
    return Match(input, Scale(), inplace, dropout=p)


# By the call's name, less the underscore or the i that makes it work in place.
_READERS: dict[str, Callable[..., Match]] = {
    "conv2d": _conv,
    "batch_norm": _norm,
    "avg_pool2d": _pool,
    "pad": _pad,
    "relu": lambda input, inplace=False: _activation(input, inplace, "relu"),
    "relu6": lambda input, inplace=False: _activation(input, inplace, "hardtanh", low=0, high=6),
    "leaky_relu": lambda input, negative_slope=0.01, inplace=False: _activation(
        input, inplace, "leaky_relu", slope=negative_slope
    ),
    "hardtanh": lambda input, min_val=-1, max_val=1, inplace=False: _activation(
        input, inplace, "hardtanh", low=min_val, high=max_val
    ),
    "elu": _elu,
    "tanh": lambda input: _activation(input, False, "tanh"),
    "abs": lambda input: _activation(input, False, "abs"),
    "clamp": _clamp,
    "clip": _clamp,
    "clamp_min": lambda input, min: _clamp(input, min=min),
    "clamp_max": lambda input, max: _clamp(input, max=max),
    "add": _add,
    "mul": _multiply,
    "dropout": partial(_dropout, False),
    "dropout2d": partial(_dropout, True),
}


def plain_name(node: Node) -> tuple[str | None, bool]:
    """The name of a torch or Python call, less any mark of working in place, and whether it had one."""
    name = name_of(node)
    homes = F, torch, torch._C._nn, operator
    if node.op != "call_method" and not any(getattr(home, name, None) is node.target for home in homes):
        return None, False
    if (
        getattr(operator, name, None) is node.target
        and name[0] == "i"
        and hasattr(operator, f"__{name[1:]}__")
    ):
        return name[1:], True
    marked = name.endswith("_") and not name.endswith("__")
    return name.removesuffix("_") if marked else name, marked


def match(node: Node) -> Match:
    name, in_place = plain_name(node)
    # torch.batch_norm takes its arguments in another order.
    if name not in _READERS or (name == "batch_norm" and node.target is not F.batch_norm):
        raise Unmatched("it has no kernel")
    if (value := example(node)) is None or value.dim() != 4:
        raise Unmatched("it does not work on a batch of feature maps")
    for tensor in (example(each) for each in (node, *node.all_input_nodes)):
        if tensor is not None and (
            tensor.dtype not in KERNEL_TYPES or tensor.device.type not in ("cpu", "cuda")
        ):
            raise Unmatched(f"there are no kernels for {tensor.dtype} on {tensor.device.type}")
        if tensor is not None and not isinstance(tensor, torch._subclasses.FakeTensor):
            raise Unmatched("one of its tensors is of a subclass")
    try:
        found = _READERS[name](*node.args, **node.kwargs)
    except TypeError:
        raise Unmatched("it has an argument that the kernel lacks") from None
    if example(found.source) is None or layout(node) is None:
        raise Unmatched("its memory is neither contiguous nor channels last")
    return found._replace(in_place=found.in_place or in_place)
