"""The container that fuses its layers."""

from collections.abc import Iterable
from functools import reduce
from typing import Any

from torch import Tensor, nn

from ..ops.programs import run
from ..spec import Block, Tape
from ..spec.steps import Activation, Add, Op, Pool, Slot, Stencil
from .blocks import ConvBlock, with_norm
from .hooks import is_ordinary
from .plain import TLU, Abs, AveragePool
from .residuals import FilterBank, JointResiduals, SRMResiduals


class ConvStack(nn.Sequential):
    """An `nn.Sequential` that fuses each run of ConvBlocks, convolutions, BatchNorms, activations and pools.

    A filter layer before a run joins it. A layer with hooks or a replaced `forward` runs alone, so it
    sees what it would in an `nn.Sequential`.
    """

    def forward(self, input: Tensor) -> Tensor:
        return _call(self, input)


class Residual(ConvStack):
    """Its input plus what its layers make of it."""

    def forward(self, input: Tensor) -> Tensor:
        return input + _call(self, input)


class Sum(ConvStack):
    """The sum of what each of its layers makes of the input."""

    def forward(self, input: Tensor) -> Tensor:
        first, *others = (layer(input) for layer in self)
        return sum(others, first)


def can_tap(stack: ConvStack) -> bool:
    first, *later = stack
    return (_is_front(first) or _is_fusible(first)) and all(map(_is_fusible, later))


def tapped(stack: ConvStack, x: Tensor, depth: int, branch: nn.Module) -> list[Tensor]:
    """`stack(x)` and `branch(stack[:depth](x))`, fused together."""
    tape, layers = Tape(x), list(stack)
    middle = _describe_all(layers[:depth], tape, tape.start)
    side = _describe(branch, tape, middle)
    return tape.play_all(run, (_describe_all(layers[depth:], tape, middle), side))


def _call(layers: Iterable[nn.Module], x: Tensor) -> Tensor:
    waiting: list[nn.Module] = []
    for layer in layers:
        if _is_fusible(layer) and (waiting or not getattr(layer, "inplace", False)):
            waiting.append(layer)
            continue
        x, waiting = _fused(waiting, x), []
        if _is_front(layer):
            waiting.append(layer)
        else:
            x = layer(x)
    return _fused(waiting, x)


def _fused(layers: list[nn.Module], x: Tensor) -> Tensor:
    parts = [part for layer in layers for part in _parts(layer)]
    blocks = any(isinstance(part, ConvBlock | nn.BatchNorm2d) for part in parts)
    if not (
        blocks or any(isinstance(part, nn.Conv2d) for part in parts)
    ):  # nothing to gain, and x may be anything
        for layer in layers:
            x = layer(x)
        return x
    tape = Tape(x)
    # Blocks return channels last, but torch's own layers keep a contiguous input's layout.
    return tape.play(run, _describe_all(layers, tape, tape.start), planar=not blocks and x.is_contiguous())


def _parts(layer: nn.Module) -> list[nn.Module]:
    return (
        [part for inner in layer for part in _parts(inner)] if isinstance(layer, nn.Sequential) else [layer]
    )


def _is_front(layer: nn.Module) -> bool:
    kind = type(layer)
    return (
        kind in (JointResiduals, SRMResiduals, FilterBank)
        and is_ordinary(layer, kind)
        and layer.out_dtype is None
    )


def _is_fusible(layer: Any) -> bool:
    kind = type(layer)
    if not is_ordinary(layer, kind):
        return False
    if kind in (nn.Sequential, ConvStack, Residual, Sum):
        inner = list(layer.children())
        overwrites = bool(inner) and getattr(_parts(layer)[0], "inplace", False)
        return not overwrites and all(_is_fusible(part) for part in inner)
    if kind is ConvBlock:
        return layer.is_fusible()
    if kind is nn.Conv2d:
        return layer.padding_mode == "zeros" and stencil_of(layer) is not None
    return kind in (nn.BatchNorm2d, nn.Identity) or stateless_op(layer) is not None


def stencil_of(conv: nn.Conv2d) -> Stencil | None:
    return Stencil.of(conv.kernel_size, conv.stride, conv.padding, conv.dilation)


def stateless_op(layer: Any) -> Op | None:
    kind = type(layer)
    if kind in (nn.ReLU, nn.Tanh, Abs):
        return Activation("relu" if kind is nn.ReLU else "tanh" if kind is nn.Tanh else "abs")
    if kind is nn.LeakyReLU:
        return Activation("leaky_relu", layer.negative_slope)
    if kind is nn.ELU and layer.alpha > 0:
        return Activation("elu", layer.alpha)
    if kind in (nn.Hardtanh, nn.ReLU6):
        return Activation("hardtanh", low=layer.min_val, high=layer.max_val)
    if kind is TLU:
        return Activation("clamp", low=-layer.threshold, high=layer.threshold)
    if kind in (nn.AvgPool2d, AveragePool):
        options = layer.ceil_mode, layer.count_include_pad, layer.divisor_override
        return Pool.of(layer.kernel_size, layer.stride, layer.padding, *options)
    return None


def _describe_all(layers: Iterable[nn.Module], tape: Tape, x: Slot) -> Slot:
    for layer in layers:
        x = _describe(layer, tape, x)
    return x


def _describe(layer: nn.Module, tape: Tape, x: Slot) -> Slot:
    if isinstance(layer, ConvBlock):
        return layer.describe(tape, x)
    if isinstance(layer, JointResiduals | FilterBank):
        return tape.front(
            layer.bank(), layer.weight, getattr(layer, "bias", None), isinstance(layer, JointResiduals)
        )
    if isinstance(layer, Sum):
        first, *others = (_describe(branch, tape, x) for branch in layer)
        return reduce(lambda total, other: tape.add(other, Add(total)), others, first)
    if isinstance(layer, nn.Sequential):
        out = _describe_all(layer, tape, x)
        return tape.add(out, Add(x)) if isinstance(layer, Residual) else out
    if isinstance(layer, nn.BatchNorm2d):
        return tape.block(x, with_norm(Block(None), layer, tape))
    if isinstance(layer, nn.Conv2d) and (stencil := stencil_of(layer)):
        return tape.conv(x, layer.weight, layer.bias, stencil, layer.groups)
    op = stateless_op(layer)
    return x if op is None else tape.add(x, op)
