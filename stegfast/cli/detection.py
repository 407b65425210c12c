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
from .options import WEIGHTS, Device, Into, Json, Overwrite, Sizes, opened, parse_sizes


def detect(
    paths: Annotated[list[Path], Argument(help="Files, or folders to search.", readable=False)],
    model: Annotated[str | None, Option(help=WEIGHTS)] = None,
    into: Into = None,
    heatmap: Annotated[Path | None, Option(help="A folder for pictures of where the evidence lies.")] = None,
    device: Device = None,
    as_json: Json = False,
) -> None:
    """Look for hidden data in images, and give each file a verdict.

    Lossless 8-bit images, gray or colour, are judged: PNG, BMP, TIFF, PGM, PPM, GIF and lossless WebP.
    JPEG and other lossy files are inconclusive under the shipped weights.

    \b
    stego         a test found hidden data; about 1% of clean images get this
    cover         every test that applies was passed; a small message can still escape
    inconclusive  a test could not tell, and the reason says why
    error         the file could not be read

    \b
    Exit status: 0  no file is stego, and none failed; some may be inconclusive
                 1  a file is stego
                 2  a file, a heatmap or the command failed
                 3  both
    """
    from .. import detection
    from ..detection.findings import NO_HEATMAP, printable

    if into and not model:
        raise ValueError("--into needs --model, the file that holds that network's weights")
    findings = detection.detect(
        paths,
        model and opened(model, into),
        heatmaps=heatmap,
        device=device,
        progress=not sys.stdout.isatty(),
    )
    if not as_json:
        print(detection.Finding.HEADING, file=sys.stderr)
    causes: dict[str, Counter[str]] = {v: Counter() for v in ("cover", "stego", "inconclusive", "error")}
    undrawn = False
    for finding in findings:
        try:
            print(json.dumps(vars(finding)) if as_json else finding, flush=True)
        except BrokenPipeError:  # typer would exit with 1, which means that something was found
            os._exit(2)
        causes[finding.verdict][finding.cause] += 1
        undrawn |= NO_HEATMAP in (finding.reason or "")
    print(file=sys.stderr)
    for verdict, counts in causes.items():
        for cause, count in counts.most_common():
            print(printable(f"{count:6} {verdict:14}{cause}"), file=sys.stderr)
    print(", ".join(f"{counts.total()} {verdict}" for verdict, counts in causes.items()), file=sys.stderr)
    raise typer.Exit(bool(causes["stego"]) + 2 * bool(causes["error"] or undrawn))


def calibrate(
    model: Annotated[str, Argument(help=WEIGHTS)],
    covers: Annotated[list[Path], Argument(help="Clean images, or folders of them.")],
    out: Annotated[Path, Option(help="The new weights file.")],
    into: Into = None,
    sizes: Sizes = None,
    edits: Annotated[int, Option(help="Also use this many edited copies of each cover.")] = 0,
    same_source: Annotated[
        bool, Option("--same-source", help="Suspects come from this source: trust any high score.")
    ] = False,
    overwrite: Overwrite = False,
    device: Device = None,
) -> None:
    """Set a detector's threshold for 1% false alarms on your own clean images."""
    from .. import detection
    from ..detection.limits import limits_of

    network = detection.calibrate(
        opened(model, into),
        covers,
        out,
        sizes=parse_sizes(sizes),
        edits=edits,
        same_source=same_source,
        overwrite=overwrite,
        device=device,
    )
    for kind, limits in limits_of(resolve(network)).items():
        print(f"{out}: {kind} images are stego above {limits.threshold:.4f}, from {limits.covers} covers")
