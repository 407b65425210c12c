"""The CPU's sweeps as a torch op.

A sweep returns batch statistics beside its feature maps, and a later one takes both. BatchNorm's
backward pass therefore falls out of autograd, and costs no pass over memory of its own.
"""

from collections.abc import Mapping, Sequence
from functools import lru_cache

import torch
from torch import Tensor

from ..kernels import cpu
from ..plan import Run
from ..spec.steps import Program, Slot
from .registry import Derivative, Wanted, register


def sweep(run: Run, values: Mapping[Slot, Tensor]) -> Sequence[Tensor]:
    """The run's outputs. Parameters go in as float32, and so does everything for a wide convolution."""
    as_given = _convertible(run.program)
    inputs = [(slot, values[slot]) for slot in run.program.inputs]
    return sweep_op(
        run, *(t if t.dtype == torch.float32 or slot in as_given else t.float() for slot, t in inputs)
    )


@lru_cache(maxsize=1024)
def _convertible(program: Program) -> set[Slot]:
    return {
        slot
        for step in program.steps
        if getattr(step.op, "method", None) != "wide"
        for slot in step.features()
    }


def _forward(run: Run, *inputs: Tensor) -> list[Tensor]:
    return cpu.sweep(run.program, inputs, run.storage)


def _fake_forward(run: Run, *inputs: Tensor) -> list[Tensor]:
    return cpu.sweep_outputs(run.program, inputs, run.program.shapes([t.shape for t in inputs]), run.storage)


def _kept(run: Run, outputs: Sequence[Tensor]) -> list[Tensor]:
    return [t for slot, t in zip(run.program.outputs, outputs, strict=True) if slot in run.kept]


@lru_cache(maxsize=1024)
def _depends(run: Run) -> list[set[int]]:
    behind = {slot: {i} for i, slot in enumerate(run.program.inputs)}
    for step in run.program.steps:
        behind |= dict.fromkeys(step.writes(), set().union(*(behind[slot] for slot in step.reads())))
    return [behind[slot] for slot in run.program.outputs]


def _by_slot(
    wanted: Wanted, tensors: Sequence[Tensor]
) -> tuple[dict[Slot, Tensor], dict[Slot, Tensor], list[Slot]]:
    """The outputs' gradients, the stored tensors, and the inputs whose gradients are wanted."""
    program, remaining = wanted.settings.program, iter(tensors)
    grads = {slot: t for slot, t in zip(program.outputs, remaining, strict=False) if t is not None}
    values = dict(zip((*program.inputs, *wanted.settings.kept), remaining, strict=True))
    return grads, values, [slot for slot, needed in zip(program.inputs, wanted.inputs, strict=True) if needed]


def _backward(wanted: Wanted, *tensors: Tensor) -> list[Tensor]:
    return cpu.sweep_backward(wanted.settings.program, *_by_slot(wanted, tensors))


def _fake_backward(wanted: Wanted, *tensors: Tensor) -> list[Tensor]:
    _, values, slots = _by_slot(wanted, tensors)
    return cpu.sweep_gradients(wanted.settings.program, values, slots)


sweep_op = register("sweep", _forward, _fake_forward, Derivative(_backward, _fake_backward, _kept, _depends))
