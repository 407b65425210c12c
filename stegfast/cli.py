"""The `stegfast` command. Results go to standard output, and progress to standard error.

Commands import the workflow as they need it, so that the quick ones start quickly.
"""

import importlib.metadata
import json
import os
import platform
import re
import sys
import tempfile
import time
import traceback
import warnings
from collections import Counter
from pathlib import Path
from typing import Annotated

import torch
import typer
from typer import Argument, Option

from . import __version__, backends, failures, files, models
from .embedding import ALGORITHMS
from .kernels import cpu
from .models.storage import SHIPPED, locate

app = typer.Typer(
    help="Fast CNN image steganalysis.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
)

WEIGHTS = f"A weights file, or shipped weights: {', '.join(SHIPPED)}."
Covers = Annotated[Path, Argument(help="A folder of gray covers.")]
Algorithm = Annotated[str | None, Option(help=f"With --payload: {', '.join(ALGORITHMS)}.")]
Payload = Annotated[float | None, Option(help="Bits a pixel.")]
Stegos = Annotated[
    Path | None, Option(help="A folder of stegos named as their covers, in place of embedding.")
]
Format = Annotated[str, Option(help="png or pgm.")]
Overwrite = Annotated[bool, Option("--overwrite", help="Replace earlier output.")]
Recipe = Annotated[str, Option(help="fast; long, for an hour or more; tune, after --init; or paper.")]
Minutes = Annotated[
    float | None, Option(help="A run's time limit. By default 30, or 100 epochs under paper.")
]
Steps = Annotated[int | None, Option(help="A number of steps in place of a time limit; it repeats exactly.")]
Device = Annotated[str | None, Option(help="cpu or cuda. By default, a GPU if there is one.")]
Sizes = Annotated[str | None, Option(help="Use a copy of each cover at each shorter side, such as 256,512.")]
Json = Annotated[bool, Option("--json", help="Print JSON.")]


def _sizes(text: str | None) -> list[int]:
    if text is not None and not re.fullmatch(r"\d+(,\d+)*", text):
        raise ValueError(f"--sizes takes whole numbers and commas, such as 256,512; got {text!r}")
    return [int(size) for size in text.split(",")] if text else []


def _split(text: str | None) -> list[float] | None:
    try:
        return [float(ratio) for ratio in text.split(":")] if text is not None else None
    except ValueError:
        raise ValueError(f"--split takes three numbers, such as 8:1:1; got {text!r}") from None


def _embedding(text: str) -> tuple[str, float]:
    if not (parts := re.fullmatch(r"(.+):(\d*\.?\d+)", text)):
        raise ValueError(f"--mix takes an algorithm and a payload, such as wow:0.2; got {text!r}")
    return parts[1], float(parts[2])


@app.command()
def info() -> None:
    """Print versions, and the back end and instruction set in use."""
    gpu = torch.cuda.get_device_name() if torch.cuda.is_available() else None
    sets = f"native, {cpu.instruction_set} (available: {', '.join(cpu.instruction_sets)})"
    facts = {
        "stegfast": __version__,
        "python": f"{platform.python_version()} on {platform.machine()}",
        "torch": f"{torch.__version__}, {torch.get_num_threads()} threads",
        "triton": importlib.import_module("triton").__version__ if backends.HAS_TRITON else "not installed",
        "CPU back end": sets if cpu.instruction_set else "reference: the C++ extension is missing",
        "GPU back end": f"{'triton' if backends.HAS_TRITON else 'reference'}, {gpu}" if gpu else "no GPU",
    }
    for name, fact in facts.items():
        print(f"{name:14}{fact}")


