"""Fits a rich model's ensemble to a run's covers."""

import statistics
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from ..data.sources import Source, naming
from ..features import FLDEnsemble
from ..features.jpeg_domain import read_jpeg
from ..models.ensemble import Ensemble
from ..progress import in_threads
from . import metrics
from .corpus import Corpus
from .evaluation import read_pair, score

LOSSLESS_QUALITY = 95  # DCTR defines no step for images that are not JPEGs


def fit(untrained: Ensemble, corpus: Corpus, card: dict[str, Any], seed: int) -> Ensemble:
    """The trained model. Its card is `card`, with the out-of-bag and validation figures."""
    extractor, untrained.card = untrained.extractor, card
    if extractor.name == "dctr":
        quality = _quality(corpus.training) if untrained.judges_jpeg else LOSSLESS_QUALITY
        extractor = replace(extractor, quality=quality)

    def extract(cover: tuple[Source, str]) -> np.ndarray:
        source, name = cover
        pair = read_pair(untrained, source, name, seed)
        with naming(source.paths[name]):
            return extractor(pair).numpy()

    count = len(corpus.training)
    features = np.fromiter(
        in_threads(extract, corpus.training, f"{extractor.name} features"),
        np.dtype((np.float32, (2, extractor.width))),
        count,
    )
    files = [
        str(source.paths[name]) for source, name in corpus.training
    ]  # a cover's copies are drawn together
    fitted = FLDEnsemble(random_state=seed % 2**32, verbose=True)
    fitted.fit(features.reshape(2 * count, -1), np.tile([0, 1], count), groups=np.repeat(files, 2))

    model = Ensemble.of(extractor, fitted)
    model.card = card | {"oob_error": fitted.oob_error_}
    pairs = in_threads(lambda cover: read_pair(model, *cover), corpus.validation, "validating")
    scores = score(model, pairs)
    model.card["validation"] = {"validation_loss": metrics.cross_entropy(scores), **metrics.figures(scores)}
    return model


def _quality(covers: Sequence[tuple[Source, str]]) -> int:
    """The median among some 50 of them."""
    sample = covers[:: 1 + len(covers) // 50]
    return statistics.median_low(read_jpeg(source.paths[name]).quality for source, name in sample)
