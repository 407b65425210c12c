"""Checks of arguments that several layers share."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor


def check_choice(name: str, value: Any, choices: Sequence[Any]) -> None:
    if value not in choices:
        raise ValueError(f"{name} must be one of {', '.join(map(repr, choices))}; got {value!r}")


def check_threshold(threshold: float) -> None:
    if not (isinstance(threshold, int | float) and 0 < threshold < math.inf):
        raise ValueError(f"threshold must be a positive, finite number; got {threshold!r}")


def check_rank(x: Tensor) -> None:
    if not isinstance(x, Tensor):
        raise TypeError(f"expected a tensor; got {type(x).__name__}")
    if x.dim() not in (3, 4):
        raise ValueError(f"expected (N, C, H, W) or (C, H, W); got shape {tuple(x.shape)}")


def autocast_dtype(x: Tensor) -> torch.dtype | None:
    """Like torch's own ops, these leave float64 alone."""
    device = "cpu" if x.is_cpu else x.device.type
    if device == "meta" or x.dtype == torch.float64 or not torch.is_autocast_enabled(device):
        return None
    return torch.get_autocast_dtype(device)
