"""From a folder of covers to a trained detector."""

import contextlib
import copy
import dataclasses
import os
import time
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

import torch
from torch import nn

from .. import __version__
from ..data import splits
from ..data.images import named_as_image
from ..data.mixture import Mixture
from ..data.pairs import Pairs
from ..data.sources import Source, some
from ..files import StrPath, check_apart
from ..models import storage
from ..models.ensemble import Ensemble
from ..progress import console
from . import ensemble, recipes, sketches
from .corpus import Corpus, Decoded, agree_on_planes, contents
from .loop import Budget, Trainer
from .recipes import Recipe
from .runs import Run
from .settings import Settings
from .starting import Model, Start
from .team import Team, join

DEFAULT_MINUTES = 30
CHANCE_AUC = 0.55


def train(
    covers: StrPath | Source,
    out: StrPath,
    model: Model | None = None,
    *,
    algorithm: str | None = None,
    payload: float | None = None,
    stegos: StrPath | None = None,
    recipe: str | Recipe = "fast",
    minutes: float | None = None,
    steps: int | None = None,
    epochs: float | None = None,
    lr: float | None = None,
    batch: int | None = None,
    callback: Callable[[dict[str, float]], object] | None = None,
    init: Model | None = None,
    extra: Sequence[StrPath | Source] = (),
    extra_only: bool = False,
    sizes: Sequence[int] = (),
    mix: Sequence[tuple[str, float]] = (),
    vary: float = 0.0,
    trainable_filters: bool = False,
    split: splits.Given | None = None,
    split_seed: int = 0,
    seed: int = 0,
    check: bool = True,
    device: str | None = None,
    started: float | None = None,
) -> Any:
    """Trains a detector, writes it to `out`/model.safetensors and returns it.

    The same call resumes a run, and one with a larger budget extends it.

    Args:
        covers: a folder; or a `Source`, in place of `algorithm`, `payload` and `stegos` too.
        model: one of `models.NAMES`, by default that of `init` or "wang". Or a module, which is trained
            in place from the weights that it has; or "package.module:callable", which gives one.
            One of `features.NAMES` trains that rich model's ensemble.
        algorithm, payload: embed afresh each time a cover is drawn. Or give a folder of `stegos`.
        recipe: "fast", "long" or "tune"; a paper's, as "wang"; "paper", the model's own; or a `Recipe`.
        minutes, steps, epochs: the budget. By default 30 minutes for the first three, else 100 epochs.
        lr, batch: the learning rate and the pairs in a batch, in place of the recipe's.
        callback: gets the figures of each validation, a row of log.csv.
        init: weights to start from. Covers that they have seen stay out of the test split.
        extra: more folders of covers for training only; a `Source` for one with given stegos.
        extra_only: train on `extra` alone, so that `covers` only validate and test.
        sizes, mix, vary: train on several copies of each cover; see `data.mixture.Mixture`.
        split: ratios of train:validation:test, dealt by `split_seed` and not `seed`. Or lists of names
            as in split.json, or such a file.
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
        torch.manual_seed(int(seed) % 2**63)
        run = Run(out)
        if str(init) == "default" and (trainable_filters or "wang" in (model, run.record().get("model"))):
            init = "wang"  # which `default` was for the runs of format version 1
        start = Start.of(model, init, trainable_filters, source)
        plan = recipes.find(recipe, start.detector.name)
        if plan is recipes.TUNE and start.fresh:
            raise ValueError("the recipe tune needs trained weights to start from: give --init")
        if isinstance(start.detector, Ensemble):
            if team.size > 1:
                raise ValueError(f"an ensemble trains in one process; got {team.size}")
            if any((minutes, steps, epochs, lr, batch)):
                console.print("An ensemble stops by itself: a budget, lr and batch have no effect on it.")
            minutes = steps = epochs = lr = batch = None
        elif (minutes, steps, epochs) == (None, None, None):
            minutes, epochs = None if plan.epochs else DEFAULT_MINUTES, plan.epochs
        parts = splits.understood(plan.split if split is None else split, source.paths)
        again = run.record() if start.came_from(run.weights) else None
        settings = Settings(
            model=start.detector.name,
            options=start.detector.options,
            init=again.get("init") if again else start.digest(),
            design=again.get("design") if again else start.design(),
            stegos=str(source),
            extra=[str(each) for each in extras],
            recipe=plan.mark(start.detector.module),
            minutes=minutes,
            steps=steps,
            epochs=epochs,
            lr=lr,
            batch=batch,
            split=_digest(parts) if isinstance(parts, dict) else parts,
            split_seed=split_seed,
            seed=seed,
            extra_only=extra_only,
            mixture=Mixture(sizes, mix, vary) or None,
            processes=team.size,
        )
        with run.claimed() if team.leads else contextlib.nullcontext(), start.put_back():
            team.wait()  # the folder exists
            run.check(settings, storage.locate(init) if isinstance(init, str | os.PathLike) else None)
            decoded = _read(run, [source, *extras], team)
            if not run.has_spent(settings.budget):
                for each in decoded if check else ():
                    each.check_stegos(warn=team.leads)
                corpus = _deal(run, settings, decoded, start, parts, team)
                if isinstance(corpus.network, Ensemble):
                    _fit_ensemble(run, corpus.network, corpus, started)
                else:
                    trainer, card = _begin(run, corpus, start, plan, team)
                    trainer.fit(_budget(settings, trainer, started), run, callback)
                    if team.leads:
                        _finish(run, trainer, card, source)
            elif team.leads:
                run.describe(settings, contents(decoded))
            team.wait()
            trained = start.result(run.weights)
    return (model if isinstance(model, nn.Module) else trained).eval()


def _digest(parts: splits.Parts) -> str:
    return f"lists {sketches.digest(parts)}"


def _read(run: Run, sources: Sequence[Source], team: Team) -> list[Decoded]:
    first_format = run.record().get("version") == 1
    decoded = [Decoded(_by_extension(s) if first_format else s, run.folder, team.leads) for s in sources]
    run.check(contents(decoded))
    return decoded


def _deal(
    run: Run,
    settings: Settings,
    sources: Sequence[Decoded],
    start: Start,
    given: Sequence[float] | splits.Parts,
    team: Team,
) -> Corpus:
    network = start.network(agree_on_planes(sources))
    corpus = Corpus(sources, settings, network, by_hash=run.record().get("version") == 1)
    saved = None if isinstance(given, dict) else run.split(sources[0].paths)
    corpus.deal(saved or corpus.split(given))
    if (count := len(corpus.training)) < team.size:
        raise ValueError(f"{count} training cover(s) are too few for {team.size} process(es)")
    if corpus.withheld and team.leads:
        console.print(f"Not training on what looks like a copy of a held-out cover: {some(corpus.withheld)}")
    return corpus


def _describe(run: Run, corpus: Corpus) -> None:
    run.describe(corpus.settings, contents(corpus.sources))
    run.save_split(corpus.parts)


def _fit_ensemble(run: Run, untrained: Ensemble, corpus: Corpus, started: float) -> None:
    model = ensemble.fit(untrained, corpus, _card(corpus.settings, corpus, 1), corpus.settings.seed)
    model.card |= {"recipe": None, "minutes": round((time.monotonic() - started) / 60, 2)}
    _describe(run, corpus)
    storage.save(model, run.weights)


def _begin(
    run: Run, corpus: Corpus, start: Start, plan: Recipe, team: Team
) -> tuple[Trainer, dict[str, Any]]:
    """Begins or resumes the run. Gives its trainer, and the card that it will earn."""
    network, settings = corpus.network, corpus.settings
    pairs = Pairs(corpus.training[team.rank :: team.size], run.folder, progress=team.leads)
    validation = Pairs(corpus.validation, run.folder, fresh=False) if team.leads else None
    if start.is_trained:  # then it needs no easy start
        plan = dataclasses.replace(plan, boost=lambda progress: 1.0)
    elif start.fresh and plan.quick_start:
        network.quick_start()
    plan = plan.on(team.device).fitted(network, *pairs.least_shape)
    if settings.batch is not None:
        plan = plan.batched(int(settings.batch))
    trainer = Trainer(network, plan, pairs, validation, team, settings.seed, settings.lr)
    trainer.resume(run, settings.budget)
    extended = run.weights.exists()
    card = storage.contents(run.weights)[1] if extended else _card(settings, corpus, pairs.planes)

    team.wait()  # everyone has looked at the folder
    if team.leads:
        if trainer.state.step:  # first, since it tells how much of which budget is spent
            run.save_checkpoint(trainer.snapshot())
        _describe(run, corpus)
    return trainer, card


def _budget(settings: Settings, trainer: Trainer, started: float) -> Budget:
    if settings.epochs is None:
        return Budget(started, settings.minutes and settings.minutes * 60, settings.steps)
    steps = trainer.team.agree(trainer.recipe.steps(settings.epochs * len(trainer.pairs)))
    return Budget(started, None, int(steps), settings.epochs)


def _by_extension(source: Source) -> Source:
    """With only the files that a run of format version 1 took."""
    source = copy.copy(source)
    source.paths = {
        name: path for name, path in source.paths.items() if named_as_image(path) and path.is_file()
    }
    return source


def _card(settings: Settings, corpus: Corpus, planes: int) -> dict[str, Any]:
    """What is known before training."""
    data, *extra = (Path(each.covers).resolve().name for each in corpus.sources)
    facts = {
        "stegfast": __version__,
        "data": data,
        "extra": extra,
        "stegos": settings.stegos,
        "mixture": dataclasses.asdict(settings)["mixture"],
        "recipe": settings.recipe,
    }
    kept = (*facts, "steps", "minutes", "validation", "init", "credit")
    earlier = {key: fact for key, fact in corpus.network.card.items() if key in kept}
    jpeg = all(cover.source.is_jpeg_pair(cover.name) for cover in corpus.covers)
    return facts | {"planes": planes, "jpeg": jpeg, "init": earlier or None} | corpus.seen


def _finish(run: Run, trainer: Trainer, card: Mapping[str, Any], source: Source) -> None:
    log = trainer.state.log
    best = min(log, key=lambda row: row["validation_loss"])
    trainer.model.card.clear()
    trainer.model.card.update(
        card,
        frozen=trainer.modes.marked,
        steps=log[-1]["step"],
        minutes=round(log[-1]["minutes"], 2),
        validation={key: figure for key, figure in best.items() if key != "minutes"},
    )
    storage.save(trainer.model, run.weights)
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
        return "A plain recipe can take thousands of steps to leave a loss of 0.69: try --recipe fast."
    if state.step < 200:
        return f"{state.step} steps are too few: raise --minutes or --steps."
    if source.stegos is not None:
        return "The pairs may be faulty or their payload low: run `stegfast check` to see their change rate."
    return (
        f"{source} may be too faint to learn from scratch: train at a higher payload, then pass it as --init."
    )
