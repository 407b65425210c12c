"""Runs a program by its plan, on the back end that suits the call."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from .. import backends, devices, reference, spec
from ..kernels import cpu
from ..plan import Mode, Plan, Run, plan
from ..plan.cpu import GROUP_PIXELS
from ..spec.codec import record
from ..spec.steps import Conv, Front, Norm, Program, Slot
from .epilogue import epilogue
from .registry import is_plain_call, needs_grad, register_composite
from .residuals import Residuals, residuals_op
from .sweep import sweep


@record
class Call(NamedTuple):
    program: Program
    dtype: torch.dtype  # of the outputs
    backend: str  # "auto" follows the tensors, since a saved graph may change device
    autocast: bool

    @staticmethod
    def of(program: Program, tensors: Sequence[Tensor], dtype: torch.dtype) -> "Call":
        return Call(program, dtype, backends.choice.name, autocast=spec.autocast_dtype(tensors[0]) == dtype)

    def plan(self, tensors: Sequence[Tensor]) -> Plan:
        first, name = self.program.steps[0], backends.following(self.backend, tensors[0])
        image_gradient = isinstance(first.op, Front) and needs_grad(tensors[:1])
        mode = Mode(name, needs_grad(tensors), image_gradient, forced=self.backend != "auto")
        if self.autocast and name == "cpu":
            mode = mode._replace(storage=self.dtype, shorts=cpu.has_pair_products)
        return plan(self.program, mode)


def run(program: Program, tensors: Sequence[Tensor], dtype: torch.dtype) -> list[Tensor]:
    """`reference.run` on the kernels. The first tensor is a feature map or an image."""
    if backends.resolve(tensors[0], dtype) == "reference":
        return reference.run(program, tensors, dtype)
    results = _program_op(Call.of(program, tensors, dtype), *tensors)
    outputs = len(program.outputs)
    if len(results) > outputs:
        _update_running_statistics(program, tensors, results[outputs:])
    return list(results[:outputs])


def _update_running_statistics(
    program: Program, tensors: Sequence[Tensor], statistics: Sequence[Tensor]
) -> None:
    values = dict(zip(program.inputs, tensors, strict=True))
    shapes = program.shapes([t.shape for t in tensors])
    norms = [(op, shapes[source]) for op, source, _ in program.steps if isinstance(op, Norm) and op.batch]
    moves = []  # each running statistic, its target and its momentum
    with torch.no_grad():
        for (norm, shape), mean, variance in zip(norms, statistics[::2], statistics[1::2], strict=True):
            count = shape[0] * shape[2] * shape[3]
            if norm.mean is not None and norm.variance is not None and count > 0:
                targets = {norm.mean: mean, norm.variance: variance * (count / (count - 1))}
                moves += [(values[s], t.to(values[s].dtype), norm.momentum) for s, t in targets.items()]
        if moves:
            devices.each("lerp_", *zip(*moves, strict=True))


def _execute(call: Call, *tensors: Tensor) -> list[Tensor]:
    """The program's outputs, and then its batch statistics."""
    chosen, x = call.plan(tensors), tensors[0]
    if chosen.in_groups and is_plain_call(tensors):
        group = torch.get_num_threads() * max(1, GROUP_PIXELS // (x.shape[2] * x.shape[3]))
        if len(x) > group:
            parts = [_follow(call, chosen, (images, *tensors[1:])) for images in x.split(group)]
            return [torch.cat(outputs) for outputs in zip(*parts, strict=True)]
    return _follow(call, chosen, tensors)


def _follow(call: Call, chosen: Plan, tensors: Sequence[Tensor]) -> list[Tensor]:
    program = call.program
    values = dict(zip(program.inputs, tensors, strict=True))
    if needs_grad(tensors):  # a training pass may move the running statistics before this one's backward pass
        for norm in (step.op for step in program.steps if isinstance(step.op, Norm) and not step.op.batch):
            values |= {slot: values[slot].clone() for slot in (norm.mean, norm.variance) if slot is not None}
    for part, spent in zip(chosen.runs, chosen.spent, strict=True):
        values.update(zip(part.program.outputs, _launch(call, part, values), strict=True))
        for slot in spent:
            del values[slot]
    for slot in program.outputs:
        values[slot] = values[slot].to(call.dtype)
    return [values[slot].contiguous() if slot in program.planar else values[slot] for slot in chosen.outputs]


def _launch(call: Call, part: Run, values: dict[Slot, Tensor]) -> Sequence[Tensor]:
    if part.kernel == "sweep":
        return sweep(part, values)
    if part.kernel == "epilogue":
        return epilogue(part, values)
    (step,) = part.program.steps
    op, x = step.op, values[step.source]
    if isinstance(op, Front):
        dtype = call.dtype if backends.following(call.backend, x) == "triton" else torch.float32
        taps = [None if slot is None else values[slot] for slot in (op.weight, op.bias)]
        return residuals_op(Residuals(op.bank, dtype, True, call.backend), x, *taps)
    if isinstance(op, Conv):
        x = x if spec.autocast_dtype(x) else x.to(values[op.weight].dtype)
        if step.result not in call.program.planar:  # which would only be turned back
            x = x.contiguous(memory_format=torch.channels_last)
        values = values | {step.source: x}
    return [reference.apply(step, values, call.dtype)]


_program_op = register_composite("program", _execute)
