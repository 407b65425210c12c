"""The commands that give verdicts."""

import json
import os
import sys
from collections import Counter
from pathlib import Path
from typing import Annotated

import typer
from typer import Argument, Option

from ..models import resolve
from .options import WEIGHTS, Device, Json, Overwrite, Sizes, parse_sizes


def detect(
    paths: Annotated[list[Path], Argument(help="Files, or folders to search.", readable=False)],
    model: Annotated[str | None, Option(help=WEIGHTS)] = None,
    heatmap: Annotated[Path | None, Option(help="A folder for pictures of where the evidence lies.")] = None,
    device: Device = None,
    as_json: Json = False,
) -> None:
    """Look for hidden data. Exits with 0 if none was found, 1 if some was, 2 if a file failed, 3 if both."""
    from .. import detection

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
    from .. import detection
    from ..detection.verdicts import limits_of

    network = detection.calibrate(
        model,
        covers,
        out,
        sizes=parse_sizes(sizes),
        same_source=same_source,
        overwrite=overwrite,
        device=device,
    )
    for kind, limits in limits_of(resolve(network)).items():
        print(f"{out}: {kind} images are stego above {limits.threshold:.4f}, from {limits.covers} covers")
