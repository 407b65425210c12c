"""The ensemble of Fisher discriminants."""

import numpy as np
import pytest
import torch
from sklearn.discriminant_analysis import LinearDiscriminantAnalysis
from sklearn.utils.estimator_checks import check_estimator

from stegfast.features import FLDEnsemble, discriminants, ensemble, reference
from stegfast.kernels import cpu

from .common import threads


def pairs(count, width=60, shift=0.25, seed=0):
    """Covers, then stegos that differ from them far less than covers do from each other."""
    random = np.random.default_rng(seed)
    covers = random.normal(size=(count, width))
    stegos = covers + shift + 0.1 * random.normal(size=covers.shape)
    return np.vstack([covers, stegos]).astype(np.float32), np.repeat([0, 1], count)


def problem(samples, width):
    x = torch.randn(samples, width, dtype=torch.float64)
    draws = torch.randint(3, (samples,)) * (torch.arange(samples) % 2 == torch.arange(2)[:, None])
    shares = draws.double() / draws.sum(1, keepdim=True)
    return x, shares, shares @ x


@pytest.mark.parametrize(("samples", "width"), [(20, 1), (50, 7), (700, 97), (900, 221)])
def test_the_kernel(instruction_set, samples, width):
    arguments = *problem(samples, width), 1e-3, 1e-2
    with threads(3):
        found = cpu.fisher_weights(*arguments)
    torch.testing.assert_close(found, reference.fisher_weights(*arguments), atol=1e-12, rtol=0)
    assert torch.equal(found, cpu.fisher_weights(*arguments))
    assert (
        cpu.fisher_weights(*arguments[:3], -100, 0)
        is reference.fisher_weights(*arguments[:3], -100, 0)
        is None
    )


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_taking_columns(instruction_set, dtype):
    samples, columns = torch.randn(701, 90, dtype=dtype), list(range(1, 90))[::-1]
    for x in (samples, samples.T.contiguous().T):
        for kernels in (cpu, reference):
            with threads(3):
                kernels.take_columns(x, columns, 5, out := torch.full((701, 89), torch.nan).double())
            assert torch.equal(out, (samples.double() - samples[5]).flip(1)[:, :-1])


def test_the_reference_against_scikit_learn():
    x, y = pairs(100, 9)
    drawn = np.random.default_rng(0).integers(100, size=100)
    rows = np.r_[drawn, 100 + drawn]
    shares = torch.from_numpy(np.bincount(rows, minlength=200) * (y == [[0], [1]]) / 100)
    samples = torch.from_numpy(x).double()
    found = reference.fisher_weights(samples, shares, shares @ samples, 0, 0)
    expected = LinearDiscriminantAnalysis("lsqr").fit(samples[rows], y[rows]).coef_[0]
    np.testing.assert_allclose(2 * found, expected, atol=1e-10)  # it takes the mean of the two scatters


@pytest.mark.parametrize("seed", range(5))
def test_the_cut_makes_the_fewest_errors(seed):
    random = np.random.default_rng(seed)
    values, labels, counts = (random.integers(most, size=40) for most in (12, 2, 3))

    def errors(sign, cut):
        return counts @ ((sign * (values - cut) > 0) != labels)

    found = discriminants.best_cut(values.astype(float), counts * (labels == [[0], [1]]))
    assert found[1] not in values[counts > 0]
    cuts = np.arange(values[counts > 0].min(), values[counts > 0].max()) + 0.5
    assert errors(*found) == min(errors(sign, cut) for sign in (1, -1) for cut in cuts)


def test_the_out_of_bag_error_foretells_the_test_error():
    fitted = FLDEnsemble(random_state=0).fit(*pairs(400))
    x, y = pairs(2000, seed=1)
    assert 0.15 < 1 - fitted.score(x, y) < 0.21  # the best possible is 0.167
    assert (
        fitted.oob_error_ == min(fitted.search_.values()) == pytest.approx(1 - fitted.score(x, y), abs=0.04)
    )
    assert fitted.predict_proba(x).max(1).mean() == pytest.approx(fitted.score(x, y), abs=0.05)
    votes = np.sign(
        np.einsum("nld,ld->nl", x[:, fitted.subspaces_], fitted.weights_) - fitted.thresholds_
    ).sum(1)
    assert np.abs(fitted.decision_function(x) * len(fitted.weights_) - votes).max() < 1


def test_pairs_are_drawn_together():
    """A learner that drew a stego but not its cover would learn that cover's content, and misjudge it."""
    x, y = pairs(60, 100, shift=0.02)
    order, model = np.random.default_rng(0).permutation(120), FLDEnsemble(40, 50, random_state=0)
    interleaved = np.arange(120).reshape(2, 60).T.ravel()
    assert model.fit(x, y).oob_error_ == model.fit(x[interleaved], y[interleaved]).oob_error_ < 0.55
    assert model.fit(x[order], y[order], groups=order % 60).oob_error_ < 0.55
    assert model.fit(x[order], y[order]).oob_error_ > 0.7


def test_constant_and_repeated_features():
    x, y = pairs(100, 4, shift=3)
    x = np.hstack([np.full((200, 1), 1e6 / 3), 1e6 * x, 1e6 * x])
    fitted = FLDEnsemble(5, 9, random_state=0).fit(x, y)
    assert not fitted.weights_[:, 0].any() and fitted.score(x, y) > 0.98
    assert not FLDEnsemble(3, 1).fit(x[:, :1], y).decision_function(x[:, :1]).any()


@pytest.mark.parametrize(
    ("best", "width", "tried"),
    [
        (800, 5000, [200, 400, 600, 800, 1000, 700, 900, 750, 850, 775, 825]),
        (5000, 700, [175, 350, 525, 700, 613, 657]),
        (1, 40, [10, 20, 30, 5, 15, 3, 7, 2, 4]),
        (2, 2, [1, 2]),
    ],
)
def test_the_search(best, width, tried):
    assert (
        list(ensemble.search(lambda size: 0.1 + 0.2 * abs(size - best) / best / (1 + size / best), width))
        == tried
    )


def test_when_it_stops_adding_learners():
    assert not ensemble.has_settled([0.3] * 24) and ensemble.has_settled([0.3] * 25)
    assert not ensemble.has_settled([0.4] + [0.3] * 49) and ensemble.has_settled([0.4] + [0.3] * 50)
    assert ensemble.has_settled(list(np.linspace(0.5, 0, 500)))


def test_it_keeps_scikit_learns_conventions():
    check_estimator(FLDEnsemble(9, random_state=0), on_skip=None)
    with pytest.raises(ValueError, match=r"max_features .* from 1 to 60; got 61"):
        FLDEnsemble(max_features=61).fit(*pairs(5))
