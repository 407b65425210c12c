"""The ensemble classifier of Kodovský, Fridrich and Holub, as a scikit-learn estimator."""

import warnings
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple, Self

import numpy as np
import torch
from numpy.typing import ArrayLike
from scipy.optimize import minimize_scalar
from scipy.special import expit
from sklearn.base import BaseEstimator, ClassifierMixin
from sklearn.utils import check_consistent_length, check_random_state
from sklearn.utils.multiclass import check_classification_targets
from sklearn.utils.validation import check_is_fitted, validate_data
from torch import Tensor

from ..progress import Bar
from . import discriminants

MIN_LEARNERS, MAX_LEARNERS = 25, 500
TOLERANCE = 0.005  # a change of the out-of-bag error that is too small to chase


class Trial(NamedTuple):
    """An ensemble with one size of subspace."""

    subspaces: np.ndarray  # (L, d)
    weights: np.ndarray  # (L, d)
    thresholds: np.ndarray  # (L,)
    errors: list[float]  # out of bag, after each learner
    votes: np.ndarray  # each sample's mean vote, out of bag


class FLDEnsemble(ClassifierMixin, BaseEstimator):
    """A majority vote of Fisher linear discriminants, each on random features and a bootstrap of the pairs.

    Args:
        n_estimators: the number of learners. By default they are added until the out-of-bag error settles.
        max_features: how many features each one sees. By default, a search finds the lowest such error.
        random_state: as in scikit-learn.
        verbose: show progress on standard error.

    Attributes:
        oob_error_: the share of samples that are misjudged by the learners that did not draw them.
        search_: that error for each `max_features` that was tried.
        subspaces_, weights_, thresholds_: a row for each learner.
        odds_per_vote_: what turns `decision_function` into log-odds; it is fitted out of bag.
    """

    def __init__(
        self,
        n_estimators: int | None = None,
        max_features: int | None = None,
        *,
        random_state: int | np.random.RandomState | None = None,
        verbose: bool = False,
    ) -> None:
        self.n_estimators, self.max_features = n_estimators, max_features
        self.random_state, self.verbose = random_state, verbose

    def fit(self, X: ArrayLike, y: ArrayLike, groups: ArrayLike | None = None) -> Self:
        """Fits (samples, features) with two classes. A float32 or float64 matrix is not copied.

        A cover and its stego are drawn together. If the classes are equally large, the i-th sample of one
        is paired with the i-th of the other. Otherwise, or after shuffling, label each pair in `groups`.
        """
        matrix, y = validate_data(self, X, y, dtype=[np.float64, np.float32])
        check_classification_targets(y)
        self.classes_, labels = np.unique(y, return_inverse=True)
        if (count := len(self.classes_)) != 2:
            raise ValueError(f"Only binary classification is supported; got {count} class(es)")
        for name, most in (("n_estimators", np.inf), ("max_features", self.n_features_in_)):
            value = getattr(self, name)
            if value is not None and not (isinstance(value, int | np.integer) and 1 <= value <= most):
                raise ValueError(f"{name} must be None or a whole number from 1 to {most}; got {value!r}")
        x, pairs = _shared(matrix), _pairs(labels, groups)
        random = np.random.default_rng(check_random_state(self.random_state).randint(2**31))
        trials: dict[int, Trial] = {}

        def error_at(size: int) -> float:
            with Bar(f"ensemble on {size} features", self.verbose) as bar:
                trials[size] = _grow(x, labels, pairs, size, self.n_estimators, random, bar)
            return trials[size].errors[-1]

        sizes = self.max_features
        self.search_ = {sizes: error_at(sizes)} if sizes else search(error_at, self.n_features_in_)
        best = trials[min(self.search_, key=self.search_.__getitem__)]
        self.subspaces_, self.weights_, self.thresholds_ = best.subspaces, best.weights, best.thresholds
        self.oob_error_, self.odds_per_vote_ = best.errors[-1], _odds_per_vote(best.votes, labels)
        return self

    def decision_function(self, X: ArrayLike) -> np.ndarray:
        """The mean vote, from about -1 to 1. Over 0 means `classes_[1]`."""
        check_is_fitted(self)
        matrix = validate_data(self, X, dtype=[np.float64, np.float32], reset=False)
        return discriminants.vote(
            *map(_shared, (matrix, self.subspaces_, self.weights_, self.thresholds_))
        ).numpy()

    def predict(self, X: ArrayLike) -> np.ndarray:
        second = self.decision_function(X) > 0
        return self.classes_[second.astype(int)]

    def predict_proba(self, X: ArrayLike) -> np.ndarray:
        return expit(np.outer(self.decision_function(X), [-self.odds_per_vote_, self.odds_per_vote_]))

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.classifier_tags.multi_class = False
        return tags


