"""The commands that train and measure detectors."""

import json
import os
import re
import time
from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from .. import features, files, models
from ..models.foreign import is_import_path
from ..models.storage import locate
from .options import (
    WEIGHTS,
    Algorithm,
    Covers,
    Device,
    Into,
    Json,
    Minutes,
    Overwrite,
    Payload,
    Recipe,
    Sizes,
    Stegos,
    Steps,
    opened,
    parse_sizes,
)


def _embedding(text: str) -> tuple[str, float]:
    if not (parts := re.fullmatch(r"(.+):(\d*\.?\d+)", text)):
        raise ValueError(f"--mix takes an algorithm and a payload, such as wow:0.2; got {text!r}")
    return parts[1], float(parts[2])


def train(
    covers: Covers,
    out: Annotated[Path, Option(help="The run's folder. Repeat the command to resume.")],
    model: Annotated[
        str | None,
        Option(
            help=f"{', '.join(models.NAMES + features.NAMES)}; or package.module:callable, "
            "which builds your own. By default wang."
        ),
    ] = None,
    algorithm: Algorithm = None,
    payload: Payload = None,
    stegos: Stegos = None,
    recipe: Recipe = "fast",
    minutes: Minutes = None,
    steps: Steps = None,
    epochs: Annotated[float | None, Option(help="Or how often each training cover is drawn.")] = None,
    lr: Annotated[float | None, Option(help="The learning rate, in place of the recipe's.")] = None,
    batch: Annotated[int | None, Option(help="Pairs in a batch, in place of the recipe's.")] = None,
    init: Annotated[str | None, Option(help=f"Where to start. {WEIGHTS}")] = None,
    extra: Annotated[list[Path] | None, Option(help="More covers, for training only. Repeatable.")] = None,
    extra_stegos: Annotated[list[Path] | None, Option(help="Given stegos for each --extra.")] = None,
    extra_only: Annotated[bool, Option("--extra-only", help="COVERS only validate and test.")] = False,
    sizes: Sizes = None,
    mix: Annotated[
        list[str] | None, Option(help="Another embedding to train on, such as wow:0.2. Repeatable.")
    ] = None,
    vary: Annotated[float, Option(help="The share of resized copies that also get a random edit.")] = 0.0,
    trainable_filters: Annotated[
        bool, Option("--trainable-filters", help="Train Wang-Net's filters.")
    ] = False,
    split: Annotated[
        str | None, Option(help="train:validation:test, such as 8:1:1; or a file like a run's split.json.")
    ] = None,
    split_seed: int = 0,
    seed: int = 0,
    check: Annotated[bool, Option(help="Refuse given stegos that share a key.")] = True,
    device: Device = None,
) -> None:
    """Train a detector, and write OUT/model.safetensors."""
    started = time.monotonic() - time.process_time()  # starting Python and torch counts too
    from .. import training
    from ..data.sources import Source

    extras: list[Path | Source] = [*(extra or [])]
    if extra_stegos or stegos:
        if len(extra_stegos or []) != len(extras):
            raise ValueError("with given stegos, each --extra needs its --extra-stegos")
        extras = [Source(*folders) for folders in zip(extra or [], extra_stegos or [], strict=True)]
    network = training.train(
        covers,
        out,
        model,
        algorithm=algorithm,
        payload=payload,
        stegos=stegos,
        recipe=recipe,
        minutes=minutes,
        steps=steps,
        epochs=epochs,
        lr=lr,
        batch=batch,
        init=init,
        extra=extras,
        extra_only=extra_only,
        sizes=parse_sizes(sizes),
        mix=[_embedding(each) for each in mix or ()],
        vary=vary,
        trainable_filters=trainable_filters,
        split=split,
        split_seed=split_seed,
        seed=seed,
        check=check,
        device=device,
        started=started,
    )
    if os.environ.get("RANK", "0") == "0":
        best = network.card["validation"]
        figures = f"validation accuracy {best['accuracy']:.1%}, AUC {best['auc']:.3f}"
        if "oob_error" in network.card:
            ending = f"out-of-bag error {network.card['oob_error']:.1%}"
        else:
            ending = f"at step {best['step']} of {network.card['steps']}"
        print(f"{out / 'model.safetensors'}: {figures}, {ending}")


def evaluate(
    model: Annotated[str, Argument(help=WEIGHTS)],
    covers: Covers,
    algorithm: Algorithm = None,
    payload: Payload = None,
    stegos: Stegos = None,
    split: Annotated[Path | None, Option(help="Score only the test list of this file.")] = None,
    seed: int = 0,
    include_seen: Annotated[bool, Option("--include-seen", help="Score training covers too.")] = False,
    roc: Annotated[Path | None, Option(help="Write an ROC plot to this file.")] = None,
    scores: Annotated[Path | None, Option(help="Write each image's score to this CSV file.")] = None,
    into: Into = None,
    overwrite: Overwrite = False,
    device: Device = None,
    as_json: Json = False,
) -> None:
    """Measure a detector on the covers that it was not trained or validated on."""
    from .. import training
    from ..data.sources import Source
    from ..training import metrics, plots

    if roc and scores:
        files.check_apart([roc], [scores])
    for path in filter(None, (roc, scores)):
        files.check_writable(path, overwrite)
        weights = [] if is_import_path(model) else [locate(model)]
        files.check_apart([path], [*weights, *Source(covers, stegos, algorithm, payload).inputs()])
    if roc:
        plots.check_format(roc)
    result = training.evaluate(
        opened(model, into),
        covers,
        algorithm=algorithm,
        payload=payload,
        stegos=stegos,
        split=split,
        seed=seed,
        include_seen=include_seen,
        device=device,
    )
    if as_json:
        values = {name: estimate.value for name, estimate in result.metrics.items()}
        intervals = {name: estimate[1:] for name, estimate in result.metrics.items()}
        print(
            json.dumps(
                {"pairs": len(result.names), "left_out": result.left_out, **values, "intervals": intervals}
            )
        )
    else:
        print(f"{len(result.names)} pairs; {result.left_out} covers that the model has seen were left out")
        for name, (value, low, high) in result.metrics.items():
            print(f"{metrics.TITLES[name]:28}{value:.3f}   95% interval {low:.3f} to {high:.3f}")
    if scores:
        result.write_scores(scores)
    if roc:
        plots.plot_roc(result.scores, roc)


def reproduce(
    paper: Annotated[str, Argument(help="wang or croix.")],
    covers: Covers,
    out: Annotated[
        Path, Option(help="Holds a run for each cell, and table.md. Repeat the command to resume.")
    ],
    rows: Annotated[
        list[str] | None, Option(help="A row or pattern, such as 'wang*_wow_0.4'. Repeatable.")
    ] = None,
    second: Annotated[
        Path | None, Option(help="Covers from another source, for the rows that need them.")
    ] = None,
    recipe: Recipe = "paper",
    minutes: Minutes = None,
    steps: Steps = None,
    seed: int = 0,
    device: Device = None,
) -> None:
    """Run a paper's experiments, and print them beside the published figures."""
    from .. import training

    print(
        training.reproduce(
            paper,
            covers,
            out,
            rows=rows or (),
            second=second,
            recipe=recipe,
            minutes=minutes,
            steps=steps,
            seed=seed,
            device=device,
        )
    )
