"""Lays a program onto cuDNN's convolutions, with one Triton kernel for what lies between two of them."""

from collections.abc import Sequence
from typing import Any, NamedTuple

from ..spec.epilogue import MAX_NUMBERED, NO_POOL, Epilogue, numbers
from ..spec.steps import Activation, Add, Conv, Front, Moments, Norm, Pool, Program, Scale, Slot, Step, Widen
from .draft import Draft
from .runs import Mode, Plan, Run, alone, excerpt

CHANNEL_MULTIPLE = 8  # tensor cores want whole groups of eight
FEW_CHANNELS = 4  # padding so few would double a map, or more
MAX_WINDOW = 7 * 7  # one thread adds up a window, so larger ones would leave most of a GPU idle


class Fusion(NamedTuple):
    """Steps as the epilogue kernel takes them."""

    length: int
    epilogue: Epilogue
    norm: Norm | None
    skip: Slot | None
    mask: Slot | None


def fuse(chain: Sequence[Step]) -> Fusion:
    """The longest start of a chain of steps that has the order of an `Epilogue`."""
    rest, numbered = [step.op for step in chain], 0

    def take(kind: type) -> Any:
        return rest.pop(0) if rest and isinstance(rest[0], kind) else None

    def activations() -> tuple[Activation, ...]:
        nonlocal numbered
        found = []
        while rest and isinstance(op := rest[0], Activation | Scale) and not _is_dropout(op):
            activation = op if isinstance(op, Activation) else Activation("scale", op.factor)
            numbered += numbers(activation) is not None
            if numbered > MAX_NUMBERED:
                break
            found.append(activation)
            rest.pop(0)
        return tuple(found)

    before, _, norm, between = activations(), take(Moments), take(Norm), activations()
    add, after, pool = take(Add), activations(), take(Pool)
    dropout = take(Scale) if rest and _is_dropout(rest[0]) else None
    epilogue = Epilogue(before, between, after, pool or NO_POOL)
    if norm is not None:
        epilogue = epilogue._replace(eps=norm.eps, batch=norm.batch)
    return Fusion(len(chain) - len(rest), epilogue, norm, add and add.other, dropout and dropout.mask)


def _is_dropout(op: object) -> bool:
    return isinstance(op, Scale) and op.mask is not None


def _obstacle(step: Step) -> str | None:
    """Why the epilogue does not take this step, if it does not."""
    op = step.op
    if isinstance(op, Conv | Front):
        return "cuDNN runs the convolutions"
    if isinstance(op, Pool) and op.stencil.rows * op.stencil.columns > MAX_WINDOW:
        return "the Triton kernel pools windows of up to 7x7"
    if isinstance(op, Scale) and op.mask is not None and op.factor != 1:
        return "no Triton kernel has it"
    return None


def plan(program: Program, mode: Mode) -> Plan:
    draft = _Draft(program)
    draft.fold_dct()
    draft.measure_batches()
    draft.pad_channels()
    runs = draft.runs()
    return Plan.of([*draft.preparations, *runs], draft.outputs)


