"""The training loop."""

import copy
import dataclasses
import math
import time
from collections.abc import Callable, Sequence
from functools import lru_cache
from itertools import takewhile
from typing import Any

import numpy as np
import torch
from torch import Tensor

from .. import backends
from ..data.pairs import Pairs
from ..kernels import cpu
from ..memory import reusing_memory
from ..models import Detector
from ..models.storage import contents
from ..progress import Bar
from . import metrics
from .evaluation import score
from .guide import Guide
from .modes import Modes
from .objective import Objective
from .recipes import Recipe
from .refit import last_layer, refit
from .runs import Run
from .team import Team

CHECKPOINT_SECONDS = 20
GUIDE_RATE = 1e-2
WARM_STEPS = 50  # over which the learning rate comes back, once a finished run is extended
VALIDATION_SHARE = 0.03  # of a time budget, at most
WARM_UP_SHARE = 0.25  # and of compiling: the rest is off the clock, or it could leave no time to train
REFIT_SHARE = 0.025  # and of fitting the last layer
REFIT_SIDE, REFIT_PIXELS = 512, 2**13  # its largest crops, and its covers' pixels for each step of training
SETTLING_BATCHES = 12
CLOSING_SECONDS = 2.0  # for the plot, the files and the interpreter's exit


@dataclasses.dataclass
class State:
    """With the weights and the optimisers, all that a resumed run needs."""

    step: int = 0
    drawn: int = 0  # pairs
    progress: float = 0.0  # 0..1, by steps or by the clock
    seconds: float = 0.0
    frozen: bool = False
    budget: float | None = None  # that `progress` is a share of, in the run's own unit
    extended_at: int | None = None  # a step
    losses: list[Tensor] = dataclasses.field(default_factory=list)  # since the last validation
    log: list[dict[str, float]] = dataclasses.field(default_factory=list)
    best: dict[str, Tensor] = dataclasses.field(default_factory=dict)  # by validation loss


@dataclasses.dataclass
class Budget:
    started: float  # on time.monotonic
    seconds: float | None = None
    steps: int | None = None
    epochs: float | None = None  # what the steps come to, if that is how they were given


@lru_cache(maxsize=2)
def _shuffled(count: int, seed: int, epoch: int) -> np.ndarray:
    return np.random.default_rng([seed, epoch]).permutation(count)


def _gains_by_autocast(device: torch.device) -> bool:
    if device.type == "cuda":
        return torch.cuda.is_bf16_supported(False)
    return device.type == "cpu" and cpu.has_pair_products and backends.choice.name in ("auto", "cpu")


