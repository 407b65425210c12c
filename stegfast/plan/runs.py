"""What a plan is made of."""

from collections.abc import Collection, Sequence
from typing import NamedTuple

import torch

from ..spec.codec import record
from ..spec.steps import Program, Slot, Step


class Mode(NamedTuple):
    backend: str  # "cpu" or "triton"
    differentiated: bool = False  # a backward pass may follow
    image_gradient: bool = False  # and has to reach the image behind a front end
    forced: bool = False  # use a kernel wherever there is one, even a slower one than torch's
    storage: torch.dtype = torch.float32  # of the feature maps between CPU sweeps
    shorts: bool = False  # 16-bit products are allowed, and the machine gains by them


@record
class Run(NamedTuple):
    """One call: of a CPU "sweep", a Triton "epilogue", either's "front" end, or "torch"."""

    kernel: str
    program: Program
    kept: tuple[Slot, ...] = ()  # the outputs that its backward pass reads
    reason: str | None = None  # why torch runs it
    storage: torch.dtype = torch.float32  # of a sweep's feature maps
    channels: tuple[int, int] | None = None  # of an epilogue's result, without and with padding, if known


class Plan(NamedTuple):
    runs: tuple[Run, ...]
    outputs: tuple[
        Slot, ...
    ]  # the program's, then the mean and variance of each BatchNorm that takes the batch's
    spent: tuple[tuple[Slot, ...], ...]  # for each run, what no later one reads
    in_groups: bool = False  # a large batch should go through a few images at a time

    @staticmethod
    def of(runs: Sequence[Run], outputs: Sequence[Slot]) -> "Plan":
        last = {slot: i for i, run in enumerate(runs) for slot in (*run.program.inputs, *run.program.outputs)}
        spent = [
            tuple(slot for slot in last if last[slot] == i and slot not in outputs) for i in range(len(runs))
        ]
        return Plan(tuple(runs), tuple(outputs), tuple(spent))


def excerpt(steps: Sequence[Step], wanted: Collection[Slot], planar: Collection[Slot] = ()) -> Program:
    """Some steps as a program, whose outputs are those of their results that are `wanted`."""
    made = [slot for step in steps for slot in step.writes()]
    inputs = dict.fromkeys(slot for step in steps for slot in step.reads() if slot not in made)
    outputs = tuple(slot for slot in made if slot in wanted)
    return Program(tuple(inputs), tuple(steps), outputs, tuple(slot for slot in outputs if slot in planar))


def alone(kernel: str, step: Step, reason: str | None = None) -> Run:
    return Run(kernel, excerpt([step], step.writes()), reason=reason)
