"""Draws the changes that turn a cover into a stego."""

import hashlib
import numbers
import secrets
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from ..backends import has_cpu_kernel


def fingerprint(cover: Tensor) -> str:
    """Identifies an image by its pixels, whatever its name or file format. (1, H, W) counts as (H, W)."""
    shape = cover.shape[1:] if cover.shape[:-2] == (1,) else cover.shape
    digest = hashlib.sha256(repr(tuple(shape)).encode())
    digest.update(cover.contiguous().numpy().data)
    return digest.hexdigest()[:16]


def resolve_seed(seed: int | None) -> int:
    if seed is not None and not isinstance(seed, numbers.Integral):
        raise TypeError(f"seed must be an integer or None; got {seed!r}")
    return secrets.randbits(63) if seed is None else int(seed)


def key_of(cover: Tensor, seed: int) -> np.random.SeedSequence:
    """One stream runs through all of a cover's planes, so equal planes get different changes."""
    return np.random.SeedSequence([seed % 2**64, int(fingerprint(cover), 16)])


def change(
    pixels: Tensor, plus: Tensor, minus: Tensor, draws: Tensor, flipping: Tensor | None = None
) -> Tensor:
    """Applies to uint8 pixels the changes that `draws` pick, which are uniform from 0 to 1.

    At 0 and 255, and wherever `flipping` is true, either change flips the last bit, and so cannot wrap.
    """
    up, down = (draws < plus).view(torch.uint8), (1 - draws <= minus).view(torch.uint8)
    flips = pixels + 1 < 2  # 255 wraps to 0
    if flipping is not None:
        flips |= flipping
    return torch.where(flips, pixels ^ (up | down), pixels + up - down)


@has_cpu_kernel
def draw_stegos(covers: Tensor, chances: Tensor, keys: Sequence[np.random.SeedSequence], out: Tensor) -> None:
    for cover, plus, minus, key, stego in zip(covers, chances[0], chances[1], keys, out, strict=True):
        draws = np.random.Generator(np.random.PCG64(key)).random(cover.shape, np.float32)
        stego.copy_(change(cover, plus, minus, torch.from_numpy(draws)))
