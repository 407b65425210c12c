"""A picture of where the evidence lies."""

import io
from pathlib import Path

import numpy as np
from matplotlib.figure import Figure
from PIL import Image

from .. import files
from .evidence import Evidence

LEAST_RANGE = 8.0  # of the colour scale, so that faint evidence looks faint


def draw(evidence: Evidence, path: Path) -> None:
    """The image, and beside it each region's log-odds: red speaks for stego, and blue for cover."""
    assert evidence.map is not None
    height, width = evidence.plane.shape
    preview = Image.fromarray(evidence.plane.numpy())
    preview = preview.reduce(max(1, max(height, width) // 512))
    extent, reach = (0, width, height, 0), max(LEAST_RANGE, float(np.quantile(abs(evidence.map), 0.98)))

    figure = Figure(figsize=(10, 4.6), layout="compressed")
    left, right = figure.subplots(1, 2, sharey=True)
    left.imshow(np.asarray(preview), "gray", vmin=0, vmax=255, extent=extent)
    shown = right.imshow(evidence.map, "RdBu_r", vmin=-reach, vmax=reach, extent=extent)
    right.set_title(f"score {evidence.score:.3f}")
    figure.colorbar(shown, label="local log-odds of stego")
    figure.savefig(content := io.BytesIO(), format="png", dpi=100)
    files.write(path, content.getvalue())
