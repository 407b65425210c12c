"""Cuts a program into sweeps: passes over a batch, within which feature maps never leave the cache."""

from collections import defaultdict

from ..spec.steps import Activation, Conv, Front, Moments, Norm, Pool, Scale, Slot, Step
from .draft import Draft
from .runs import Mode, Run, excerpt

FEW_INPUTS = 4  # so few channels are an image's planes
# Dense convolutions in a row within a sweep. Each widens the margins that its pieces compute twice.
CHAIN = 3


def _is_cheap(step: Step) -> bool:
    """Whether computing a front end again costs less than storing it."""
    op = step.op
    if isinstance(op, Conv):
        taps = op.inputs * op.stencil.rows * op.stencil.columns
        return op.method == "direct" and op.inputs <= FEW_INPUTS and taps <= 2 * min(op.outputs, 16)
    return isinstance(op, Front)


def _is_costly(step: Step) -> bool:
    return isinstance(step.op, Conv) and step.op.method != "depthwise" and not _is_cheap(step)


def _widens(step: Step) -> bool:
    return isinstance(step.op, Conv) and step.op.stencil.rows > 1


class Cutter:
    """Gives each step a level. Joined steps at an even level make a sweep; those at an odd one run apart."""

    def __init__(self, draft: Draft, apart: dict[Slot, Run], mode: Mode, planar: tuple[Slot, ...]) -> None:
        self.draft, self.apart, self.mode, self.planar = draft, apart, mode, planar
        self.readers = draft.readers()
        self.makers = {slot: step for step in draft.steps for slot in step.writes()}
        self.levels: dict[Slot, int] = {}  # by a step's result
        self._schedule_early()
        self._postpone()

    def _schedule_early(self) -> None:
        ready: dict[Slot, int] = defaultdict(int)  # the first level that can read a tensor
        chain: dict[Slot, int] = defaultdict(int)  # costly convolutions behind it, in its own sweep
        for i, step in enumerate(self.draft.steps):
            length = chain[step.source]
            if _widens(step) and length >= (CHAIN if self._is_bottleneck(i) else 2 * CHAIN):
                ready[step.source], chain[step.source] = ready[step.source] + 2, 0
            level = max(ready[slot] for slot in step.reads())
            self.levels[step.result] = level + (step.result in self.apart)
            ends = step.result in self.apart or isinstance(step.op, Moments)
            ready |= dict.fromkeys(step.writes(), level + 2 * ends)
            if not ends:
                length = max((chain[slot] for slot in step.features() if ready[slot] == level), default=0)
                length += _widens(step) and _is_costly(step)
                # Past a stride the margins would count double, and the map is a quarter to store.
                strided = isinstance(step.op, Conv | Pool) and step.op.stencil.stride > 1
                chain[step.result] = max(length, CHAIN) if strided and length else length

    def _is_bottleneck(self, place: int) -> bool:
        """Whether a cut before this step would store its source alone, and no skip that passes it."""
        steps = self.draft.steps
        made = {step.result for step in steps[:place]}
        return {slot for step in steps[place:] for slot in step.features()} & made <= {steps[place].source}

    def _postpone(self) -> None:
        """Moves a pointwise step that continues nothing at its level to the first sweep that needs it."""
        loose: list[Step] = []
        for step in self.draft.steps:
            continues = (
                self.levels.get(step.source) == self.levels[step.result]
                and self.makers[step.source] not in loose
            )
            if isinstance(step.op, Norm | Activation | Scale) and not continues:
                loose.append(step)
        for step in reversed(loose):
            if step.result not in self.draft.outputs and (readers := self.readers[step.result]):
                self.levels[step.result] = min(self.levels[reader.result] for reader in readers) // 2 * 2

    def runs(self) -> list[Run]:
        wanted, runs = set(self.draft.outputs), list[Run]()
        for level in sorted(set(self.levels.values()), reverse=True):
            steps = [step for step in self.draft.steps if self.levels[step.result] == level]
            if level % 2:
                found = [self.apart[step.result] for step in steps if step.result in wanted]
            else:
                found = [
                    self._sweep(group, wanted) for group in _connected(self._needed(level, steps, wanted))
                ]
            wanted |= {slot for run in found for slot in run.program.inputs}
            runs = found + runs
        return runs

    def _needed(self, level: int, steps: list[Step], wanted: set[Slot]) -> list[Step]:
        """The steps that give what is wanted of this level, with the earlier ones that they repeat."""
        pending, needed = [step.result for step in steps if step.result in wanted], set()
        while pending:
            maker = self.makers.get(pending.pop())
            if maker and maker not in needed and (self.levels[maker.result] == level or self._repeats(maker)):
                needed.add(maker)
                pending += maker.features()
        return [step for step in self.draft.steps if step in needed]

    def _repeats(self, step: Step) -> bool:
        """Whether a later sweep computes this again, from the image or from a map that is stored anyway."""
        if step.result in self.apart or step.result in self.draft.outputs:
            return False
        if not isinstance(step.op, Norm | Activation):
            return _is_cheap(step)
        before = self.makers.get(step.source)
        if before is not None and self._repeats(before):
            return True
        measured = any(isinstance(reader.op, Moments) for reader in self.readers[step.result])
        if not (measured and isinstance(step.op, Activation)):
            return False
        return before is None or (
            _is_costly(before) and self.mode.differentiated and not step.op.tells_derivative()
        )

    def _sweep(self, steps: list[Step], wanted: set[Slot]) -> Run:
        level = max(self.levels[step.result] for step in steps)
        own = [step for step in steps if self.levels[step.result] == level]
        outputs = {slot for step in own for slot in step.writes()} & wanted
        kept = self._kept(steps, outputs) if self.mode.differentiated else set()
        program = excerpt(steps, outputs | kept, self.planar)
        in_order = tuple(slot for slot in program.outputs if slot in kept)
        return Run("sweep", program, in_order, storage=self.mode.storage)

    def _kept(self, steps: list[Step], outputs: set[Slot]) -> set[Slot]:
        """What the backward pass reads, and does not compute again."""
        read = {slot for step in steps for slot in step.features()}
        dear = [step for step in steps if _is_costly(step) or isinstance(step.op, Pool)]
        stored = outputs | {self._stand_in(step, steps) for step in dear}
        means = {step.result for step in steps if isinstance(step.op, Moments)}
        return means | {slot for slot in stored if slot in read or slot not in self.draft.outputs}

    def _stand_in(self, step: Step, steps: list[Step]) -> Slot:
        """What to keep of a step's result: the activation after it serves as well, and is needed more often.

        A program's output does not serve, since its caller may overwrite it.
        """
        after = self.draft.follower(step)
        serves = after in steps and isinstance(after.op, Activation) and after.op.tells_derivative()
        return after.result if after and serves and after.result not in self.draft.outputs else step.result


def _connected(steps: list[Step]) -> list[list[Step]]:
    """Groups steps that share feature maps."""
    groups: list[set[Slot]] = []
    for step in steps:
        slots = {step.result, *step.features()}
        touched = [group for group in groups if group & slots]
        groups = [group for group in groups if group not in touched] + [slots.union(*touched)]
    return [[step for step in steps if step.result in group] for group in groups]
