"""How well scores tell stegos from covers."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import scipy.stats
from sklearn.metrics import auc, roc_curve

TITLES = {
    "accuracy": "accuracy",
    "tpr": "true positive rate",
    "fpr": "false positive rate",
    "pe": "least total error, P_E",
    "auc": "area under the ROC curve",
    "md5": "missed at 5% false alarms",
    "wauc": "ALASKA's weighted AUC",
}
RESAMPLES = 500


class Estimate(NamedTuple):
    """A figure with its 95% confidence interval."""

    value: float
    low: float
    high: float


def roc(scores: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """False and true positive rates. `scores` is (pairs, 2): the log-odds of a cover and its stego."""
    fpr, tpr, _ = roc_curve(np.tile([0, 1], len(scores)), scores.ravel(), drop_intermediate=False)
    return fpr, tpr


def figures(scores: np.ndarray) -> dict[str, float]:
    """The figures of TITLES. The first three call a positive score stego; the rest sweep the threshold."""
    (false_alarms, detections), (fpr, tpr) = (scores > 0).mean(0), roc(scores)
    values = [
        (1 - false_alarms + detections) / 2,
        detections,
        false_alarms,
        (fpr + 1 - tpr).min() / 2,
        auc(fpr, tpr),
        1 - tpr[fpr <= 0.05].max(),
        _weighted_auc(fpr, tpr),
    ]
    return dict(zip(TITLES, map(float, values), strict=True))


def _weighted_auc(fpr: np.ndarray, tpr: np.ndarray) -> float:
    """The area under a true positive rate of 0.4 counts twice, and the whole is scaled to at most 1."""
    knee = int(np.searchsorted(tpr, 0.4))
    crossing = np.interp(0.4, tpr[knee - 1 : knee + 1], fpr[knee - 1 : knee + 1])
    fpr, tpr = np.insert(fpr, knee, crossing), np.insert(tpr, knee, 0.4)
    return auc(fpr, tpr + np.minimum(tpr, 0.4)) / 1.4


def cross_entropy(scores: np.ndarray) -> float:
    return float(np.logaddexp(0, scores * [1, -1]).mean())


def estimates(scores: np.ndarray) -> dict[str, Estimate]:
    """Intervals come from resampling whole pairs, since a cover and its stego score much alike.

    The two rates take Wilson's interval, which stays honest when no error was seen.
    """
    random, count = np.random.default_rng(0), len(scores)
    samples = [list(figures(scores[random.integers(count, size=count)]).values()) for _ in range(RESAMPLES)]
    bounds: dict[str, Sequence[float]] = dict(
        zip(TITLES, np.quantile(samples, [0.025, 0.975], axis=0).T, strict=True)
    )
    for name, hits in zip(("fpr", "tpr"), (scores > 0).sum(0), strict=True):
        bounds[name] = scipy.stats.binomtest(int(hits), count).proportion_ci(method="wilson")
    return {name: Estimate(value, *map(float, bounds[name])) for name, value in figures(scores).items()}