@app.command()
def demo(minutes: Annotated[float, Option(help="Training time for each network.")] = 1.0) -> None:
    """Run the shipped detector, time the kernels, then train and test both networks."""
    from .demo import (
        ALGORITHM,
        EXAMPLE,
        EXAMPLE_EMBEDDING,
        PAYLOAD,
        SEEN,
        TILE,
        UNSEEN,
        accuracies,
        findings,
        speeds,
    )
    from .detection import Finding

    info()
    print("\nThe shipped detector on {} and its stego, {} at {} bpp:".format(EXAMPLE, *EXAMPLE_EMBEDDING))
    with tempfile.TemporaryDirectory() as folder:
        print(Finding.HEADING, *findings(Path(folder)), sep="\n")
    print(f"\n{'Four 256x256 images':24}{'stegfast':>11}{'plain torch':>14}")
    for title, ours, plain in speeds():
        print(f"{title:24}{ours:8.1f} ms{plain:11.1f} ms{plain / ours:7.1f}x", flush=True)
    print(f"\nEmbedding {ALGORITHM} at {PAYLOAD} bpp, a high payload, in {TILE}x{TILE} tiles.")
    print(f"Training for {minutes:g} min on {', '.join(SEEN)}; testing on {', '.join(UNSEEN)}.", flush=True)
    with tempfile.TemporaryDirectory() as folder:
        for name, result in accuracies(Path(folder), minutes):
            value, low, high = result.metrics["accuracy"]
            pairs = f"{len(result.names)} unseen pairs, AUC {result.metrics['auc'].value:.3f}"
            print(f"{name:7}accuracy {value:.1%} ({low:.0%} to {high:.0%}) on {pairs}", flush=True)


@app.command()
def prepare(
    source: Annotated[Path, Argument(help="A folder of photographs.")],
    out: Path,
    size: Annotated[int, Option(help="The covers' side; 0 keeps each image whole.")] = 256,
    crop: Annotated[bool, Option("--crop", help="Cut out the centre in place of resizing.")] = False,
    format: Format = "png",
    overwrite: Overwrite = False,
) -> None:
    """Turn photographs into square, gray, lossless covers."""
    from .data import folders

    print(f"wrote {len(folders.prepare(source, out, size or None, crop, format, overwrite))} covers to {out}")


@app.command()
def embed(
    covers: Covers,
    out: Path,
    algorithm: Annotated[str, Option(help=", ".join(ALGORITHMS))],
    payload: Annotated[float, Option(help="Bits a pixel.")],
    seed: Annotated[int | None, Option(help="By default, a random one.")] = None,
    format: Format = "png",
    overwrite: Overwrite = False,
) -> None:
    """Write a stego of each cover, each with its own key."""
    from .data.folders import embed_folder

    print(
        f"wrote {len(embed_folder(covers, out, algorithm, payload, seed, format, overwrite))} stegos to {out}"
    )


@app.command()
def check(covers: Covers, stegos: Path, as_json: Json = False) -> None:
    """Look for faults in a cover/stego data set. Exits with 1 if it finds any."""
    from .data import audit

    found = audit.check(covers, stegos)
    if as_json:
        print(json.dumps(vars(found)))
    else:
        print(
            f"{found.pairs} pairs, {found.change_rate:.2%} of pixels changed",
            end="\n" if found.faults else ", no faults\n",
        )
        for kind, names in found.faults.items():
            print(f"{kind} ({len(names)})", *names, sep="\n  ")
    raise typer.Exit(bool(found.faults))


@app.command()
def train(
    covers: Covers,
    out: Annotated[Path, Option(help="The run's folder. Repeat the command to resume.")],
    model: Annotated[str | None, Option(help=f"{', '.join(models.NAMES)}. By default wang.")] = None,
    algorithm: Algorithm = None,
    payload: Payload = None,
    stegos: Stegos = None,
    recipe: Recipe = "fast",
    minutes: Minutes = None,
    steps: Steps = None,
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
    split: Annotated[str | None, Option(help="train:validation:test, such as 8:1:1.")] = None,
    split_seed: int = 0,
    seed: int = 0,
    check: Annotated[bool, Option(help="Refuse given stegos that share a key.")] = True,
    device: Device = None,
) -> None:
    """Train a detector, and write OUT/model.safetensors."""
    started = time.monotonic() - time.process_time()  # starting Python and torch counts too
    from . import training
    from .data.sources import Source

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
        init=init,
        extra=extras,
        extra_only=extra_only,
        sizes=_sizes(sizes),
        mix=[_embedding(each) for each in mix or ()],
        vary=vary,
        trainable_filters=trainable_filters,
        split=_split(split),
        split_seed=split_seed,
        seed=seed,
        check=check,
        device=device,
        started=started,
    )
    if os.environ.get("RANK", "0") == "0":
        best = network.card["validation"]
        figures = f"validation accuracy {best['accuracy']:.1%}, AUC {best['auc']:.3f}"
        print(f"{out / 'model.safetensors'}: {figures}, at step {best['step']} of {network.card['steps']}")