def _shared(array: np.ndarray) -> Tensor:
    with warnings.catch_warnings(
        action="ignore", category=UserWarning
    ):  # of read-only arrays, which are only read
        return torch.from_numpy(array if min(array.strides) >= 0 else array.copy())


def _pairs(labels: np.ndarray, groups: ArrayLike | None) -> np.ndarray:
    """Each sample's number among the units that are drawn."""
    if groups is not None:
        check_consistent_length(labels, groups)
        return np.unique(np.asarray(groups), return_inverse=True)[1]
    if 2 * labels.sum() != len(labels):
        return np.arange(len(labels))
    return np.where(labels, labels.cumsum(), (1 - labels).cumsum()) - 1


def _bootstraps(labels: np.ndarray, pairs: np.ndarray, random: np.random.Generator) -> Iterator[np.ndarray]:
    """(2, N): how often each class drew each sample."""
    count, members = pairs.max() + 1, np.stack([labels == 0, labels == 1])
    while True:
        draws = np.bincount(random.integers(count, size=count), minlength=count)[pairs] * members
        if draws.any(1).all():
            yield draws


def _grow(
    x: Tensor,
    labels: np.ndarray,
    pairs: np.ndarray,
    size: int,
    count: int | None,
    random: np.random.Generator,
    bar: Bar,
) -> Trial:
    learners, errors, (votes, voters) = [], [], np.zeros((2, len(x)))
    part = torch.from_numpy(np.empty((len(x), size)))  # NumPy asks for huge pages
    for draws in _bootstraps(labels, pairs, random):
        subspace = np.sort(random.choice(x.shape[1], size, replace=False))
        learner = discriminants.fit(x, subspace.tolist(), draws, part)
        learners.append((subspace, learner.weights.numpy(), learner.threshold))
        unseen = ~draws.any(0)
        votes += unseen * np.sign(learner.margins)
        voters += unseen
        errors.append(float(np.mean(1 - np.sign(votes) * (2 * labels - 1)) / 2))  # a tie is half an error
        bar.update(len(errors) / (count or MAX_LEARNERS), f"out-of-bag error {errors[-1]:.1%}")
        if len(errors) == count if count else has_settled(errors):
            break
    subspaces, weights, thresholds = map(np.array, zip(*learners, strict=True))
    return Trial(subspaces, weights, thresholds, errors, votes / voters.clip(1))


def has_settled(errors: list[float]) -> bool:
    """Whether the moving means of five among the last 50 errors hardly differ."""
    if len(errors) < MIN_LEARNERS:
        return False
    return len(errors) == MAX_LEARNERS or np.ptp(np.convolve(errors[-50:], [0.2] * 5, "valid")) < TOLERANCE


def search(error_at: Callable[[int], float], features: int) -> dict[int, float]:
    """The error at each size of subspace that it tries. It walks up from small sizes, which are cheap."""
    errors: dict[int, float] = {}
    step = 1 if features < 10 else min(200, features // 4)
    wanted = [step, 2 * step, 3 * step]
    while True:
        errors |= {size: error_at(size) for size in wanted if 0 < size <= features and size not in errors}
        sizes = sorted(errors)
        best = min(sizes, key=errors.__getitem__)
        place, error = sizes.index(best), errors[best]
        if step == 1 or error == 0:
            return errors
        if best == sizes[-1] and best + step <= features:
            wanted = [best + step]
            continue
        if place:
            around = np.mean([errors[size] for size in sizes[place - 1 : place + 2 : 2]])
            if error >= 0.98 * around or around - error < TOLERANCE or step < 0.05 * best:
                return errors
        step //= 2
        wanted = [best - step, best + step]


def _odds_per_vote(votes: np.ndarray, labels: np.ndarray) -> float:
    """Logistic regression through the origin, so that odds and majority agree."""
    agreement = votes * (2 * labels - 1)
    return float(minimize_scalar(lambda k: np.logaddexp(0, -k * agreement).sum(), bounds=(0.1, 10)).x)
