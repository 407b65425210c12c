"""A rich model's features under a trained ensemble, as a detector."""

from dataclasses import asdict
from typing import TYPE_CHECKING, Any, Self

import numpy as np
import torch
from torch import Tensor

from ..features import discriminants, jpeg_domain
from ..features.extractor import Extractor, submodels
from ..files import StrPath
from ..spec import check_rank
from .detector import Detector, Reading

if TYPE_CHECKING:
    from ..features import FLDEnsemble


class Ensemble(Detector):
    """`learners` discriminants vote, each on `dimension` features. The log-odds are a multiple of the vote.

    `settings` are those of the `Extractor`. Its logits have no gradient.
    """

    subspaces: Tensor
    weights: Tensor
    thresholds: Tensor
    odds_per_vote: Tensor

    def __init__(self, name: str, learners: int = 1, dimension: int = 1, **settings: Any) -> None:
        super().__init__()
        self.extractor = Extractor(name, **settings)
        self.name, self.options = name, {"learners": learners, "dimension": dimension, **settings}
        self.min_size = self.extractor.min_size
        self.register_buffer("subspaces", torch.zeros(learners, dimension, dtype=torch.int32))
        self.register_buffer("weights", torch.zeros(learners, dimension, dtype=torch.float64))
        self.register_buffer("thresholds", torch.zeros(learners, dtype=torch.float64))
        self.register_buffer("odds_per_vote", torch.ones((), dtype=torch.float64))

    @classmethod
    def of(cls, extractor: Extractor, fitted: "FLDEnsemble") -> Self:
        learners, dimension = fitted.subspaces_.shape
        settings = {key: value for key, value in asdict(extractor).items() if value is not None}
        model = cls(learners=learners, dimension=dimension, **settings)
        for name, buffer in model.named_buffers():
            buffer.copy_(torch.tensor(getattr(fitted, f"{name}_"), dtype=buffer.dtype))
        return model.eval()

    def read_jpeg(self, path: StrPath) -> Tensor:
        """DCTR takes the pixels before they are rounded."""
        return (
            jpeg_domain.read_jpeg(path).pixels[None] + 128 if self.name == "dctr" else super().read_jpeg(path)
        )

    def odds(self, features: Tensor) -> Tensor:
        """float64 (N,) log-odds of stego."""
        return self.odds_per_vote * discriminants.vote(
            features, self.subspaces, self.weights, self.thresholds
        )

    def _scan(self, pixels: Tensor, mapped: bool) -> Reading:
        """The profile says how evenly each submodel's counts are spread."""
        self.check_shape(*pixels.shape)
        features = self.extractor(pixels[None].cpu())
        spreads = np.add.reduceat(
            features[0].sqrt().numpy(), [s.start for s in submodels(self.name).values()]
        )
        return Reading(self.odds(features.to(self.device)).item(), np.log(spreads))

    def forward(self, x: Tensor) -> Tensor:
        check_rank(x)
        if x.dim() == 3:
            return self.forward(x[None])[0]
        self.check_shape(*x.shape[1:])
        odds = self.odds(self.extractor(x)).float()
        return torch.stack([-odds, odds], 1) / 2
