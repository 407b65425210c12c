"""Measures a detector on covers that it has not seen."""

import csv
import io
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
import scipy.special
import torch
from torch import Tensor, nn

from .. import files
from ..data import splits
from ..data.identity import Identity, identify
from ..data.seen import USES, seen
from ..data.sources import Source, naming
from ..devices import send
from ..files import StrPath
from ..models import Detector
from ..models.detector import scoring
from ..models.storage import for_scoring
from ..progress import in_threads
from . import metrics


@dataclass
class Evaluation:
    metrics: dict[str, metrics.Estimate]
    names: list[str]
    scores: np.ndarray  # (pairs, 2): each cover's log-odds of stego, then its stego's
    left_out: int  # covers that the model was trained or validated on

    def write_scores(self, path: StrPath) -> None:
        """As CSV, with a row for each image."""
        writer = csv.writer(text := io.StringIO())
        writer.writerow(["name", "kind", "label", "score", "log_odds"])
        for name, pair in zip(self.names, self.scores.astype(float), strict=True):
            cell = f"'{name}" if name[0] in "=+-@\t\r" else name  # or a spreadsheet would run it
            for label, (kind, odds) in enumerate(zip(("cover", "stego"), pair, strict=True)):
                writer.writerow([cell, kind, label, scipy.special.expit(odds), odds])
        files.write(Path(path), text.getvalue().encode(errors="surrogateescape"))


def score(model: Detector, pairs: Iterable[Tensor]) -> np.ndarray:
    """(pairs, 2) log-odds for whole (2, planes, H, W) pairs."""
    with scoring(model):
        logits = [model(send(pair, model.device)).float() for pair in pairs]
    return torch.stack(logits).diff()[..., 0].cpu().numpy()


def read_pair(model: Detector, source: Source, name: str, seed: int = 0) -> Tensor:
    """(2, planes, H, W), as the model takes it."""
    pair = source.pair(name, seed)  # which also checks that the two belong together
    if model.judges_jpeg and source.is_jpeg_pair(name):
        return torch.stack([model.read_jpeg(paths[name]) for paths in (source.paths, source.stego_paths)])
    return pair


def evaluate(
    model: nn.Module | StrPath,
    covers: StrPath,
    *,
    algorithm: str | None = None,
    payload: float | None = None,
    stegos: StrPath | None = None,
    split: Mapping[str, Sequence[str]] | StrPath | None = None,
    seed: int = 0,
    include_seen: bool = False,
    device: str | None = None,
) -> Evaluation:
    """Scores whole covers and their stegos: given ones, or fresh ones from `algorithm`, `payload` and `seed`.

    The model's card lists the covers that it was trained and validated on, and these are left out
    with their copies, unless `include_seen`. So the folder that a run trained on yields its test split.
    With the lists of a `split`, only its test covers are scored.
    A given module stays where it is; with a `device`, a copy of it runs there.
    """
    source, detector = Source(covers, stegos, algorithm, payload), for_scoring(model, device)
    if detector.planes == 3:  # a colour set may hold a few gray photographs
        if all(source.cover(name).dim() == 2 for name in source.paths) and stegos is None:
            raise ValueError(
                f"{detector.name} takes colour images, and all those in {covers} are gray, "
                "or JPEG files, which give their luminance"
            )
        source = replace(source, colour=True)
    parts = {"test": list(source.paths)} if split is None else splits.understood(split, source.paths)
    if not (isinstance(parts, dict) and parts["test"]):
        raise ValueError(f"to evaluate on a split, give lists with test covers in them; got {split}")
    return evaluate_names(detector, source, parts["test"], seed, include_seen)


def evaluate_names(
    model: Detector, source: Source, names: Sequence[str], seed: int = 0, include_seen: bool = False
) -> Evaluation:
    scored = list(names) if include_seen else _unseen(model, source, names)

    def checked(name: str, pair: Tensor) -> Tensor:
        with naming(source.paths[name]):
            model.check_shape(*pair.shape[1:])
        return pair

    pairs = in_threads(lambda name: read_pair(model, source, name, seed), scored, "evaluating")
    scores = score(model, map(checked, scored, pairs))
    if not np.isfinite(scores).all():
        raise ValueError("the model's scores are not finite, so its weights are unusable")
    return Evaluation(metrics.estimates(scores), scored, scores, len(names) - len(scored))


def _unseen(model: Detector, source: Source, names: Sequence[str]) -> list[str]:
    def read(name: str) -> Identity:
        picture = source.read(source.paths[name])
        return identify(picture.pixels, picture.others)

    known = seen(model.card, list(in_threads(read, names, "reading covers")), *USES)
    if known.all():
        raise ValueError(
            f"the model was trained or validated on every cover in {source.covers}; "
            "--include-seen scores them anyway"
        )
    return [name for name, found in zip(names, known, strict=True) if not found]
