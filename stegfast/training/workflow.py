"""From a folder of covers to a trained detector."""

import dataclasses
import math
import time
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import torch

from .. import __version__, models
from ..data.mixture import Mixture
from ..data.pairs import Pairs
from ..data.sources import Source
from ..files import StrPath, check_apart, sha256
from ..models import Network
from ..models.storage import load, locate, save
from ..progress import console
from . import recipes
from .corpus import Corpus, check_stegos
from .loop import Budget, Trainer
from .runs import Run
from .team import join

CHANCE_AUC = 0.55


def train(
    covers: StrPath,
    out: StrPath,
    model: str | None = None,
    *,
    algorithm: str | None = None,
    payload: float | None = None,
    stegos: StrPath | None = None,
    recipe: str = "fast",
    minutes: float | None = None,
    steps: int | None = None,
    init: StrPath | None = None,
    extra: Sequence[StrPath | Source] = (),
    extra_only: bool = False,
    sizes: Sequence[int] = (),
    mix: Sequence[tuple[str, float]] = (),
    vary: float = 0.0,
    trainable_filters: bool = False,
    split: Sequence[float] | None = None,
    split_seed: int = 0,
    seed: int = 0,
    check: bool = True,
    device: str | None = None,
    started: float | None = None,
) -> Network:
    """Trains a detector, writes it to `out`/model.safetensors and returns it. The same call resumes a run.

    Args:
        model: one of `models.NAMES`; by default that of `init`, or "wang".
        algorithm, payload: embed afresh each time a cover is drawn. Or give a folder of `stegos`.
        recipe: "fast", "long" or "tune"; "wang" or "croix" for that paper's; "paper" for the model's own.
        minutes, steps: the budget. By default 30 minutes for the first three, and 100 epochs for the others.
        init: weights to start from. Covers that they have seen stay out of the test split.
        extra: more folders of covers for training only; a `Source` for one with given stegos.
        extra_only: train on `extra` alone, so that `covers` only validate and test.
        sizes, mix, vary: train on several copies of each cover; see `data.mixture.Mixture`.
        split: train:validation:test, in place of the recipe's. It depends on `split_seed`, not `seed`.
        check: refuse given stegos in which `stegfast check` finds that keys were reused.
        started: when the `minutes` began, on `time.monotonic`; by default, now.
    """
    started = time.monotonic() if started is None else started
    source = Source(covers, stegos, algorithm, payload)
    extras = [e if isinstance(e, Source) else Source(e, None, algorithm, payload) for e in extra]
    mixture = Mixture(sizes, mix, vary)
    _check_budget(minutes, steps, seed)
    if extra_only and not extras:
        raise ValueError("extra_only needs an extra folder to train on")
    check_apart([out], [path for each in (source, *extras) for path in each.inputs()])

    with join(device) as team, torch.random.fork_rng([team.device] if team.device.type == "cuda" else []):
        torch.manual_seed(seed)
        network = _network(model, init, trainable_filters)
        plan, run = recipes.find(recipe, network.name), Run(out)
        if init is None and plan is recipes.TUNE:
            raise ValueError("the recipe tune needs trained weights to start from: give --init")
        if init is None:
            plan.start(network)
        else:  # trained weights need no easy start
            plan = dataclasses.replace(plan, boost=lambda progress: 1.0)
        if minutes is None and steps is None and plan.epochs is None:
            minutes = 30
        settings = {
            "model": network.name,
            "options": network.options,
            "init": init and sha256(locate(init))[:16],
            "stegos": str(source),
            "recipe": plan.name,
            "minutes": minutes,
            "steps": steps,
            "split": split or plan.split,
            "split_seed": split_seed,
            "seed": seed,
            "extra_only": extra_only,
            "mixture": mixture.settings(),
            "processes": team.size,
        }
        run.check(settings)
        for each in (source, *extras) if check else ():
            check_stegos(each, warn=team.leads)
        corpus = Corpus(source, extras, mixture, network, progress=team.leads)
        settings["covers"] = corpus.digest()
        run.check(settings)
        if run.weights.exists():
            return load(run.weights)

        corpus.deal(split or plan.split, split_seed, extra_only)
        if (count := len(corpus.training)) < team.size:
            raise ValueError(f"{count} training cover(s) are too few for {team.size} process(es)")
        if minutes is None and steps is None and plan.epochs is not None:
            steps = math.ceil(plan.epochs * count / (plan.batch(0, None)[1] * team.size))

        team.wait()  # everyone has looked at the folder
        run.folder.mkdir(parents=True, exist_ok=True)
        pairs = Pairs(corpus.training[team.rank :: team.size], run.folder, progress=team.leads)
        validation = None
        if team.leads:
            validation = Pairs(corpus.validation, run.folder, fresh=False)
            run.start(settings, corpus.parts)
        trainer = Trainer(network, plan, pairs, validation, team, seed)
        trainer.fit(Budget(started, minutes and minutes * 60, steps), run)

        if team.leads:
            network.card = _card(corpus, plan.name, trainer.state.log)
            save(network, run.weights)
            run.drop_checkpoint()
            if max(row["auc"] for row in trainer.state.log) < CHANCE_AUC:
                console.print(f"Validation AUC stayed at chance. {_likely_cause(source, plan, trainer)}")
        team.wait()
        return load(run.weights) if run.weights.exists() else network.eval()