class Trainer:
    """Every random draw follows from the seed and the step, so a resumed run repeats the same steps."""

    def __init__(
        self,
        model: Detector,
        recipe: Recipe,
        pairs: Pairs,
        validation: Pairs | None,
        team: Team,
        seed: int,
        lr: float | None = None,
    ) -> None:
        """`lr` replaces the recipe's first learning rate, and the others keep their ratios to it."""
        self.model, self.recipe, self.team = model.to(team.device), recipe, team
        self.pairs, self.validation, self.seed = pairs, validation, seed
        pairs.draw_on(team.device)
        self.optimizers = recipe.built(model.module)
        rates = [group["lr"] for group in self._groups()]
        self.rates = rates if lr is None else [lr * (rate / rates[0]) for rate in rates]
        if (guide := Guide.of(model) if recipe.guide(0) > 0 and not pairs.are_jpeg else None) is not None:
            self.optimizers.append(torch.optim.AdamW(guide.parameters(), fused=True))
            self.rates.append(GUIDE_RATE)
        self.state = State()
        self.bfloat16 = recipe.bfloat16 and model.suits_16_bits and _gains_by_autocast(team.device)
        self.objective = Objective(model, recipe, guide)
        self._shared = team.wrap(self.objective, guide is not None or model.module is not model)
        self.modes = Modes(model, recipe.dropout)
        self.modes.train(frozen=False)
        self._refits = recipe.refit and last_layer(model) is not None

    def _groups(self) -> list[dict[str, Any]]:
        return [group for optimizer in self.optimizers for group in optimizer.param_groups]

    def draw(self) -> Tensor:
        state = self.state
        _, side, count = self.recipe.stage(state.progress)
        places = (divmod(state.drawn + i, len(self.pairs)) for i in range(count))
        indices = [_shuffled(len(self.pairs), self.seed, epoch)[i] for epoch, i in places]
        state.drawn += count
        random = np.random.default_rng([self.seed, state.step, self.team.rank, 1])
        if self.modes.dropout:
            torch.manual_seed(random.integers(2**63))
        return self.pairs.batch(indices, side, random, self.recipe.boost(state.progress))

    def step(self, images: Tensor) -> None:
        """`images` is n covers and then their n stegos."""
        state = self.state
        if state.progress >= self.recipe.freeze and not self.modes.frozen:
            self._freeze()
        with self._autocast():
            loss, total = self._shared(images, state.progress)
        total.backward()
        scale = self.recipe.rate(state.progress, state.step)
        if state.extended_at is not None:
            scale *= min(1, (state.step - state.extended_at + 1) / WARM_STEPS)
        for group, rate in zip(self._groups(), self.rates, strict=True):
            group["lr"] = rate * scale
        for optimizer in self.optimizers:
            optimizer.step()
            optimizer.zero_grad()
        state.losses.append(loss.detach())
        state.step += 1

    def _autocast(self) -> torch.autocast:
        return torch.autocast(self.team.device.type, torch.bfloat16, enabled=self.bfloat16)

    def _freeze(self) -> None:
        self._settle(SETTLING_BATCHES)
        self.team.share(self.model.buffers())
        self.state.frozen = True
        self.modes.train(frozen=True)

    @torch.no_grad()
    def _settle(self, batches: int) -> None:
        """Fits the BatchNorm statistics to the present weights, at the true payload."""
        if not self.recipe.settle or self.state.frozen:
            return
        unfrozen = min(self.state.progress, math.nextafter(self.recipe.freeze, 0))  # its batches are larger
        _, side, count = self.recipe.stage(unfrozen)
        random = np.random.default_rng([self.seed, self.state.step, 0, 2])
        draws = (random.integers(len(self.pairs), size=count).tolist() for _ in range(batches))
        self.modes.settle(self.pairs.batch(indices, side, random) for indices in draws)

    def _refit(self, deadline: float) -> None:
        _, height, width = self.pairs.least_shape
        count = self.state.step * REFIT_PIXELS // (min(height, REFIT_SIDE) * min(width, REFIT_SIDE))
        random = np.random.default_rng([self.seed, self.state.step, 0, 3])
        indices = takewhile(
            lambda _: time.monotonic() < deadline, random.permutation(len(self.pairs))[:count]
        )
        refit(self.model, (self.pairs.batch([i], REFIT_SIDE, random) for i in indices))

    def validate(self, deadline: float = math.inf) -> None:
        """The last one fits the last layer first, until the `deadline` on `time.monotonic`."""
        state = self.state
        assert self.validation is not None
        self._settle(SETTLING_BATCHES)
        if self._refits and state.progress >= 1:
            self._refit(deadline)
        scores = score(self.model, map(self.validation.whole, range(len(self.validation))))
        if not np.isfinite(scores).all():
            raise FloatingPointError(f"training diverged: the scores are not finite after step {state.step}")
        row = {"step": state.step, "minutes": state.seconds / 60, "train_loss": _mean(state.losses)}
        row |= {"validation_loss": metrics.cross_entropy(scores), **metrics.figures(scores)}
        if all(row["validation_loss"] < earlier["validation_loss"] for earlier in state.log):
            state.best = copy.deepcopy(self.model.module.state_dict())
        state.log.append(row)

    def _warm_up(self) -> float:
        """Runs every kind of pass once, so that no kernel compiles while anything is being timed.

        Gives the seconds that it took, and leaves the model as it was.
        """
        start, model, recipe = time.monotonic(), self.model, self.recipe
        weights = copy.deepcopy(model.state_dict())
        images = self.pairs.batch([0], recipe.stage(0).side, np.random.default_rng(0))
        for frozen in {recipe.freeze <= 0, recipe.freeze < 1}:  # its first mode and its last
            self.modes.train(frozen)
            with self._autocast():
                _, loss = self.objective(images, float(frozen))
            torch.autograd.grad(loss, [p for p in model.parameters() if p.requires_grad], allow_unused=True)
        self.modes.train(frozen=False)
        self._settle(1)
        self._try_validating()
        model.load_state_dict(weights)
        return self._clock() - start

    def _try_validating(self) -> float:
        """Scores a few pairs, and gives their share of all."""
        if self.validation is None:
            return 1.0
        sample = range(0, len(self.validation), max(1, len(self.validation) // 4))
        score(self.model, map(self.validation.whole, sample))
        return len(sample) / len(self.validation)

    def _clock(self) -> float:
        """The time, once the device has caught up."""
        torch.zeros((), device=self.team.device).item()
        return time.monotonic()

    def _validation_seconds(self) -> float:
        """An estimate, from a few pairs."""
        if self.validation is None:
            return 0.0
        start = time.monotonic()
        self._settle(1)
        middle, share = self._clock(), self._try_validating()
        return (middle - start) * SETTLING_BATCHES + (time.monotonic() - middle) / share

    @reusing_memory()
    def fit(self, budget: Budget, run: Run, callback: Callable[[dict[str, float]], object] | None) -> None:
        """Trains until the budget is spent, and leaves the best weights in the model."""
        state, team, most = self.state, self.team, self.recipe.validations
        origin, resumed_at = budget.started - state.seconds, state.progress
        if budget.seconds is None:
            assert budget.steps is not None
            validations = min(most, math.ceil(budget.epochs or (1 + budget.steps // 100)))
            end = deadline = math.inf
        else:
            origin += team.agree(max(0.0, self._warm_up() - WARM_UP_SHARE * budget.seconds))
            cost = team.agree(self._validation_seconds())
            validations = max(1, min(most, int(VALIDATION_SHARE * budget.seconds / cost)))
            deadline = origin + budget.seconds - 1.5 * cost - CLOSING_SECONDS
            end = deadline - self._refits * REFIT_SHARE * budget.seconds
        begin = saved_at = time.monotonic()

        with Bar(f"training {self.model.name}", team.leads) as bar:
            while state.progress < 1:
                before, step_start = state.progress, time.monotonic()
                self.step(self.draw())
                now = time.monotonic()
                state.seconds = now - origin
                if budget.steps is not None:
                    state.progress = state.step / budget.steps
                else:  # counts the next step in, so that it cannot overrun
                    used = (now - begin + now - step_start) / max(end - begin, 1e-9)
                    state.progress = team.agree(
                        1.0 if used >= 1 else max(before, resumed_at + (1 - resumed_at) * used)
                    )
                if int(state.progress * validations) > int(before * validations):
                    if team.leads:
                        self.validate(deadline)
                        run.save_log(state.log)
                        if callback is not None:
                            callback(dict(state.log[-1]))
                    state.losses = []
                if team.leads and now - saved_at > CHECKPOINT_SECONDS:
                    run.save_checkpoint(self.snapshot())
                    saved_at = now
                note = f", validation accuracy {state.log[-1]['accuracy']:.1%}" if state.log else ""
                bar.update(state.progress, f"step {state.step}{note}")
        if team.leads:
            self.model.module.load_state_dict(state.best)

    def snapshot(self) -> dict[str, Any]:
        optimizers = [optimizer.state_dict() for optimizer in self.optimizers]
        saved = {"model": self.model.module.state_dict(), "optimizers": optimizers, "state": vars(self.state)}
        return saved if self.objective.guide is None else saved | {"guide": self.objective.guide.state_dict()}

    def resume(self, run: Run, budget: float) -> None:
        """Goes on from the run's checkpoint, or from its finished weights, now with this budget."""
        if saved := run.checkpoint():
            self.model.module.load_state_dict(saved["model"])
            if self.objective.guide is not None and "guide" in saved:
                self.objective.guide.load_state_dict(saved["guide"])
            for optimizer, state in zip(
                self.optimizers, saved["optimizers"], strict=False
            ):  # the guide's is last
                optimizer.load_state_dict(state)
            self.state = State(**saved["state"])
            self.state.losses = [loss.to(self.team.device) for loss in self.state.losses]
        elif run.weights.exists():
            weights, card = contents(run.weights)
            self.model.module.load_state_dict(weights)
            steps, seconds = card["steps"], 60 * card["minutes"]
            self.state = State(steps, steps, 1.0, seconds, extended_at=steps, log=run.log(), best=weights)
        state = self.state
        state.progress *= (state.budget or run.budget() or budget) / budget
        state.budget, state.frozen = budget, state.frozen and state.progress >= self.recipe.freeze


def _mean(losses: Sequence[Tensor]) -> float:
    return torch.stack(list(losses)).mean().item()