@app.command()
def evaluate(
    model: Annotated[str, Argument(help=WEIGHTS)],
    covers: Covers,
    algorithm: Algorithm = None,
    payload: Payload = None,
    stegos: Stegos = None,
    seed: int = 0,
    include_seen: Annotated[bool, Option("--include-seen", help="Score training covers too.")] = False,
    roc: Annotated[Path | None, Option(help="Write an ROC plot to this file.")] = None,
    overwrite: Overwrite = False,
    device: Device = None,
    as_json: Json = False,
) -> None:
    """Measure a detector on the covers that it was not trained or validated on."""
    from . import training
    from .data.sources import Source
    from .training import metrics, plots

    if roc:
        files.check_writable(roc, overwrite)
        files.check_apart([roc], [locate(model), *Source(covers, stegos, algorithm, payload).inputs()])
        plots.check_format(roc)
    result = training.evaluate(
        model,
        covers,
        algorithm=algorithm,
        payload=payload,
        stegos=stegos,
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
    if roc:
        plots.plot_roc(result.scores, roc)


@app.command()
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
    from . import training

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


@app.command()
def calibrate(
    model: Annotated[str, Argument(help=WEIGHTS)],
    covers: Annotated[list[Path], Argument(help="Clean, lossless images or folders of them.")],
    out: Annotated[Path, Option(help="The new weights file.")],
    sizes: Sizes = None,
    same_source: Annotated[
        bool, Option("--same-source", help="Suspects come from this source: trust any high score.")
    ] = False,
    overwrite: Overwrite = False,
    device: Device = None,
) -> None:
    """Set a detector's threshold for 1% false alarms on your own clean images."""
    from . import detection
    from .detection.verdicts import limits_of

    network = detection.calibrate(
        model, covers, out, sizes=_sizes(sizes), same_source=same_source, overwrite=overwrite, device=device
    )
    for kind, limits in limits_of(network).items():
        print(f"{out}: {kind} images are stego above {limits.threshold:.4f}, from {limits.covers} covers")


@app.command()
def detect(
    paths: Annotated[list[Path], Argument(help="Files, or folders to search.", readable=False)],
    model: Annotated[str | None, Option(help=WEIGHTS)] = None,
    heatmap: Annotated[Path | None, Option(help="A folder for pictures of where the evidence lies.")] = None,
    device: Device = None,
    as_json: Json = False,
) -> None:
    """Look for hidden data. Exits with 0 if none was found, 1 if some was, 2 if a file failed, 3 if both."""
    from . import detection

    counts: Counter[str] = Counter()
    findings = detection.detect(
        paths, model, heatmaps=heatmap, device=device, progress=not sys.stdout.isatty()
    )
    if not as_json:
        print(detection.Finding.HEADING, file=sys.stderr)
    for finding in findings:
        try:
            print(json.dumps(vars(finding)) if as_json else finding, flush=True)
        except BrokenPipeError:  # typer would exit with 1, which means that something was found
            os._exit(2)
        counts[finding.verdict] += 1
        counts["undrawn"] += heatmap is not None and finding.score is not None and finding.heatmap is None
    print(", ".join(f"{counts[v]} {v}" for v in ("cover", "stego", "inconclusive", "error")), file=sys.stderr)
    raise typer.Exit(bool(counts["stego"]) + 2 * bool(counts["error"] or counts["undrawn"]))


def main() -> None:
    warnings.filterwarnings("ignore", module="PIL")  # they name no file, and a bad one gets an error anyway
    try:
        app()
    except (ValueError, OSError, FloatingPointError) as error:
        print(f"error: {error}", file=sys.stderr)
        sys.exit(2)
    except Exception as error:  # Python's own status, 1, would mean that something was found
        told = f"error: {failures.cause(error)}" if failures.out_of_memory(error) else traceback.format_exc()
        print(told, file=sys.stderr)
        sys.exit(2)
