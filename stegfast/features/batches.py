"""What the feature functions share: checking a batch, and taking it a few images at a time."""

from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor

from .. import backends

Images = Tensor | np.ndarray


def on_kernels() -> bool:
    """Rich models are computed on the CPU, wherever their images lie."""
    return backends.resolve(torch.empty(0, device="cpu"), torch.float32) == "cpu"


def as_tensor(x: Images) -> Tensor:
    if isinstance(x, np.ndarray):
        return torch.from_numpy(np.require(x, requirements=["C", "W"]))
    if not isinstance(x, Tensor):
        raise TypeError(f"expected a tensor or an array; got {type(x).__name__}")
    return x.detach()


def check_images(x: Tensor, name: str, side: int) -> None:
    if x.dim() != 4 or x.shape[1] != 1:
        raise ValueError(f"{name} takes gray images, (N, 1, H, W); got shape {tuple(x.shape)}")
    if min(x.shape[2:]) < side:
        raise ValueError(f"{name} takes images of at least {side}x{side}; got {x.shape[2]}x{x.shape[3]}")


def in_parts(extract: Callable[[slice], Tensor], count: int, width: int) -> Tensor:
    """float32 (count, width). Only a few images' raw counts are held at once."""
    out, step = torch.empty(count, width, dtype=torch.float32), 4 * torch.get_num_threads()
    for first in range(0, count, step):
        out[first : first + step] = extract(slice(first, first + step))
    return out


def as_bytes(x: Tensor, name: str) -> Tensor:
    pixels = x.to(torch.uint8)
    if x.dtype != torch.uint8 and (wrong := x[pixels != x]).numel():
        raise ValueError(f"{name} takes whole numbers from 0 to 255; got {wrong[0].item():g}")
    return pixels
