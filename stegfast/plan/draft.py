"""A program while it is being planned, with the rewrites that leave its results unchanged."""

from collections import defaultdict
from itertools import count

from .. import filters, spec
from ..spec.steps import (
    Activation,
    Conv,
    Fold,
    Front,
    Merge,
    Moments,
    Norm,
    Op,
    Program,
    Scale,
    Slot,
    Stencil,
    Step,
)
from .runs import Run, alone


class Draft:
    def __init__(self, program: Program) -> None:
        self.steps, self.outputs = list(program.steps), list(program.outputs)
        self.preparations: list[Run] = []  # of weights, before any feature map
        self._fresh = count(1 + max(*program.inputs, *(step.result for step in program.steps)))

    def readers(self) -> dict[Slot, list[Step]]:
        found = defaultdict(list)
        for step in self.steps:
            for slot in step.reads():
                found[slot].append(step)
        return found

    def follower(self, step: Step) -> Step | None:
        """The step that reads this one's result, if nothing else does."""
        readers = [other for other in self.steps if step.result in other.reads()]
        return readers[0] if len(readers) == 1 and step.result not in self.outputs else None

    def _replace(self, step: Step, *others: Step) -> None:
        place = self.steps.index(step)
        self.steps[place : place + 1] = others

    def _prepare(self, op: Op, source: Slot) -> Slot:
        step = Step(op, source, next(self._fresh))
        self.preparations.append(alone("torch", step, "it only rearranges a weight"))
        return step.result

    def measure_batches(self) -> None:
        """Splits each BatchNorm that takes the batch's statistics into measuring them and using them."""
        for step in list(self.steps):
            if isinstance(step.op, Norm) and step.op.batch:
                mean, variance = next(self._fresh), next(self._fresh)
                norm = step.op._replace(mean=mean, variance=variance, momentum=0.0)
                self._replace(step, Step(Moments(variance), step.source, mean), step._replace(op=norm))
                self.outputs += [mean, variance]

    def fold_dct(self) -> None:
        """Has a convolution read only the distinct DCT channels."""
        for step in list(self.steps):
            front = step.op
            if not (isinstance(front, Front) and front.bank.dct and front.weight is None):
                continue
            after = self.follower(step)
            if after and isinstance(conv := after.op, Conv) and conv.groups == 1:
                distinct = front.bank.channels - filters.DCT_CHANNELS + filters.DISTINCT_DCT_CHANNELS
                fold = Fold(filters.SRM_CHANNELS * front.bank.linear, front.planes)
                bank = front.bank._replace(distinct=True, channels=distinct)
                conv = conv._replace(weight=self._prepare(fold, conv.weight), inputs=distinct * front.planes)
                self._replace(step, step._replace(op=front._replace(bank=bank)))
                self._replace(after, after._replace(op=conv))

    def merge_separable(self) -> None:
        """Makes one 3x3 convolution of a depthwise one with a multiplier and the 1x1 after it.

        In Winograd's form that takes 2.25 products for each input and output, where the 1x1 alone
        takes as many as the multiplier.
        """
        for step in list(self.steps):
            first = step.op
            if not (isinstance(first, Conv) and 1 < first.groups == first.inputs < first.outputs):
                continue
            after, stencil = self.follower(step), first.stencil
            if not (
                after
                and isinstance(second := after.op, Conv)
                and stencil == Stencil(3, 3, 1, stencil.padding)
            ):
                continue
            if second.groups == 1 and second.stencil == Stencil(1, 1):
                weight = self._prepare(Merge(second.weight, None, first.groups), first.weight)
                bias = second.bias
                if first.bias is not None:
                    bias = self._prepare(Merge(second.weight, second.bias, first.groups), first.bias)
                self._replace(step)
                self._replace(
                    after,
                    Step(
                        Conv(weight, bias, first.inputs, second.outputs, stencil), step.source, after.result
                    ),
                )

    def unpack_banks(self) -> None:
        """Writes a bank of given filters as the convolution and activation that it is."""
        for step in list(self.steps):
            front = step.op
            if not isinstance(front, Front) or front.weight is None:
                continue
            bank, (depth, rows, columns) = front.bank, front.support
            if bank.minmax or bank.reflect or depth != front.planes:
                continue
            ops: list[Op] = [
                Conv(
                    front.weight,
                    front.bias,
                    depth,
                    bank.channels,
                    Stencil(rows, columns, 1, bank.margins),
                    shorts=False,
                )
            ]
            if bank.activation == spec.TLU:
                ops.append(Activation("clamp", low=-bank.threshold, high=bank.threshold))
            if bank.activation == spec.TANH:
                ops += [Activation("tanh"), Scale(bank.threshold)]
            slots = [step.source, *(next(self._fresh) for _ in ops[1:]), step.result]
            self._replace(step, *map(Step, ops, slots, slots[1:]))
