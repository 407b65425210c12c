"""From a folder of covers to a trained detector."""

import contextlib
import copy
import dataclasses
import math
import time
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import torch

from .. import __version__, models
from ..data.images import named_as_image
from ..data.mixture import Mixture
from ..data.pairs import Pairs
from ..data.sources import Source
from ..files import StrPath, check_apart
from ..models import Detector
from ..models.storage import digest, load, locate, save
from ..progress import console
from . import recipes
from .corpus import Corpus, Decoded, contents
from .loop import Budget, Trainer
from .runs import Run
from .settings import Settings
from .team import Team, join

CHANCE_AUC = 0.55


def train(
    covers: StrPath | Source,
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
) -> Detector:
    """Trains a detector, writes it to `out`/model.safetensors and returns it. The same call resumes a run.

    Args:
        covers: a folder; or a `Source`, in place of `algorithm`, `payload` and `stegos` too.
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
    if isinstance(covers, Source) and (stegos, algorithm, payload) != (None, None, None):
        raise ValueError("a Source has its own stegos, algorithm and payload; give none beside it")
    source = covers if isinstance(covers, Source) else Source(covers, stegos, algorithm, payload)
    extras = [
        e if isinstance(e, Source) else Source(e, None, source.algorithm, source.payload) for e in extra
    ]
    check_apart([out], [path for each in (source, *extras) for path in each.inputs()])

    with join(device) as team, torch.random.fork_rng([team.device] if team.device.type == "cuda" else []):
        torch.manual_seed(seed % 2**63)
        start = None if init is None else load(init)
        network = _network(model, start, trainable_filters)
        plan = _plan(recipe, network, fresh=start is None)
        settings = Settings(
            model=network.name,
            options=network.options,
            init=None if start is None else digest(start),
            stegos=str(source),
            extra=[str(each) for each in extras],
            recipe=plan.name,
            minutes=30 if minutes is None and steps is None and plan.epochs is None else minutes,
            steps=steps,
            split=split or plan.split,
            split_seed=split_seed,
            seed=seed,
            extra_only=extra_only,
            mixture=Mixture(sizes, mix, vary) or None,
            processes=team.size,
        )
        run = Run(out)
        with run.claimed() if team.leads else contextlib.nullcontext():
            team.wait()  # the folder exists
            run.check(settings, None if init is None else locate(init))
            if prepared := _prepare(run, settings, [source, *extras], network, plan, team, check):
                trainer, steps = prepared
                trainer.fit(Budget(started, settings.minutes and settings.minutes * 60, steps), run)
                if team.leads:
                    _finish(run, trainer, source)
            team.wait()
            return load(run.weights) if run.weights.exists() else network.eval()


def _prepare(
    run: Run,
    settings: Settings,
    sources: Sequence[Source],
    network: Detector,
    plan: recipes.Recipe,
    team: Team,
    check: bool,
) -> tuple[Trainer, int | None] | None:
    """Reads the images and begins the run. Gives its trainer and number of steps, unless it has finished."""
    first_format = run.record().get("version") == 1
    decoded = [Decoded(_by_extension(s) if first_format else s, run.folder, team.leads) for s in sources]
    run.check(read := contents(decoded))
    if run.weights.exists():
        if team.leads:
            run.describe(settings, read)
        return None
    for each in decoded if check else ():
        each.check_stegos(warn=team.leads)
    corpus = Corpus(decoded, settings, network, by_hash=first_format)
    corpus.deal(parts := run.split(decoded[0].paths) or corpus.split())
    if (count := len(corpus.training)) < team.size:
        raise ValueError(f"{count} training cover(s) are too few for {team.size} process(es)")

    team.wait()  # everyone has looked at the folder
    pairs = Pairs(corpus.training[team.rank :: team.size], run.folder, progress=team.leads)
    validation = None
    if team.leads:
        validation = Pairs(corpus.validation, run.folder, fresh=False)
        run.describe(settings, read)
        run.save_split(parts)
    network.card = _card(settings, sources, network.card) | corpus.seen
    steps = settings.steps
    if settings.minutes is None and steps is None and plan.epochs is not None:
        steps = math.ceil(plan.epochs * count / (plan.batch(0, None)[1] * team.size))
    return Trainer(network, plan, pairs, validation, team, settings.seed), steps


def _by_extension(source: Source) -> Source:
    """With only the files that a run of format version 1 took."""
    source = copy.copy(source)
    source.paths = {
        name: path for name, path in source.paths.items() if named_as_image(path) and path.is_file()
    }
    return source


def _plan(recipe: str, network: Detector, fresh: bool) -> recipes.Recipe:
    """The recipe, once it has started a `fresh` network. Trained weights need no easy start."""
    plan = recipes.find(recipe, network.name)
    if not fresh:
        return dataclasses.replace(plan, boost=lambda progress: 1.0)
    if plan is recipes.TUNE:
        raise ValueError("the recipe tune needs trained weights to start from: give --init")
    plan.start(network)
    return plan


def _network(name: str | None, start: Detector | None, trainable_filters: bool) -> Detector:
    name = name or (start.name if start else "wang")
    if start is not None and start.name != name:
        raise ValueError(f"the starting weights are of a {start.name} network, not {name}")
    if trainable_filters and not name.startswith("wang"):
        raise ValueError(f"only the Wang-Nets have optionally trainable filters; got {name!r}")
    network = models.create(
        name, **(start.options if start else {}) | ({"trainable": True} if trainable_filters else {})
    )
    if start is not None:
        network.load_state_dict(start.state_dict(), strict=False)  # filters that were fixed have no state
        network.card = start.card
    return network


def _card(settings: Settings, sources: Sequence[Source], earlier: Mapping[str, Any]) -> dict[str, Any]:
    """What is known before training. `earlier` is the card of the starting weights."""
    data, *extra = (Path(each.covers).resolve().name for each in sources)
    facts = {
        "stegfast": __version__,
        "data": data,
        "extra": extra,
        "stegos": settings.stegos,
        "mixture": dataclasses.asdict(settings)["mixture"],
        "recipe": settings.recipe,
    }
    kept = (*facts, "steps", "minutes", "validation", "init", "credit")
    return facts | {"init": {key: fact for key, fact in earlier.items() if key in kept} or None}


def _finish(run: Run, trainer: Trainer, source: Source) -> None:
    log = trainer.state.log
    best = min(log, key=lambda row: row["validation_loss"])
    trainer.model.card |= {
        "steps": log[-1]["step"],
        "minutes": round(log[-1]["minutes"], 2),
        "validation": {key: figure for key, figure in best.items() if key != "minutes"},
    }
    save(trainer.model, run.weights)
    run.drop_checkpoint()
    if max(row["auc"] for row in log) < CHANCE_AUC:
        console.print(f"Validation AUC stayed at chance. {_likely_cause(source, trainer.recipe, trainer)}")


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
