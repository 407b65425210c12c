"""Writes down a call of some layers as a program, and checks it on the way."""

from collections.abc import Callable, Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from .. import devices
from .block import Block
from .checks import autocast_dtype, check_rank
from .front import Bank, Padding, Shape, check_images
from .steps import Conv, Front, Norm, Op, Pool, Program, Scale, Slot, Stencil, Step

Runner = Callable[[Program, Sequence[Tensor], torch.dtype], list[Tensor]]


def dropout_mask(like: Tensor, images: int, channels: int, chance: float) -> Tensor:
    """The same draws as `F.dropout2d` on the features themselves."""
    return F.dropout2d(like.new_ones((images, channels, 1, 1), dtype=torch.float32), chance)


class Tape:
    """Starts from `x`, in the slot `start`. Nothing is computed or changed until `play`."""

    def __init__(self, x: Tensor) -> None:
        check_rank(x)
        self.x, self.batch, self.start = x, x if x.dim() == 4 else x[None], 0
        self.tensors: dict[Slot, Tensor] = {self.start: self.batch}
        self.shapes: dict[Slot, Sequence[int]] = {self.start: self.batch.shape}
        self.steps: list[Step] = []
        self.counters: list[Tensor] = []  # BatchNorm's counts of batches
        self.dtype: torch.dtype | None = None  # of the first convolution

    def _next(self) -> Slot:
        return len(self.tensors) + len(self.steps)

    def hold(self, tensor: Tensor | None) -> Slot | None:
        if tensor is None:
            return None
        if tensor.device != self.x.device:
            raise RuntimeError(f"the input is on {self.x.device}, but the layer is on {tensor.device}")
        slot = self._next()
        self.tensors[slot] = tensor
        return slot

    def add(self, source: Slot, op: Op) -> Slot:
        if source == self.start and not isinstance(op, Front) and not self.x.is_floating_point():
            raise TypeError(f"a block takes floating-point features; got {self.x.dtype}")
        step = Step(op, source, self._next())
        shape: Shape = step.shape(self.shapes[source])
        if shape[2] < 1 or shape[3] < 1:
            raise ValueError(
                f"the input is too small for its {op.kind} layer; got shape {tuple(self.x.shape)}"
            )
        self.steps.append(step)
        self.shapes[step.result] = shape
        return step.result

    def front(self, bank: Bank, weight: Tensor | None, bias: Tensor | None, per_plane: bool) -> Slot:
        check_images(self.x, bank, weight, per_plane)
        op = Front(bank, self.batch.shape[1], self.hold(weight), self.hold(bias))
        if weight is not None:
            op = op._replace(support=(weight.shape[1], weight.shape[2], weight.shape[3]))
        return self.add(self.start, op)

    def conv(
        self, source: Slot, weight: Tensor, bias: Tensor | None, stencil: Stencil, groups: int = 1
    ) -> Slot:
        inputs, channels = weight.shape[1] * groups, self.shapes[source][1]
        if inputs != channels:
            raise ValueError(f"the block takes {inputs} channels; got {channels}")
        if self.dtype is None:
            self.dtype = weight.dtype
            takes_x = not (self.steps and isinstance(self.steps[0].op, Front))
            if takes_x and weight.dtype != self.x.dtype and not autocast_dtype(self.x):
                raise TypeError(f"the input is {self.x.dtype}, but the block is {weight.dtype}")
        slot = self.hold(weight)
        assert slot is not None
        return self.add(source, Conv(slot, self.hold(bias), inputs, weight.shape[0], stencil, groups))

    def block(self, source: Slot, block: Block) -> Slot:
        if block.dropout:
            images, channels, _, _ = self.shapes[source]
            source = self.add(
                source, Scale(mask=self.hold(dropout_mask(self.x, images, channels, block.dropout)))
            )
        if block.depthwise is not None:
            source = self.conv(
                source, block.depthwise, None, _same_size(block.depthwise), len(block.depthwise)
            )
        if block.weight is not None:
            source = self.conv(source, block.weight, block.bias, _same_size(block.weight))
        pointwise = block.pointwise
        if not pointwise.activation_first:
            source = self._norm(source, block)
        for activation in pointwise.activations():
            source = self.add(source, activation)
        if pointwise.activation_first:
            source = self._norm(source, block)
        return self.add(source, Pool(Stencil(2, 2, stride=2))) if pointwise.pool else source

    def _norm(self, source: Slot, block: Block) -> Slot:
        if not block.batch_statistics and block.running_mean is None:
            return source
        images, _, height, width = self.shapes[source]
        if block.batch_statistics and images * height * width == 1:
            raise ValueError(
                f"batch statistics need more than one value a channel; got shape {tuple(self.x.shape)}"
            )
        op = Norm(
            mean=self.hold(block.running_mean),
            variance=self.hold(block.running_var),
            weight=self.hold(block.norm_weight),
            bias=self.hold(block.norm_bias),
            eps=block.pointwise.eps,
            batch=block.batch_statistics,
            momentum=block.momentum,
        )
        return self.add(source, op)

    def play(
        self, run: Runner, result: Slot, planar: bool = False, out_dtype: torch.dtype | None = None
    ) -> Tensor:
        """The `result`, by default in the type of autocast, else of the convolutions, else of the input."""
        return self.play_all(run, (result,), planar, out_dtype)[0] if self.steps else self.x

    def play_all(
        self,
        run: Runner,
        results: tuple[Slot, ...],
        planar: bool = False,
        out_dtype: torch.dtype | None = None,
    ) -> list[Tensor]:
        tensors = list(self.tensors.values())
        floats = [t.dtype for t in tensors if t.is_floating_point()]
        dtype = self.dtype or (floats[0] if floats else torch.float32)
        if dtype == torch.float64 and out_dtype is None:
            tensors[0] = tensors[0].double()
        program = Program(tuple(self.tensors), tuple(self.steps), results, results if planar else ())
        outputs = run(program, tensors, out_dtype or autocast_dtype(tensors[0]) or dtype)
        devices.each("add_", self.counters, [1] * len(self.counters))
        return [out if self.x.dim() == 4 else out[0] for out in outputs]


def _same_size(weight: Tensor) -> Stencil:
    rows, columns = weight.shape[2], weight.shape[3]
    return Stencil(rows, columns, padding=Padding(rows // 2, rows // 2, columns // 2, columns // 2))
