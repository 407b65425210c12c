"""What clean images look like to a detector, and the network's test against that."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from itertools import chain
from typing import Any, NamedTuple, Self

import numpy as np
from numpy.typing import ArrayLike

from ..models import Detector
from .excuses import NoiseRule, Probe
from .network import Scores
from .results import NETWORK, Outcome, Result
from .tails import alarm_threshold

FALSE_ALARMS = 0.009  # of a budget of 1%: the tests that need no calibration have the rest
# The shares of clean images that fall beyond each of the other limits.
DOUBTFUL, UNFAMILIAR, UNUSUAL, EDITED_ALARMS = 0.05, 0.02, 0.05, 0.02
MISSES, MOST_DOUBTFUL = 0.1, 0.15  # to let no more trial stegos pass, up to so many clean images are doubted
FOLDS, RIDGE = 5, 0.01
_RETIRED = "grain_below", "least_response"  # in the cards of earlier versions


class Sample(NamedTuple):
    """What calibration keeps of a clean image."""

    odds: float
    pixels: int
    excused: bool  # other tests would keep a high score from being called stego
    probe: Probe | None  # only if the score may count


@dataclass
class Study:
    """Of one cover, in all of its sizes."""

    plain: list[Sample] = field(default_factory=list)
    edited: list[Sample] = field(default_factory=list)
    trials: list[tuple[Probe, Probe]] = field(default_factory=list)  # its probes, embedded in and noisy
    profiles: list[np.ndarray] = field(default_factory=list)  # of all: none of this makes it another source


@dataclass(frozen=True)
class Limits:
    """For images of one kind. Scores are in log-odds."""

    covers: int
    same_source: bool  # then a score over the threshold has no innocent explanation
    least_pixels: int
    cover_below: float
    stego_above: float
    farthest: float  # from the centre of the profiles, once whitened
    centre: list[float]
    whitening: list[list[float]]
    noise: Sequence[Any] = ()  # the fields of a NoiseRule
    farthest_stego: float | None = None  # nearer than `farthest`: few covers out there tested the threshold

    @classmethod
    def fit(cls, covers: Sequence[Study], same_source: bool = False) -> Self:
        plain, edited = (
            list(chain(*parts)) for parts in zip(*((c.plain, c.edited) for c in covers), strict=True)
        )
        usual = max(0.0, float(np.quantile([sample.odds for sample in plain], 1 - DOUBTFUL)))
        trials = [trial for cover in covers for trial in cover.trials]
        rule = NoiseRule.fit(trials, usual)

        def counted(sample: Sample) -> float:
            """A score that would be excused is no false alarm."""
            noisy = sample.probe is not None and rule.examine(sample.probe).outcome == "unsure"
            return min(sample.odds, usual) if (sample.excused or noisy) and not same_source else sample.odds

        if edited:  # these show the tail that a few covers would leave to guesswork
            threshold = max(
                float(np.quantile(list(map(counted, samples)), 1 - chance, method="weibull"))
                for samples, chance in ((plain, FALSE_ALARMS), (edited, EDITED_ALARMS))
            )
        else:
            threshold = alarm_threshold([max(map(counted, cover.plain)) for cover in covers], FALSE_ALARMS)
        profiles = [np.array(cover.profiles, float) for cover in covers]
        centre, whitening = _fit_profiles(profiles)
        distances = _held_out_distances(profiles)
        smallest = min(*(sample.pixels for sample in plain), 256 * 256)
        return cls(
            covers=len(covers),
            same_source=same_source,
            least_pixels=smallest // 2,  # fewer give too noisy a score
            cover_below=min(threshold, usual, _clear_of_stegos(plain, trials)),
            stego_above=threshold,
            farthest=float(np.quantile(distances, 1 - UNFAMILIAR)),
            centre=centre.tolist(),
            whitening=whitening.tolist(),
            noise=list(rule),
            farthest_stego=float(np.quantile(distances, 1 - UNUSUAL)),
        )

    @property
    def threshold(self) -> float:
        """`stego_above` as a score."""
        return (1 + math.tanh(self.stego_above / 2)) / 2

    def examine(self, scores: Scores) -> Result:
        def result(outcome: Outcome, reason: str | None = None) -> Result:
            return Result(NETWORK, outcome, reason, scores.score, self.threshold)

        high = scores.odds > self.stego_above
        if scores.pixels[0].numel() < self.least_pixels:
            return result("unsure", f"it is too small: the threshold holds from {self.least_pixels:,} pixels")
        farthest = self.farthest
        if high:
            farthest = math.inf if self.same_source else self.farthest_stego or farthest
        if _distances(scores.profile, self.centre, self.whitening) > farthest:
            return result("unsure", "it is unlike the images that the model was calibrated on")
        if high:
            return result("failed", "its score is over the threshold")
        if scores.odds > self.cover_below:
            return result("unsure", "its score is under the threshold, but too high to rule embedding out")
        return result("passed")


def _clear_of_stegos(plain: Sequence[Sample], trials: Sequence[tuple[Probe, Probe]]) -> float:
    """In a grainy image, cover and stego both score about even, and such a score clears neither."""
    if not trials:
        return math.inf
    few_stegos = np.quantile([stego.odds[0] for stego, _ in trials], MISSES)
    return float(max(few_stegos, np.quantile([sample.odds for sample in plain], 1 - MOST_DOUBTFUL)))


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


def limits_of(model: Detector) -> dict[str, Limits]:
    """By kind of image, from the card."""
    try:
        return {
            kind: Limits(**{name: value for name, value in fields.items() if name not in _RETIRED})
            for kind, fields in model.card.get("calibration", {}).items()
        }
    except (TypeError, AttributeError) as error:
        raise ValueError(f"the calibration in the model's card is damaged: {error}") from error
