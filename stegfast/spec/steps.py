"""A piece of a network as data: steps that read and write numbered tensors.

Each op names its `kind`, since two NamedTuples with equal fields would otherwise be equal.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

import torch

from .codec import record
from .front import Bank, Padding, Shape

Slot = int  # a tensor's number
Pair = int | Sequence[int]

# "clamp" passes a gradient on its bounds, and "hardtanh" does not. torch's clamp changed sides in 2.14.
TORCH_CLAMP = "hardtanh" if torch.__version__ >= "2.14.0.dev0" else "clamp"


def _pair(value: Pair) -> tuple[int, int]:
    return (value, value) if isinstance(value, int) else (value[0], value[-1])


@record
class Stencil(NamedTuple):
    """The pixels that an output reads."""

    rows: int
    columns: int
    stride: int = 1
    padding: Padding = Padding()  # of zeros
    dilation: int = 1

    @staticmethod
    def of(size: Pair, stride: Pair, padding: Pair | str, dilation: Pair = 1) -> "Stencil | None":
        """From torch's arguments, unless they stride or dilate the two axes differently."""
        (rows, columns), strides, dilations = _pair(size), _pair(stride), _pair(dilation)
        if strides[0] != strides[1] or dilations[0] != dilations[1]:
            return None
        if isinstance(padding, str):
            tall, wide = [(side - 1) * dilations[0] if padding == "same" else 0 for side in (rows, columns)]
        else:
            tall, wide = [2 * side for side in _pair(padding)]
        margins = Padding(tall // 2, tall - tall // 2, wide // 2, wide - wide // 2)
        return Stencil(rows, columns, strides[0], margins, dilations[0])

    def slide(self, height: int, width: int) -> tuple[int, int]:
        """The output's size."""
        height, width = self.padding.around(height, width)
        return (
            (height - self.dilation * (self.rows - 1) - 1) // self.stride + 1,
            (width - self.dilation * (self.columns - 1) - 1) // self.stride + 1,
        )


@record
class Front(NamedTuple):
    """A filter layer. Its arithmetic is float32 on every device, whatever the image's type."""

    bank: Bank
    planes: int  # of the image
    weight: Slot | None = None
    bias: Slot | None = None
    support: tuple[int, int, int] = (1, 5, 5)  # a filter's depth, rows and columns
    kind: str = "front"


@record
class Conv(NamedTuple):
    weight: Slot
    bias: Slot | None
    inputs: int
    outputs: int
    stencil: Stencil
    groups: int = 1
    method: str | None = None  # the planner's choice of kernel
    shorts: bool | None = None  # whether it multiplies 16-bit integers; by default the planner chooses
    kind: str = "conv"


@record
class Pool(NamedTuple):
    """An average. At 1x1 it only pads or skips pixels."""

    stencil: Stencil
    count_padding: bool = True
    kind: str = "pool"

    @staticmethod
    def of(
        size: Pair,
        stride: Pair | None,
        padding: Pair,
        ceil_mode: bool,
        count_padding: bool,
        divisor: int | None,
    ) -> "Pool | None":
        """From the arguments of `avg_pool2d`, if they have a kernel."""
        stencil = Stencil.of(size, stride or size, padding)
        if stencil is None or ceil_mode or divisor is not None:
            return None
        return Pool(stencil, count_padding or stencil.padding == Padding())


@record
class Norm(NamedTuple):
    """BatchNorm. With `batch` it takes the batch's statistics, and moves `mean` and `variance` to them."""

    mean: Slot | None
    variance: Slot | None
    weight: Slot | None
    bias: Slot | None
    eps: float
    batch: bool = False
    momentum: float = 0.0
    kind: str = "norm"


@record
class Activation(NamedTuple):
    """torch's function of that name, with its gradient at a kink."""

    kind: str  # relu, leaky_relu, abs, clamp, hardtanh, tanh or elu
    slope: float = 0.0  # of leaky_relu, or elu's alpha
    low: float = -math.inf
    high: float = math.inf

    def tells_derivative(self) -> bool:
        """Whether the output alone gives the derivative, so that the input need not be kept."""
        return self.kind not in ("abs", "clamp") and self.slope >= 0


@record
class Add(NamedTuple):
    other: Slot  # of the same shape
    kind: str = "add"


@record
class Scale(NamedTuple):
    factor: float = 1.0
    mask: Slot | None = None  # (N, C, 1, 1): what dropout drew
    kind: str = "scale"


# Only the planner makes the next four.


@record
class Moments(NamedTuple):
    """Each channel's mean, which is the step's result, and its biased variance."""

    variance: Slot
    kind: str = "moments"


@record
class Fold(NamedTuple):
    """Of a weight: `filters.fold`."""

    first: int
    planes: int
    kind: str = "fold"


@record
class Merge(NamedTuple):
    """Of a depthwise weight or bias: what it becomes with the 1x1 weight `mixing` and bias `offset`."""

    mixing: Slot
    offset: Slot | None
    groups: int
    kind: str = "merge"


@record
class Widen(NamedTuple):
    """Of a weight or bias: more outputs and inputs, of zeros."""

    outputs: int
    inputs: int
    kind: str = "widen"


Op = Front | Conv | Pool | Norm | Activation | Add | Scale | Moments | Fold | Merge | Widen

# The fields of each kind of op that name a tensor which it reads.
_OPERANDS = {
    "front": ("weight", "bias"),
    "conv": ("weight", "bias"),
    "norm": ("mean", "variance", "weight", "bias"),
    "add": ("other",),
    "scale": ("mask",),
    "merge": ("mixing", "offset"),
}


@record
class Step(NamedTuple):
    op: Op
    source: Slot
    result: Slot

    def reads(self) -> list[Slot]:
        operands = [getattr(self.op, name) for name in _OPERANDS.get(self.op.kind, ())]
        return [self.source, *(slot for slot in operands if slot is not None)]

    def features(self) -> list[Slot]:
        """The feature maps among what it reads."""
        return [self.source, self.op.other] if isinstance(self.op, Add) else [self.source]

    def writes(self) -> list[Slot]:
        return [self.result, self.op.variance] if isinstance(self.op, Moments) else [self.result]

    def shape(self, source: Sequence[int]) -> Shape:
        """That of the result, from the source's. Of Moments, it is the source's own."""
        op, (images, channels, height, width) = self.op, source
        if isinstance(op, Front):
            depth, rows, columns = op.support
            stencil = Stencil(rows, columns, padding=op.bank.margins)
            return images, op.planes // depth * op.bank.channels, *stencil.slide(height, width)
        if isinstance(op, Conv | Pool):
            height, width = op.stencil.slide(height, width)
        return images, op.outputs if isinstance(op, Conv) else channels, height, width


@record
class Program(NamedTuple):
    inputs: tuple[Slot, ...]
    steps: tuple[Step, ...]
    outputs: tuple[Slot, ...]
    planar: tuple[Slot, ...] = ()  # outputs that must be contiguous; kernels make the others channels last

    def shapes(self, inputs: Sequence[Sequence[int]]) -> dict[Slot, Shape]:
        """Of every feature map, from those of the inputs."""
        given = dict(zip(self.inputs, inputs, strict=True))
        shapes: dict[Slot, Shape] = {}
        for step in self.steps:
            for slot in step.features():
                if slot in given:
                    images, channels, height, width = given[slot]
                    shapes[slot] = images, channels, height, width
            if not isinstance(step.op, Moments):
                shapes[step.result] = step.shape(shapes[step.source])
        return shapes