class _Draft(Draft):
    def __init__(self, program: Program) -> None:
        super().__init__(program)
        # Of the feature maps behind a convolution or a front end. The others' are known only in a call.
        self.channels: dict[Slot, int] = {}
        self.widths: dict[Slot, int] = {}  # the channels in memory

    def pad_channels(self) -> None:
        """Gives feature maps channels of zeros up to a multiple of eight, wherever all readers allow it.

        Filters and convolutions get weights of zeros to match. The epilogue's parameters stay as they are.
        """
        readers, roomy = self.readers(), set[Slot]()
        for step in reversed(self.steps):
            if step.result not in self.outputs and all(
                _takes_padding(r, roomy) for r in readers[step.result]
            ):
                roomy.add(step.result)
        for i, step in enumerate(self.steps):
            op, known = step.op, [self.channels[slot] for slot in step.features() if slot in self.channels]
            if isinstance(op, Moments) or not (known or isinstance(op, Conv | Front)):
                continue
            channels = width = step.shape((1, max(known, default=0), 1, 1))[1]
            if step.result in roomy and channels > FEW_CHANNELS and _gives_padding(step):
                width += -channels % CHANNEL_MULTIPLE
            if isinstance(op, Conv):
                op = self._wider_conv(op, self.widths.get(step.source, op.inputs), width)
                width = op.outputs
            elif isinstance(op, Front) and width > channels:
                weight, bias = (self._widen(slot, width - channels) for slot in (op.weight, op.bias))
                op = op._replace(bank=op.bank._replace(channels=width), weight=weight, bias=bias)
            self.steps[i] = step._replace(op=op)
            self.channels[step.result], self.widths[step.result] = channels, width

    def _wider_conv(self, conv: Conv, inputs: int, outputs: int) -> Conv:
        """Its bias is widened only if no epilogue comes to add it."""
        groups, more_inputs = 1, inputs - conv.inputs
        if conv.groups > 1:  # only a depthwise one gets padded inputs, and each is a group
            groups, more_inputs = conv.groups + more_inputs, 0
            outputs = conv.outputs // conv.groups * groups
        weight = self._widen(conv.weight, outputs - conv.outputs, more_inputs)
        return conv._replace(weight=weight, inputs=inputs, outputs=outputs, groups=groups)

    def _widen(self, slot: Any, outputs: int, inputs: int = 0) -> Any:
        return self._prepare(Widen(outputs, inputs), slot) if slot is not None and outputs + inputs else slot

    def runs(self) -> list[Run]:
        """Each stands where its last step stood, by when all that it reads has been made."""
        places, readers = {step.result: i for i, step in enumerate(self.steps)}, self.readers()
        waiting, found = {step.result: step for step in self.steps}, {}
        while waiting:
            steps = [first := next(iter(waiting.values()))]
            if isinstance(first.op, Conv) or not _obstacle(first):
                while (after := self._next(steps[-1], readers)) and after.result in waiting:
                    steps.append(after)
                convolves = isinstance(first.op, Conv)
                del steps[convolves + fuse(steps[convolves:]).length :]
            for step in steps:
                del waiting[step.result]
            found[places[steps[-1].result]] = self._run(steps)
        return [found[place] for place in sorted(found)]

    def _next(self, step: Step, readers: dict[Slot, list[Step]]) -> Step | None:
        """What an epilogue could take after `step`: all that reads its result, a BatchNorm in two halves."""
        after, *others = readers[step.result] or [step]
        if isinstance(step.op, Moments):
            return after
        if after is step or step.result in self.outputs or len(others) > isinstance(after.op, Moments):
            return None
        if isinstance(after.op, Add) and after.op.other == step.result:
            return Step(Add(after.source), step.result, after.result)
        return None if _obstacle(after) else after

    def _run(self, steps: list[Step]) -> Run:
        last = steps[-1]
        if isinstance(last.op, Front):
            return alone("front", last)
        if isinstance(conv := last.op, Conv):
            bias = self._widen(conv.bias, conv.outputs - self.channels[last.result])
            last = last._replace(op=conv._replace(bias=bias))
        if reason := _obstacle(last):
            return alone("torch", last, reason)
        channels = (
            (self.channels[last.result], self.widths[last.result]) if last.result in self.widths else None
        )
        return Run("epilogue", excerpt(steps, {last.result, *self.outputs}), channels=channels)


def _takes_padding(step: Step, roomy: set[Slot]) -> bool:
    if isinstance(op := step.op, Conv):  # a depthwise one passes the padding on
        return op.groups == 1 or (op.groups == op.inputs and step.result in roomy)
    return not _obstacle(step)


def _gives_padding(step: Step) -> bool:
    if isinstance(op := step.op, Front):  # the zeros have to come last: after other planes, and extremes
        return op.planes == op.support[0] and not (op.bank.minmax and op.weight is not None)
    return isinstance(op, Conv) or not _obstacle(step)
