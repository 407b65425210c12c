"""The options that several commands share."""

import re
from pathlib import Path
from typing import Annotated

from torch import nn
from typer import Argument, Option

from ..backends import choose_device
from ..embedding import ALGORITHMS
from ..models.foreign import build
from ..models.storage import SHIPPED, load

WEIGHTS = f"A weights file, or shipped weights: {', '.join(SHIPPED)}."
Covers = Annotated[Path, Argument(help="A folder of covers, gray or colour.")]
Algorithm = Annotated[str | None, Option(help=f"With --payload: {', '.join(ALGORITHMS)}.")]
Payload = Annotated[float | None, Option(help="Bits a pixel.")]
Stegos = Annotated[
    Path | None, Option(help="A folder of stegos named as their covers, in place of embedding.")
]
Format = Annotated[str, Option(help="png, pgm or ppm.")]
Overwrite = Annotated[bool, Option("--overwrite", help="Replace earlier output.")]
Recipe = Annotated[
    str, Option(help="fast; long, for an hour or more; tune, after --init; or paper, the network's own.")
]
Minutes = Annotated[
    float | None, Option(help="A run's time limit. By default 30, or 100 epochs under paper.")
]
Steps = Annotated[int | None, Option(help="A number of steps in place of a time limit; it repeats exactly.")]
Device = Annotated[str | None, Option(help="cpu or cuda. By default, a GPU if there is one.")]
Sizes = Annotated[str | None, Option(help="Use a copy of each cover at each shorter side, such as 256,512.")]
Into = Annotated[
    str | None, Option(help="For weights of a network of your own: package.module:callable, which builds it.")
]
Json = Annotated[bool, Option("--json", help="Print JSON.")]


def parse_sizes(text: str | None) -> list[int]:
    if text is not None and not re.fullmatch(r"\d+(,\d+)*", text):
        raise ValueError(f"--sizes takes whole numbers and commas, such as 256,512; got {text!r}")
    return [int(size) for size in text.split(",")] if text else []


def opened(model: str, into: str | None) -> str | nn.Module:
    return model if into is None else load(model, into=build(into)).to(choose_device(None))
