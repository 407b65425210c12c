"""Simulates optimal ±1 embedding. No message is hidden or recovered."""

import hashlib
import math
import numbers
import secrets
from typing import TypeVar

import numpy as np
import torch
from torch import Tensor

from ..spec import check_choice
from .distortion import COSTS, WET, cost_map, planes

ALGORITHMS = (*COSTS, "lsb-matching")
Array = TypeVar("Array", np.ndarray, Tensor)


def check_payload(algorithm: str, payload: float) -> None:
    check_choice("algorithm", algorithm, ALGORITHMS)
    limit = math.log2(3) if algorithm in COSTS else 1
    if not (isinstance(payload, numbers.Real) and 0 < payload <= limit):
        raise ValueError(
            f"the payload of {algorithm} must be over 0 and at most {limit:.4g} bits a pixel; got {payload!r}"
        )


def fingerprint(cover: Tensor) -> str:
    """Identifies an image by its pixels, whatever its name or file format."""
    digest = hashlib.sha256(repr(tuple(cover.shape)).encode())
    digest.update(cover.contiguous().numpy().data)
    return digest.hexdigest()[:16]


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


def change(pixels: Array, probabilities: Array, draws: Array) -> Array:
    """Applies to uint8 pixels the changes that `draws` pick, which are uniform from 0 to 1."""
    up = (draws < probabilities) & (pixels < 255)
    down = (1 - draws <= probabilities) & (pixels > 0)
    return pixels + up - down.view(pixels.dtype)


def embed_one(cover: Tensor, algorithm: str, payload: float, seed: int) -> Tensor:
    """For one uint8 (H, W) cover on the CPU. Errors speak of the cover as "it"."""
    probabilities = change_probabilities(cover, algorithm, payload).numpy()
    key = np.random.default_rng([seed % 2**64, int(fingerprint(cover), 16)])
    stego = torch.from_numpy(change(cover.numpy(), probabilities, key.random(cover.shape, np.float32)))
    if torch.equal(stego, cover):
        raise ValueError(f"{payload} bits a pixel changed none of its {cover.numel()} pixels")
    return stego


def resolve_seed(seed: int | None) -> int:
    if seed is not None and not isinstance(seed, numbers.Integral):
        raise TypeError(f"seed must be an integer or None; got {seed!r}")
    return secrets.randbits(63) if seed is None else int(seed)


def embed(covers: Tensor, algorithm: str, payload: float, seed: int | None = None) -> Tensor:
    """Stegos of uint8 (N, 1, H, W) covers, with `payload` bits a pixel.

    `algorithm` is "wow", "s-uniward", "hill" or "lsb-matching". An image's key comes from `seed` and
    its own pixels, so different covers share no key and batching changes nothing. No seed means a
    random one. A cover that cannot hold the payload raises ValueError.

    >>> covers = torch.randint(256, (2, 1, 64, 64), dtype=torch.uint8)
    >>> (embed(covers, "wow", 0.4, seed=1).int() - covers).unique().tolist()
    [-1, 0, 1]
    """
    check_payload(algorithm, payload)
    images, seed = planes(covers), resolve_seed(seed)
    stegos = torch.empty_like(images, memory_format=torch.contiguous_format)
    for i, cover in enumerate(images):
        try:
            stegos[i] = embed_one(cover, algorithm, payload, seed)
        except ValueError as error:
            raise ValueError(f"cannot embed in image {i}: {error}") from None
    return stegos.view(covers.shape).to(covers.device)
