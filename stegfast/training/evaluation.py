"""Measures a detector on covers that it has not seen."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from ..backends import choose_device
from ..data.embedding import fingerprint
from ..data.sources import Source, naming
from ..files import StrPath
from ..models import Network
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
def score(model: Network, pairs: Iterable[Tensor]) -> np.ndarray:
    """(pairs, 2) log-odds for whole (2, 1, H, W) pairs, in eval mode, so that no score depends on another."""
    training, device = model.training, next(model.parameters()).device
    model.eval()
    logits = [model(pair.to(device)).float() for pair in pairs]
    model.train(training)
    return torch.stack(logits).diff()[..., 0].cpu().numpy()


def seen_covers(model: Network) -> set[str]:
    return {*model.card.get("trained_on", ()), *model.card.get("validated_on", ())}


def evaluate(
    model: Network | StrPath,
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
    unless `include_seen`. So the folder that a run trained on yields that run's test split.
    """
    source = Source(covers, stegos, algorithm, payload)
    network = model if isinstance(model, Network) else load(model).to(choose_device(device))
    return evaluate_names(network, source, list(source.paths), seed, include_seen)


def evaluate_names(
    model: Network, source: Source, names: Sequence[str], seed: int = 0, include_seen: bool = False
) -> Evaluation:
    seen, scored = set() if include_seen else seen_covers(model), []

    def read(name: str) -> Tensor | None:
        cover = source.cover(name)
        if fingerprint(cover) in seen:
            return None
        with naming(source.paths[name]):
            model.check_size(*cover.shape)
        return torch.stack([cover, source.stego(name, cover, seed)])[:, None]

    def unseen() -> Iterable[Tensor]:
        for name, pair in zip(names, in_threads(read, names, "evaluating"), strict=True):
            if pair is not None:
                scored.append(name)
                yield pair
        if not scored:
            raise ValueError(
                f"the model was trained or validated on every cover in {source.covers}; "
                "--include-seen scores them anyway"
            )

    scores = score(model, unseen())
    return Evaluation(metrics.estimates(scores), scored, scores, len(names) - len(scored))
