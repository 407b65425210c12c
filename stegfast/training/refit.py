"""Fits a network's last layer to whole images, once the rest has learnt from crops.

A whole image holds more evidence than a crop, so the log-odds that suit crops are too timid, and off centre.
"""

from collections.abc import Iterable

import numpy as np
import torch
from sklearn.linear_model import LogisticRegression
from sklearn.model_selection import GridSearchCV, KFold
from torch import Tensor, nn

from ..models import Detector, Network
from ..models.detector import scoring

LEAST_PAIRS = 32
FREEDOMS = 0.1, 3, 16, 60  # to choose from: the prior's variance for the changes, summed over the weights
OWN_SPREAD = 300  # the network's own log-odds enter this large, so that their factor is all but free


def last_layer(model: Detector) -> nn.Linear | None:
    """That of a built-in network, if it is linear and learns."""
    last = list(model.head.modules())[-1] if isinstance(model, Network) else None
    suits = isinstance(last, nn.Linear) and [p.requires_grad for p in last.parameters()] == [True, True]
    return last if suits else None  # type: ignore[return-value]


@torch.no_grad()
def refit(model: Detector, pairs: Iterable[Tensor]) -> None:
    """By logistic regression on (2, planes, H, W) pairs, drawn towards a multiple of the present weights."""
    last, seen = last_layer(model), []
    assert last is not None
    with scoring(model), last.register_forward_pre_hook(lambda _, inputs: seen.append(inputs[0])):
        for pair in pairs:
            model(pair)
    if len(seen) < LEAST_PAIRS:
        return
    rows = torch.cat(seen).cpu().double().numpy()
    weight = (last.weight[1] - last.weight[0]).cpu().double().numpy()
    if not np.isfinite(odds := rows @ weight).all():
        return  # validation names the cause
    # Each column is a direction in which the weights may move.
    moves = np.c_[OWN_SPREAD * weight / (odds.std() + 1e-6), np.diag(1 / (rows.std(0) + 1e-3))]
    centre, labels = rows.mean(0), np.tile([0, 1], len(seen))
    priors = {"alpha": [len(weight) / freedom for freedom in FREEDOMS]}
    search = GridSearchCV(
        LogisticRegression(solver="newton-cholesky"), priors, scoring="neg_log_loss", cv=KFold(4)
    )
    fit = search.fit((rows - centre) @ moves, labels).best_estimator_
    weight = moves @ fit.coef_[0]
    for part, value in ((last.weight, weight), (last.bias, fit.intercept_[0] - centre @ weight)):
        part[1] = part[0] + torch.tensor(value).to(part)
