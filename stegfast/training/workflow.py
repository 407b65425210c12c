"""From a folder of covers to a trained detector."""

import hashlib
import math
import time
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import torch

from .. import __version__, models
from ..data import audit, splits
from ..data.embedding import fingerprint
from ..data.pairs import Pairs
from ..data.sources import Source, naming, some
from ..files import StrPath
from ..models import Network
from ..models.storage import load, save
from ..progress import console, in_threads
from . import recipes
from .loop import Budget, Trainer
from .runs import Run
from .team import Team, join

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
        recipe: "fast", or "paper" for the model's own paper's, or "wang" or "croix" for that paper's.
        minutes, steps: the budget. By default 30 minutes for "fast", and 100 epochs for the others.
        init: weights to start from. Covers that they have seen stay out of the test split.
        extra: more folders of covers for training only; a `Source` for one with given stegos.
        extra_only: train on `extra` alone, so that `covers` only validate and test.
        split: train:validation:test, in place of the recipe's. It depends on `split_seed`, not `seed`.
        check: refuse given stegos in which `stegfast check` finds that keys were reused.
        started: when the `minutes` began, on `time.monotonic`; by default, now.
    """
    started = time.monotonic() if started is None else started
    source = Source(covers, stegos, algorithm, payload)
    extras = [e if isinstance(e, Source) else Source(e, None, algorithm, payload) for e in extra]
    _check_budget(minutes, steps, seed)
    if extra_only and not extras:
        raise ValueError("extra_only needs an extra folder to train on")

    with join(device) as team, torch.random.fork_rng([team.device] if team.device.type == "cuda" else []):
        torch.manual_seed(seed)
        network = _network(model, init, trainable_filters)
        plan, run = recipes.find(recipe, network.name), Run(out)
        if minutes is None and steps is None and plan.epochs is None:
            minutes = 30
        settings = {
            "model": network.name,
            "options": network.options,
            "init": init and hashlib.sha256(Path(init).read_bytes()).hexdigest()[:16],
            "stegos": str(source),
            "recipe": plan.name,
            "minutes": minutes,
            "steps": steps,
            "split": split or plan.split,
            "split_seed": split_seed,
            "seed": seed,
            "extra_only": extra_only,
            "processes": team.size,
        }
        run.check(settings)
        prints, *extra_prints = (_survey(each, network, check, team) for each in (source, *extras))
        everything = repr([sorted(each.items()) for each in (prints, *extra_prints)])
        settings["covers"] = hashlib.sha256(everything.encode()).hexdigest()[:16]
        run.check(settings)
        if run.weights.exists():
            return load(run.weights)

        seen = {key: set(network.card.get(key, ())) for key in ("trained_on", "validated_on")}
        parts = splits.split(prints, split or plan.split, split_seed, **seen)
        held_out = {prints[name] for name in parts["validation"] + parts["test"]}
        pool = [(source, name, prints[name]) for name in parts["train"] if not extra_only]
        for each, names in zip(extras, extra_prints, strict=True):
            pool += [(each, name, print_) for name, print_ in names.items() if print_ not in held_out]
        if len(pool) < team.size:
            raise ValueError(f"{len(pool)} training cover(s) are too few for {team.size} process(es)")
        if minutes is None and steps is None and plan.epochs is not None:
            steps = math.ceil(plan.epochs * len(pool) / (plan.batch(0, None)[1] * team.size))

        team.wait()  # everyone has looked at the folder
        run.folder.mkdir(parents=True, exist_ok=True)
        pairs = Pairs([entry[:2] for entry in pool[team.rank :: team.size]], run.folder, progress=team.leads)
        validation = None
        if team.leads:
            validation = Pairs([(source, name) for name in parts["validation"]], run.folder, fresh=False)
            run.start(settings, parts)
        trainer = Trainer(network, plan, pairs, validation, team, seed)
        trainer.fit(Budget(started, minutes and minutes * 60, steps), run)

        if team.leads:
            seen["trained_on"] |= {entry[2] for entry in pool}
            seen["validated_on"] |= {prints[name] for name in parts["validation"]}
            network.card = _card(source, plan.name, trainer.state.log) | {
                k: sorted(v) for k, v in seen.items()
            }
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


def _survey(source: Source, network: Network, check: bool, team: Team) -> dict[str, str]:
    """Each cover's fingerprint. Bad data fails here, before any training."""

    def read(name: str) -> str:
        cover = source.cover(name)
        with naming(source.paths[name]):
            network.check_size(*cover.shape)
        return fingerprint(cover)

    if source.stegos is not None and check:
        faults = audit.check(source.covers, source.stegos).faults
        if names := faults.get(audit.KEY_REUSE):
            raise ValueError(
                f"the stegos in {source.stegos} share an embedding key ({some(names)}), so a network would "
                "learn the key and score falsely well; embed again, or pass --no-check"
            )
        if (names := faults.get(audit.LARGE_CHANGES)) and team.leads:
            console.print(
                f"Some pairs differ by more than ±1, as after resizing or a wrong pairing: {some(names)}"
            )
    names = list(source.paths)
    return dict(zip(names, in_threads(read, names, "reading covers", team.leads), strict=True))


def _card(source: Source, recipe: str, log: Sequence[Mapping[str, float]]) -> dict[str, Any]:
    return {
        "stegfast": __version__,
        "data": Path(source.covers).resolve().name,
        "stegos": str(source),
        "recipe": recipe,
        "steps": log[-1]["step"],
        "minutes": round(log[-1]["minutes"], 2),
        "validation": {
            k: v for k, v in min(log, key=lambda row: row["validation_loss"]).items() if k != "minutes"
        },
    }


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