def _check_budget(minutes: float | None, steps: int | None, seed: int) -> None:
    if minutes is not None and steps is not None:
        raise ValueError("give minutes or steps, not both")
    for name, value in (("minutes", minutes), ("steps", steps)):
        if value is not None and not 0 < value < math.inf:
            raise ValueError(f"{name} must be over zero and finite; got {value}")
    if not 0 <= seed < 2**63:
        raise ValueError(f"seed must be from 0 to 2^63 - 1; got {seed}")


def _network(name: str | None, init: StrPath | None, trainable_filters: bool) -> Network:
    start = None if init is None else load(init)
    name = name or (start.name if start else "wang")
    if start is not None and start.name != name:
        raise ValueError(f"{init} holds a {start.name} network, not {name}")
    if trainable_filters and not name.startswith("wang"):
        raise ValueError(f"only the Wang-Nets have optionally trainable filters; got {name!r}")
    network = models.create(
        name, **(start.options if start else {}) | ({"trainable": True} if trainable_filters else {})
    )
    if start is not None:
        network.load_state_dict(start.state_dict(), strict=False)  # filters that were fixed have no state
        network.card = start.card
    return network


def _card(corpus: Corpus, recipe: str, log: Sequence[Mapping[str, float]]) -> dict[str, Any]:
    facts = {
        "stegfast": __version__,
        "data": Path(corpus.source.covers).resolve().name,
        "extra": [Path(each.covers).resolve().name for each in corpus.extras],
        "stegos": str(corpus.source),
        "mixture": corpus.mixture.settings(),
        "recipe": recipe,
        "steps": log[-1]["step"],
        "minutes": round(log[-1]["minutes"], 2),
        "validation": {
            k: v for k, v in min(log, key=lambda row: row["validation_loss"]).items() if k != "minutes"
        },
    }
    earlier = {key: fact for key, fact in corpus.network.card.items() if key in (*facts, "init", "credit")}
    return facts | {"init": earlier or None} | corpus.seen


def _likely_cause(source: Source, plan: recipes.Recipe, trainer: Trainer) -> str:
    state = trainer.state
    if state.log[-1]["train_loss"] < 0.6 and state.step >= 200:
        return (
            f"The training loss fell, so the network has memorised its {len(trainer.pairs)} covers: add more."
        )
    if plan.epochs is not None:
        return "The papers' recipes can take thousands of steps to leave a loss of 0.69: try --recipe fast."
    if state.step < 200:
        return f"{state.step} steps are too few: raise --minutes or --steps."
    if source.stegos is not None:
        return "The pairs may be faulty or their payload low: run `stegfast check` to see their change rate."
    return (
        f"{source} may be too faint to learn from scratch: train at a higher payload, then pass it as --init."
    )
