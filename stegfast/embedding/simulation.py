"""Simulates optimal ±1 embedding. No message is hidden or recovered."""

import hashlib
import numbers
import secrets
from typing import TypeVar

import numpy as np
import torch
from torch import Tensor

from .distortion import planes
from .probabilities import change_probabilities, check_payload

Array = TypeVar("Array", np.ndarray, Tensor)


def fingerprint(cover: Tensor) -> str:
    """Identifies an image by its pixels, whatever its name or file format."""
    digest = hashlib.sha256(repr(tuple(cover.shape)).encode())
    digest.update(cover.contiguous().numpy().data)
    return digest.hexdigest()[:16]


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
