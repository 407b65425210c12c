"""How likely each change is, when a payload is embedded at the least cost.

Chances are float32 (2, N, C, H, W): those of +1, then those of -1.
"""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from ..backends import has_cpu_kernel
from .distortion import COSTS, WET, fill_costs

LSB = ("lsb-matching", "lsb-replacement")
ALGORITHMS = (*COSTS, *LSB)
OWN = "your costs"  # stands for an algorithm's name
SLACK = 1 + 1e-6  # a payload may be this many times the capacity, which is rounded
_FREE = 1e-20  # stands for a cost of 0, so that some λ prices it


def find_chances(
    covers: Tensor, algorithm: str, payloads: Sequence[float], *own: Tensor
) -> tuple[Tensor, list[float]]:
    """The chances, and each image's capacity in bits a sample. One with too little is filled.

    Covers are dense uint8 (N, C, H, W). `own` are the costs of +1 and -1.
    """
    chances = torch.empty(2, *covers.shape, dtype=torch.float32, device="cpu")
    if algorithm in LSB:
        _fill_lsb(covers, algorithm, payloads, chances)
        return chances, [1.0] * len(covers)
    if own:
        torch.stack(own, out=chances).clamp_(_FREE, WET)
    else:
        fill_costs(covers, algorithm, chances[0])
    rule = "separate" if own else "mipod" if algorithm == "mipod" else "shared"
    return chances, costs_to_chances(covers, rule, payloads, chances)


def _fill_lsb(covers: Tensor, algorithm: str, payloads: Sequence[float], chances: Tensor) -> None:
    """Half of the pixels that carry a bit have it already. The others take any way that is open."""
    up, down = chances
    if algorithm == "lsb-replacement":
        torch.sub(1, down.copy_(covers & 1), out=up)
    else:
        up.copy_(covers).neg_().add_(255).clamp_max_(1)
        down.copy_(covers).clamp_max_(1)
    chances.mul_(chances.new_tensor(payloads).view(-1, 1, 1, 1) / 2 / (up + down))


@has_cpu_kernel
def costs_to_chances(covers: Tensor, rule: str, payloads: Sequence[float], maps: Tensor) -> list[float]:
    """Works in place, and returns the capacities.

    By the rule "separate", the maps hold the costs of +1 and of -1. By "shared", the first has the cost
    of both, and by "mipod" the Fisher information, which forbids no change.
    """
    capacities = []
    for i, (cover, payload) in enumerate(zip(covers, payloads, strict=True)):
        cost = maps[: 2 if rule == "separate" else 1, i]
        allowed = (torch.stack([cover < 255, cover > 0]) | (rule == "mipod")) & (cost < WET / 2)
        ways = allowed.sum(0, dtype=torch.float32).add_(1)
        capacities.append(_mean(ways.log2()))
        full = payload > capacities[i] * SLACK
        maps[:, i] = allowed / ways if full else _search(cost, allowed, payload * math.log(2), rule)
    return capacities


def _mean(x: Tensor) -> float:
    """Torch's would round by the number of threads, and so give other stegos for the same seed."""
    return float(x.numpy().mean())


def _search(cost: Tensor, allowed: Tensor, entropy: float, rule: str) -> Tensor:
    """Chances in proportion to exp(-energy), where no change has energy 0, with this mean entropy in nats.

    The energy grows with λ cost. λ is found by Newton's method on log entropy against log λ, which is
    nearly a line, kept inside a bracket.
    """
    low, high = -50.0, 60.0
    log_lambda = math.log(2.5 * _mean(cost.amin(0).reciprocal_()))
    for _ in range(100):
        scaled = cost * math.exp(log_lambda)
        energy, growth = _mipod_energy(scaled) if rule == "mipod" else (scaled, 1)
        energy.clamp_max_(40)  # subnormal weights would be slow
        weights = energy.neg().exp_() * allowed
        partition = weights.sum(0).add_(1)
        chances = weights.div_(partition)
        parts = chances * energy
        expected = parts.sum(0)
        found = max(_mean(partition.log_()) + _mean(expected), 1e-30)
        error = math.log(found / entropy)
        if abs(error) < 1e-4:
            break
        low, high = (log_lambda, high) if error > 0 else (low, log_lambda)
        slope = _mean(parts.mul_(energy).sum(0).sub_(expected.square_()) * growth) / found
        step = log_lambda + max(-3.0, min(3.0, error / (slope + 1e-30)))
        log_lambda = step if low < step < high else (low + high) / 2
    return chances


def _mipod_energy(scaled: Tensor) -> tuple[Tensor, Tensor]:
    """The u at which u (2 + exp(u)) is `scaled`, by Newton's method, and d log u / d log scaled."""
    energy = (scaled / 3).log1p_()
    energy -= energy.log1p() * energy / (2 + energy)
    for _ in range(5):
        weight = energy.neg().exp_()
        partition = 1 + 2 * weight
        energy -= (energy * partition - scaled * weight) / (energy + partition)
    return energy, partition / (energy + partition)
