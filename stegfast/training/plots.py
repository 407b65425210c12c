"""The pictures that runs and evaluations write."""

import io
from collections.abc import Mapping, Sequence
from pathlib import Path

import numpy as np
from matplotlib.figure import Figure

from .. import files
from . import metrics


def _encode(figure: Figure, path: files.StrPath) -> bytes:
    figure.savefig(content := io.BytesIO(), format=Path(path).suffix[1:] or "none", dpi=120)
    return content.getvalue()


def check_format(path: files.StrPath) -> None:
    """Tries the format that the extension names, so that no work is lost to it."""
    try:
        figure = Figure(figsize=(1, 1))
        figure.suptitle("a")  # some formats need other programs for text
        _encode(figure, path)
    except (ValueError, RuntimeError) as error:
        raise ValueError(f"cannot write a plot to {path}: end its name with .png, .pdf or .svg") from error


def plot_curve(log: Sequence[Mapping[str, float]], path: files.StrPath) -> None:
    figure = Figure(figsize=(9, 3.4), layout="constrained")
    panels = {"cross-entropy": ("train_loss", "validation_loss"), "validation": ("accuracy", "auc")}
    for axes, (title, columns) in zip(figure.subplots(1, 2), panels.items(), strict=True):
        for column in columns:
            axes.plot([row["step"] for row in log], [row[column] for row in log], ".-", label=column)
        axes.set(title=title, xlabel="step")
        axes.grid(alpha=0.3)
        axes.legend()
    files.write(path, _encode(figure, path))


def plot_roc(scores: np.ndarray, path: files.StrPath) -> None:
    figure = Figure(figsize=(4.5, 4.5), layout="constrained")
    axes = figure.subplots()
    axes.plot(*metrics.roc(scores))
    axes.plot([0, 1], [0, 1], ":", color="gray")
    title = f"AUC {metrics.figures(scores)['auc']:.3f} on {len(scores)} pairs"
    axes.set(title=title, xlabel="false positive rate", ylabel="true positive rate", aspect="equal")
    axes.grid(alpha=0.3)
    files.write(path, _encode(figure, path))
