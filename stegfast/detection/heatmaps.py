"""A picture of where the evidence lies."""

import io
import textwrap
from collections.abc import Sequence
from pathlib import Path

import numpy as np
from matplotlib import colormaps, font_manager
from matplotlib.figure import Figure
from torch import Tensor

from .. import files
from ..data.images import as_image
from .results import Map


def draw(planes: Tensor, evidence: Map, lines: Sequence[str], path: Path) -> None:
    """The image and its map, under some lines of text. Red speaks for stego, and gray was not examined."""
    _, height, width = planes.shape
    every = max(1, max(height, width) // 1024)
    preview = np.asarray(as_image(planes[:, ::every, ::every].squeeze(0)))
    sizes = np.nan_to_num(abs(evidence.values))
    extent, reach = (0, width, height, 0), max(evidence.reach, float(np.quantile(sizes, 0.98)))
    colours = colormaps["RdBu_r"].with_extremes(bad="0.6")

    figure = Figure(figsize=(10, 5.4), layout="constrained")
    text = "\n".join(textwrap.fill(_drawable(line), 110) for line in lines)
    figure.suptitle(text, x=0.01, ha="left", fontsize=10, parse_math=False, usetex=False)
    left, right = figure.subplots(1, 2, sharey=True)
    left.imshow(preview, "gray", vmin=0, vmax=255, extent=extent)
    shown = right.imshow(evidence.values, colours, vmin=-reach, vmax=reach, extent=extent)
    figure.colorbar(shown, label=evidence.label, shrink=0.8)
    figure.savefig(content := io.BytesIO(), format="png", dpi=100, metadata={"Title": "\n".join(lines)})
    files.write(path, content.getvalue())


def _drawable(text: str) -> str:
    """Characters that the font lacks are escaped, since empty boxes would lose a file's name."""
    known = font_manager.get_font(font_manager.findfont(font_manager.FontProperties())).get_charmap()
    return "".join(c if ord(c) in known else ascii(c)[1:-1] for c in text)
