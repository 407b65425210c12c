"""The commands that make and check data sets."""

import json
from pathlib import Path
from typing import Annotated

import typer
from typer import Argument, Option

from ..embedding import ALGORITHMS
from .options import Covers, Format, Json, Overwrite


def prepare(
    source: Annotated[Path, Argument(help="A folder of photographs.")],
    out: Path,
    size: Annotated[int, Option(help="The covers' side; 0 keeps each image whole.")] = 256,
    crop: Annotated[bool, Option("--crop", help="Cut out the centre in place of resizing.")] = False,
    colour: Annotated[bool, Option("--colour", "--color", help="Keep red, green and blue.")] = False,
    format: Format = "png",
    overwrite: Overwrite = False,
) -> None:
    """Turn photographs into square, lossless covers, which are gray by default."""
    from ..data import folders

    written = folders.prepare(source, out, size or None, crop, format, overwrite, colour)
    print(f"wrote {len(written)} covers to {out}")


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
    from ..data.folders import embed_folder

    print(
        f"wrote {len(embed_folder(covers, out, algorithm, payload, seed, format, overwrite))} stegos to {out}"
    )


def check(covers: Covers, stegos: Path, as_json: Json = False) -> None:
    """Look for faults in a cover/stego data set. Exits with 1 if it finds any."""
    from ..data import audit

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
