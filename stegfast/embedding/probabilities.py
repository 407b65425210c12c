"""How likely each change is, when a payload is embedded at the least cost."""

import math
import numbers

import numpy as np
import torch
from torch import Tensor

from ..spec import check_choice
from .distortion import COSTS, WET, cost_map

ALGORITHMS = (*COSTS, "lsb-matching")


def check_payload(algorithm: str, payload: float) -> None:
    check_choice("algorithm", algorithm, ALGORITHMS)
    limit = math.log2(3) if algorithm in COSTS else 1
    if not (isinstance(payload, numbers.Real) and 0 < payload <= limit):
        raise ValueError(
            f"the payload of {algorithm} must be over 0 and at most {limit:.4g} bits a pixel; got {payload!r}"
        )


def change_probabilities(cover: Tensor, algorithm: str, payload: float) -> Tensor:
    """float32 (H, W): the chance of each change, +1 or -1, that keeps the pixel within 0..255."""
    ways = torch.from_numpy(2 - (cover.numpy() + np.uint8(1) < 2).astype(np.float32))  # 255 wraps to 0
    if algorithm == "lsb-matching":
        return payload / 2 / ways
    cost = cost_map(cover, algorithm)
    if cost.max() >= WET / 2:
        ways.masked_fill_(cost >= WET / 2, 0)
    capacity = _mean((ways + 1).log2_())
    if payload > capacity * (1 + 1e-6):
        raise ValueError(
            f"it is too flat or saturated for {payload} bpp: under {algorithm} it holds {capacity:.3g}"
        )
    return _gibbs(cost.flatten(), ways.flatten(), payload * math.log(2)).view(cover.shape)


def _mean(x: Tensor) -> float:
    """Torch's would round by the number of threads, and so give other stegos for the same seed."""
    return float(x.numpy().mean())


def _gibbs(cost: Tensor, ways: Tensor, entropy: float) -> Tensor:
    """exp(-λ cost) / (1 + ways exp(-λ cost)), at the λ that gives this mean entropy in nats.

    Newton's method on log entropy against log λ, which is nearly a line, kept inside a bracket.
    """
    low, high = -50.0, 30.0
    log_lambda = math.log(2.5 * _mean(cost.reciprocal()))
    for _ in range(100):
        energy = (cost * -math.exp(log_lambda)).clamp_min_(-40)  # subnormal weights would be slow
        weight = energy.exp()
        partition = (weight * ways).add_(1)
        each = weight.div_(partition)
        expected = (each * ways).mul_(energy)
        found = max(_mean(partition.log()) - _mean(expected), 1e-30)
        error = math.log(found / entropy)
        if abs(error) < 1e-4:
            break
        low, high = (log_lambda, high) if error > 0 else (low, log_lambda)
        slope = _mean(expected.mul_(energy).div_(partition)) / found
        step = log_lambda + max(-3.0, min(3.0, error / (slope + 1e-30)))
        log_lambda = step if low < step < high else (low + high) / 2
    return each.mul_(ways.clamp_max(1))
