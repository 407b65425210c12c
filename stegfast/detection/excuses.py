"""The two tests that look for an innocent cause of a high score: uniform noise, and unused levels."""

from collections.abc import Iterable, Sequence
from typing import NamedTuple, Self

import numpy as np
import torch
from numpy.lib.stride_tricks import sliding_window_view
from torch import Tensor

from ..data.mixture import grainier
from .network import Scores
from .pixels import is_extreme, mosaic, roughness
from .results import UNIFORM_NOISE, UNUSED_LEVELS, Result
from .tails import alarm_threshold

PATCH, MOST_PATCHES = 16, 4096
FAINT = 0.3  # a deviation that moves a tenth of the pixels, as LSB matching at 0.2 bpp does
MISTAKES = 0.03  # of the noisy trials that score over the usual; many of those stay under the threshold
LEAST_TRIALS = 15  # of each kind, to fit a rule


class Probe(NamedTuple):
    """Adaptive embedding spares an image's flattest places. Noise and LSB matching do not."""

    odds: tuple[float, float, float]  # of the image; of its smoothest quarter; and of that with noise added
    adaptive: float  # the model's own view, if it has one
    spared: bool | None  # whether its flat places are untouched, if it has any that show it

    @property
    def features(self) -> np.ndarray:
        """The log-odds, also compressed: those of a very smooth image are all large."""
        return np.r_[self.odds, np.arcsinh(self.odds), np.arcsinh(self.adaptive)]


def probe(scores: Scores) -> Probe:
    pixels = scores.pixels.numpy()
    side = min(PATCH, *pixels.shape[1:])
    windows = sliding_window_view(pixels, (side, side), (1, 2))[:, ::side, ::side].transpose(1, 2, 0, 3, 4)
    places = np.arange(count := windows.shape[0] * windows.shape[1])[:: 1 + count // MOST_PATCHES]
    patches = windows[np.divmod(places, windows.shape[1])]  # (N, planes, side, side)
    rough, clipped = roughness(patches).mean((1, 2, 3)), is_extreme(patches).mean((1, 2, 3))
    spared = True if (rough == 0).sum() >= 8 else False if (clipped > 0.8).sum() >= 32 else None

    telling = (rough > 0.05) & (clipped < 0.1)
    smoothest = np.argsort(np.where(telling, rough, np.inf), kind="stable")[: max(1, telling.sum() // 4)]
    smooth = _joined(patches[smoothest], scores)
    noisy = grainier(smooth, FAINT, np.random.default_rng(0))
    odds = scores.reading.odds, scores.model.scan(smooth).odds, scores.model.scan(noisy).odds
    return Probe(odds, scores.reading.adaptive, spared)


def _joined(patches: np.ndarray, scores: Scores) -> Tensor:
    """A square of them; or the image's own shape, if the model takes no such square."""
    count, planes, side, _ = patches.shape
    height = width = side * min(16, max(2, int(np.sqrt(count))))
    try:
        scores.model.check_size(height, width)
    except ValueError:
        height, width = scores.pixels.shape[1:]
    rows, columns = -(-height // side), -(-width // side)
    picked = patches[np.arange(rows * columns) * count // (rows * columns)]
    joined = picked.reshape(rows, columns, planes, side, side).transpose(2, 0, 3, 1, 4)
    return torch.from_numpy(joined.reshape(planes, rows * side, -1)[:, :height, :width].copy())


class NoiseRule(NamedTuple):
    """Where no flat place tells, adaptive embedding gives features whose weighted sum is over `least`.

    By default, added noise must raise the smooth places' log-odds by 1.
    """

    weights: Sequence[float] = (0.0, -1.0, 1.0, 0.0, 0.0, 0.0, 0.0)
    least: float = 1.0

    @classmethod
    def fit(cls, trials: Sequence[tuple[Probe, Probe]], usual: float) -> Self:
        """Logistic regression between the embedded and the noisy covers that score over the `usual`."""
        from sklearn.linear_model import LogisticRegression  # slow to import, and `detect` does not need it

        def high(probes: Iterable[Probe]) -> np.ndarray:
            ranked = sorted((each for each in probes if each.spared is None), reverse=True)
            count = max(LEAST_TRIALS, sum(each.odds[0] > usual for each in ranked))
            return np.array([each.features for each in ranked[:count]])

        a, b = high(trial[0] for trial in trials), high(trial[1] for trial in trials)
        if min(len(a), len(b)) < LEAST_TRIALS:
            return cls()
        labels = np.repeat([1, 0], [len(a), len(b)])
        weights = LogisticRegression(solver="newton-cholesky").fit(np.r_[a, b], labels).coef_[0]
        return cls(weights.tolist(), alarm_threshold((b @ weights).tolist(), MISTAKES))

    def examine(self, found: Probe) -> Result:
        shortfall = float(self.least - np.dot(self.weights, found.features))
        figures = (shortfall, 0.0) if found.spared is None else (None, None)
        if shortfall <= 0 if found.spared is None else found.spared:
            return Result(UNIFORM_NOISE, "passed", None, *figures)
        reason = "its score is high, but that may be faint uniform noise, which looks like LSB matching"
        return Result(UNIFORM_NOISE, "unsure", reason, *figures)


def examine_levels(planes: np.ndarray) -> Result:
    """Embedding would fill the gaps that a stretch, a poster or a palette leaves in a histogram."""

    def has_gaps(plane: np.ndarray) -> bool:
        counts = np.trim_zeros(np.bincount(plane.ravel()))
        fewer, more = np.sort([counts[1:], counts[:-1]], 0)
        drops = fewer[(more > 100) & (fewer < more / 3)]  # from a common level to a rare one beside it
        return len(drops) >= 2 and (drops == 0).mean() > 2 / 3

    if not all(map(has_gaps, mosaic(planes, 1024))):
        return Result(UNUSED_LEVELS, "passed")
    reason = "its score is high, but it has unused levels, which embedding would have filled"
    return Result(UNUSED_LEVELS, "unsure", reason)
