"""The training loop."""

import copy
import dataclasses
import math
import time
from collections.abc import Sequence
from functools import lru_cache
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from .. import backends
from ..data.pairs import Pairs
from ..kernels import cpu
from ..models import Detector
from ..progress import Bar
from . import metrics
from .evaluation import score
from .recipes import Recipe, growth
from .runs import Run
from .team import Team

CHECKPOINT_SECONDS = 20
VALIDATIONS = 10
VALIDATION_SHARE = 0.03  # of a time budget, at most
WARM_UP_SHARE = 0.25  # and of compiling: the rest is off the clock, or it could leave no time to train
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
    losses: list[Tensor] = dataclasses.field(default_factory=list)  # since the last validation
    log: list[dict[str, float]] = dataclasses.field(default_factory=list)
    best: dict[str, Tensor] = dataclasses.field(default_factory=dict)  # by validation loss


@dataclasses.dataclass
class Budget:
    started: float  # on time.monotonic
    seconds: float | None = None
    steps: int | None = None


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
        self, model: Detector, recipe: Recipe, pairs: Pairs, validation: Pairs | None, team: Team, seed: int
    ) -> None:
        self.model, self.recipe, self.team = (
            model.to(team.device).train(),
            recipe.grown(growth(team.device)),
            team,
        )
        self.pairs, self.validation, self.seed = pairs, validation, seed
        pairs.draw_on(team.device)
        self.optimizers = recipe.optimizers(model)
        self.rates = [optimizer.param_groups[0]["lr"] for optimizer in self.optimizers]
        self.state = State()
        self.bfloat16 = recipe.bfloat16 and _gains_by_autocast(team.device)
        self.forward = team.wrap(model)
        for module in model.modules():
            if isinstance(module, nn.Dropout2d) and not recipe.dropout:
                module.p = 0.0

    def draw(self) -> Tensor:
        state = self.state
        side, count = self.recipe.batch(state.progress, self.model.fixed_size)
        places = (divmod(state.drawn + i, len(self.pairs)) for i in range(count))
        indices = [_shuffled(len(self.pairs), self.seed, epoch)[i] for epoch, i in places]
        state.drawn += count
        random = np.random.default_rng([self.seed, state.step, self.team.rank, 1])
        if self.recipe.dropout:
            torch.manual_seed(random.integers(2**63))
        return self.pairs.batch(indices, side, random, self.recipe.boost(state.progress))

    def step(self, images: Tensor) -> None:
        """`images` is n covers and then their n stegos."""
        state = self.state
        if state.progress >= self.recipe.freeze and self.model.training:
            self._freeze()
        loss = self._loss(self.forward, images)
        loss.backward()
        for optimizer, rate in zip(self.optimizers, self.rates, strict=True):
            optimizer.param_groups[0]["lr"] = rate * self.recipe.rate(state.progress, state.step)
            optimizer.step()
            optimizer.zero_grad()
        state.losses.append(loss.detach())
        state.step += 1

    def _loss(self, network: nn.Module, images: Tensor) -> Tensor:
        labels = torch.arange(len(images), device=images.device) // (len(images) // 2)
        with torch.autocast(images.device.type, torch.bfloat16, enabled=self.bfloat16):
            return F.cross_entropy(network(images), labels)

    def _freeze(self) -> None:
        self._settle(SETTLING_BATCHES)
        self.team.share(self.model.buffers())
        self.state.frozen = True
        self.model.eval()

    @torch.no_grad()
    def _settle(self, batches: int) -> None:
        """Fits the BatchNorm statistics to the present weights, at the true payload."""
        norms = {m: m.momentum for m in self.model.modules() if isinstance(m, nn.BatchNorm2d)}
        if not norms or not self.recipe.settle or self.state.frozen:
            return
        unfrozen = min(self.state.progress, math.nextafter(self.recipe.freeze, 0))  # its batches are larger
        side, count = self.recipe.batch(unfrozen, self.model.fixed_size)
        random = np.random.default_rng([self.seed, self.state.step, 0, 2])
        for batch in range(batches):
            for norm in norms:
                norm.momentum = 1 / (batch + 1)
            indices = random.integers(len(self.pairs), size=count).tolist()
            self.model(self.pairs.batch(indices, side, random))
        for norm, momentum in norms.items():
            norm.momentum = momentum

    def validate(self) -> None:
        state = self.state
        assert self.validation is not None
        self._settle(SETTLING_BATCHES)
        scores = score(self.model, map(self.validation.whole, range(len(self.validation))))
        if not np.isfinite(scores).all():
            raise FloatingPointError(f"training diverged: the scores are not finite after step {state.step}")
        row = {"step": state.step, "minutes": state.seconds / 60, "train_loss": _mean(state.losses)}
        row |= {"validation_loss": metrics.cross_entropy(scores), **metrics.figures(scores)}
        if all(row["validation_loss"] < earlier["validation_loss"] for earlier in state.log):
            state.best = copy.deepcopy(self.model.state_dict())
        state.log.append(row)

    def _warm_up(self) -> float:
        """Runs every kind of pass once, so that no kernel compiles while anything is being timed.

        Gives the seconds that it took, and leaves the model as it was.
        """
        start, model, recipe = time.monotonic(), self.model, self.recipe
        weights = copy.deepcopy(model.state_dict())
        images = self.pairs.batch([0], recipe.batch(0, model.fixed_size)[0], np.random.default_rng(0))
        for training in {recipe.freeze > 0, recipe.freeze >= 1}:  # its first mode and its last
            loss = self._loss(model.train(training), images)
            torch.autograd.grad(loss, [p for p in model.parameters() if p.requires_grad], allow_unused=True)
        model.train()
        self._settle(1)
        if self.validation is not None:
            score(model, [self.validation.whole(0)])
        model.load_state_dict(weights)
        return self._clock() - start

    def _clock(self) -> float:
        """The time, once the device has caught up."""
        torch.zeros((), device=self.team.device).item()
        return time.monotonic()

    def _validation_seconds(self) -> float:
        """An estimate, from a few pairs."""
        if self.validation is None:
            return 0.0
        sample = range(0, len(self.validation), max(1, len(self.validation) // 4))
        start = time.monotonic()
        self._settle(1)
        middle = self._clock()
        score(self.model, map(self.validation.whole, sample))
        each_pair = (time.monotonic() - middle) / len(sample)
        return (middle - start) * SETTLING_BATCHES + each_pair * len(self.validation)

    def fit(self, budget: Budget, run: Run) -> None:
        """Trains from the run's checkpoint, if it has one, until the budget is spent."""
        if saved := run.checkpoint():
            self._restore(saved)
        state, team = self.state, self.team
        origin, resumed_at = budget.started - state.seconds, state.progress
        if budget.seconds is None:
            assert budget.steps is not None
            validations, end = min(VALIDATIONS, 1 + budget.steps // 100), 0.0
        else:
            origin += team.agree(max(0.0, self._warm_up() - WARM_UP_SHARE * budget.seconds))
            cost = team.agree(self._validation_seconds())
            validations = max(1, min(VALIDATIONS, int(VALIDATION_SHARE * budget.seconds / cost)))
            end = origin + budget.seconds - 1.5 * cost - CLOSING_SECONDS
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
                        self.validate()
                        run.save_log(state.log)
                    state.losses = []
                if team.leads and now - saved_at > CHECKPOINT_SECONDS:
                    run.save_checkpoint(self._snapshot())
                    saved_at = now
                note = f", validation accuracy {state.log[-1]['accuracy']:.1%}" if state.log else ""
                bar.update(state.progress, f"step {state.step}{note}")
        if team.leads:
            self.model.load_state_dict(state.best)

    def _snapshot(self) -> dict[str, Any]:
        optimizers = [optimizer.state_dict() for optimizer in self.optimizers]
        return {"model": self.model.state_dict(), "optimizers": optimizers, "state": vars(self.state)}

    def _restore(self, saved: dict[str, Any]) -> None:
        self.model.load_state_dict(saved["model"])
        for optimizer, state in zip(self.optimizers, saved["optimizers"], strict=True):
            optimizer.load_state_dict(state)
        self.state = State(**saved["state"])
        self.state.losses = [loss.to(self.team.device) for loss in self.state.losses]


def _mean(losses: Sequence[Tensor]) -> float:
    return torch.stack(list(losses)).mean().item()
