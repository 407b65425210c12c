"""Measures a detector on covers that it has not seen."""

import copy
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from ..backends import choose_device
from ..data.identity import Identity, identify
from ..data.seen import USES, seen
from ..data.sources import Source, naming
from ..devices import send, without_tf32
from ..files import StrPath
from ..models import Detector
from ..models.storage import load
from ..progress import in_threads
from . import metrics


@dataclass
class Evaluation:
    metrics: dict[str, metrics.Estimate]
    names: list[str]
    scores: np.ndarray  # (pairs, 2): each cover's log-odds of stego, then its stego's
    left_out: int  # covers that the model was trained or validated on


@torch.no_grad()
@without_tf32
def score(model: Detector, pairs: Iterable[Tensor]) -> np.ndarray:
    """(pairs, 2) log-odds for whole (2, 1, H, W) pairs, in eval mode, so that no score depends on another."""
    training, device = model.training, next(model.parameters()).device
    model.eval()
    logits = [model(send(pair, device)).float() for pair in pairs]
    model.train(training)
    return torch.stack(logits).diff()[..., 0].cpu().numpy()


def evaluate(
    model: Detector | StrPath,
    covers: StrPath,
    *,
    algorithm: str | None = None,
    payload: float | None = None,
    stegos: StrPath | None = None,
    seed: int = 0,
    include_seen: bool = False,
    device: str | None = None,
) -> Evaluation:
    """Scores whole covers and their stegos: given ones, or fresh ones from `algorithm`, `payload` and `seed`.

    The model's card lists the covers that it was trained and validated on, and these are left out
    with their copies, unless `include_seen`. So the folder that a run trained on yields its test split.
    A given network stays where it is; with a `device`, a copy of it runs there.
    """
    source = Source(covers, stegos, algorithm, payload)
    if not isinstance(model, Detector):
        network = load(model).to(choose_device(device))
    else:
        network = model if device is None else copy.deepcopy(model).to(choose_device(device))
    return evaluate_names(network, source, list(source.paths), seed, include_seen)


def evaluate_names(
    model: Detector, source: Source, names: Sequence[str], seed: int = 0, include_seen: bool = False
) -> Evaluation:
    scored = list(names) if include_seen else _unseen(model, source, names)

    def read(name: str) -> Tensor:
        cover = source.cover(name)
        with naming(source.paths[name]):
            model.check_size(*cover.shape)
        return torch.stack([cover, source.stego(name, cover, seed)])[:, None]

    scores = score(model, in_threads(read, scored, "evaluating"))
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
