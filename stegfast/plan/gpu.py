"""Lays a program onto cuDNN's convolutions, with one Triton kernel for what lies between two of them."""

from typing import NamedTuple

from ..spec import Pointwise
from ..spec.steps import Activation, Conv, Front, Moments, Norm, Pool, Program, Scale, Slot, Stencil, Step
from .draft import Draft
from .runs import Mode, Plan, Run, alone, excerpt

CHANNEL_MULTIPLE = 8  # tensor cores want whole groups of eight


class Epilogue(NamedTuple):
    """What one kernel takes: an activation before or after BatchNorm, a 2x2 average, then dropout."""

    steps: tuple[Step, ...]
    pointwise: Pointwise
    norm: Norm | None
    mask: Slot | None


def epilogue(steps: list[Step]) -> Epilogue:
    """The longest start of a chain of steps that the kernel takes."""
    rest, settings = list(steps), Pointwise()

    def take_activation() -> None:
        nonlocal settings
        if rest and isinstance(op := rest[0].op, Activation) and op.kind in ("relu", "leaky_relu"):
            settings = settings._replace(slope=op.slope)
            rest.pop(0)
        if rest and isinstance(op := rest[0].op, Activation) and op.kind == "clamp" and op.low == -op.high:
            settings = settings._replace(threshold=op.high)
            rest.pop(0)

    take_activation()
    activated, norm, mask = len(rest) < len(steps), None, None
    if rest and isinstance(rest[0].op, Moments):
        rest.pop(0)
    if rest and isinstance(op := rest[0].op, Norm):
        norm, settings = op, settings._replace(eps=op.eps, activation_first=activated)
        rest.pop(0)
    if not activated:
        take_activation()
    if rest and rest[0].op == Pool(Stencil(2, 2, stride=2)):
        settings = settings._replace(pool=True)
        rest.pop(0)
    if rest and isinstance(op := rest[0].op, Scale) and op.mask is not None and op.factor == 1:
        mask = op.mask
        rest.pop(0)
    return Epilogue(tuple(steps[: len(steps) - len(rest)]), settings, norm, mask)


def plan(program: Program, mode: Mode) -> Plan:
    draft = Draft(program)
    draft.fold_dct(CHANNEL_MULTIPLE)
    draft.measure_batches()
    runs: list[Run] = []
    while draft.steps:
        step = draft.steps[0]
        taken = epilogue(_chain(draft, 1 if isinstance(step.op, Conv) else 0)).steps
        if isinstance(step.op, Conv) and taken and _leads_to(draft, step, taken[0]):
            taken = (step, *taken)  # the kernel adds the convolution's bias
        if taken and taken[0] == step:
            runs.append(Run("epilogue", excerpt(taken, {taken[-1].result, *draft.outputs})))
        else:
            taken = (step,)
            reason = "cuDNN runs the convolutions" if isinstance(step.op, Conv) else "no Triton kernel has it"
            runs.append(alone("front", step) if isinstance(step.op, Front) else alone("torch", step, reason))
        del draft.steps[: len(taken)]
    return Plan.of([*draft.preparations, *runs], draft.outputs)


def _leads_to(draft: Draft, step: Step, after: Step) -> bool:
    """Whether `after` is all that reads the result of `step`, but for the other half of a BatchNorm."""
    readers = [reader for reader in draft.readers()[step.result] if not isinstance(reader.op, Moments)]
    return after.source == step.result and len(readers) == 1 and step.result not in draft.outputs


def _chain(draft: Draft, first: int) -> list[Step]:
    """The steps from the `first` on, as long as each is all that reads the one before."""
    chain = draft.steps[first : first + 1]
    for step in draft.steps[first + 1 :]:
        if not (isinstance(chain[-1].op, Moments) or _leads_to(draft, chain[-1], step)):
            break
        chain.append(step)
    return chain
