"""From evidence to a verdict, by limits fitted on clean images."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import chain
from typing import Literal, NamedTuple, Self

import numpy as np
from numpy.typing import ArrayLike

from ..data.mixture import grainier
from ..models import Detector
from .bitplanes import are_natural
from .evidence import Evidence

Verdict = Literal["cover", "stego", "inconclusive", "error"]

LEAST_COVERS = 20
FALSE_ALARMS = 0.01
# The shares of clean images that fall beyond each of the other limits.
DOUBTFUL, UNFAMILIAR, UNRESPONSIVE, VERY_GRAINY = 0.1, 0.02, 0.25, 0.05
GRAIN = 0.5  # in gray levels: a deviation typical of sensor noise, which looks like embedding
FOLDS, RIDGE = 5, 0.01


class Sample(NamedTuple):
    """What calibration keeps of a clean image."""

    odds: float
    response: float
    grainy_odds: float
    pixels: int
    profiles: list[np.ndarray]  # as it is, embedded in, and grainy: none of these makes it another source

    @classmethod
    def of(cls, evidence: Evidence) -> Self:
        grainy = evidence.read(grainier(evidence.sample, GRAIN, np.random.default_rng(0)))
        profiles = [evidence.profile, np.asarray(evidence.trial.profile), np.asarray(grainy.profile)]
        return cls(evidence.odds, evidence.response, grainy.odds, evidence.plane.numel(), profiles)


@dataclass(frozen=True)
class Limits:
    """What clean images of one kind, gray or colour, look like to a network. Scores are in log-odds."""

    covers: int
    same_source: bool  # then a score over the threshold has no innocent explanation
    least_pixels: int
    cover_below: float
    stego_above: float
    grain_below: float  # noise alone can score up to here, but then a trial embedding adds little
    least_response: float
    farthest: float  # from the centre of the profiles, once whitened
    centre: list[float]
    whitening: list[list[float]]

    @classmethod
    def fit(cls, covers: Sequence[Sequence[Sample]], same_source: bool = False) -> Self:
        """Each cover has a sample for each of its sizes."""
        odds, responses, grainy_odds, pixels, _ = zip(*chain(*covers), strict=True)
        profiles = [np.array([p for sample in cover for p in sample.profiles], float) for cover in covers]
        centre, whitening = _fit_profiles(profiles)
        threshold = alarm_threshold([max(sample.odds for sample in cover) for cover in covers])
        return cls(
            covers=len(covers),
            same_source=same_source,
            least_pixels=min(*pixels, 256 * 256) // 2,  # fewer would make the score too noisy
            cover_below=min(threshold, max(0.0, float(np.quantile(odds, 1 - DOUBTFUL)))),
            stego_above=threshold,
            grain_below=float(np.quantile(grainy_odds, 1 - VERY_GRAINY)),
            least_response=float(np.quantile(responses, UNRESPONSIVE)),
            farthest=float(np.quantile(_held_out_distances(profiles), 1 - UNFAMILIAR)),
            centre=centre.tolist(),
            whitening=whitening.tolist(),
        )

    @property
    def threshold(self) -> float:
        """`stego_above` as a score."""
        return (1 + math.tanh(self.stego_above / 2)) / 2

    def judge(self, evidence: Evidence) -> tuple[Verdict, str | None]:
        if evidence.plane.numel() < self.least_pixels:
            return "inconclusive", f"it is too small: the threshold holds from {self.least_pixels:,} pixels"
        if self.same_source and evidence.odds > self.stego_above:
            return "stego", None
        if _distances(evidence.profile, self.centre, self.whitening) > self.farthest:
            return "inconclusive", "it is unlike the images that the model was calibrated on"
        if evidence.odds <= self.cover_below:
            if all(map(are_natural, evidence.planes)):
                return "cover", None
            return "inconclusive", "its score is low, but a whole bit plane may have been replaced"
        if evidence.odds <= self.stego_above:
            return "inconclusive", "its score is high for a clean image, but under the threshold"
        if evidence.odds < self.grain_below and evidence.response < self.least_response:
            return "inconclusive", "its score is over the threshold, but a noisy source could explain that"
        return "stego", None


def _fit_profiles(profiles: Sequence[np.ndarray]) -> tuple[np.ndarray, np.ndarray]:
    """The centre and the matrix of a Mahalanobis distance."""
    rows = np.concatenate(profiles)
    covariance = np.cov(rows.T)
    variances = covariance.diagonal() + 1e-4 * covariance.diagonal().mean() + 1e-12  # a channel may be dead
    return rows.mean(0), np.linalg.inv(np.linalg.cholesky(covariance + RIDGE * np.diag(variances))).T


def _distances(profiles: np.ndarray, centre: ArrayLike, whitening: ArrayLike) -> np.ndarray:
    return np.linalg.norm((profiles - np.asarray(centre)) @ np.asarray(whitening), axis=-1)


def _held_out_distances(profiles: Sequence[np.ndarray]) -> np.ndarray:
    """Each cover's, from a fit without it: a fit lies closer to its own covers than to new ones."""
    fits = [_fit_profiles([p for i, p in enumerate(profiles) if i % FOLDS != fold]) for fold in range(FOLDS)]
    return np.concatenate([_distances(rows, *fits[i % FOLDS]) for i, rows in enumerate(profiles)])


def alarm_threshold(odds: Sequence[float]) -> float:
    """The level that a new clean image from the same source passes with a chance of FALSE_ALARMS.

    It passes the k-th highest of n with a chance of k / (n + 1). If n is too small for that, the
    highest is raised as for an exponential tail, whose scale the top quarter gives.
    """
    highest = np.sort(odds)[::-1]
    rank = FALSE_ALARMS * (len(odds) + 1)
    if rank >= 1:
        return float(highest[int(rank) - 1])
    quarter = len(odds) // 4
    excess = (highest[:quarter] - highest[quarter]).sum()
    return float(highest[0] + excess * (rank ** (-1 / quarter) - 1))  # allows for the scale's own error


def limits_of(model: Detector) -> dict[str, Limits]:
    """By kind of image, from the card."""
    try:
        return {kind: Limits(**fields) for kind, fields in model.card.get("calibration", {}).items()}
    except (TypeError, AttributeError) as error:
        raise ValueError(f"the calibration in the model's card is damaged: {error}") from error
