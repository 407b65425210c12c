"""Checks what callers give."""

import math
import numbers
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from ..spec import check_choice
from .probabilities import ALGORITHMS, LSB, OWN

Algorithm = str | Tensor | Sequence[Tensor]  # a name, a cost for both changes, or those of +1 and of -1
Payload = float | Sequence[float] | np.ndarray | Tensor


def as_batch(covers: Tensor) -> Tensor:
    """Dense (N, C, H, W) on the CPU."""
    if not isinstance(covers, Tensor) or covers.dtype != torch.uint8:
        found = covers.dtype if isinstance(covers, Tensor) else type(covers).__name__
        raise TypeError(f"covers must be a uint8 tensor, since ±1 is one step of 0..255; got {found}")
    if covers.dim() not in (3, 4) or covers.shape[-3] not in (1, 3) or 0 in covers.shape[-2:]:
        raise ValueError(
            f"covers must be (N, C, H, W) or (C, H, W), with 1 or 3 planes; got shape {tuple(covers.shape)}"
        )
    return (covers if covers.dim() == 4 else covers[None]).cpu().contiguous()


def name_and_costs(algorithm: Algorithm, covers: Tensor) -> tuple[str, list[Tensor]]:
    """The algorithm's name, or `OWN` with the costs of +1 and of -1 as float32 (N, C, H, W)."""
    if isinstance(algorithm, str):
        check_choice("algorithm", algorithm, ALGORITHMS)
        return algorithm, []
    pair = algorithm if isinstance(algorithm, tuple | list) else (algorithm, algorithm)
    if len(pair) != 2 or not all(isinstance(cost, Tensor) for cost in pair):
        found = ", ".join(type(each).__name__ for each in (pair if pair is algorithm else [algorithm]))
        raise TypeError(f"algorithm must be a name, a tensor of costs, or two tensors of costs; got {found}")
    for cost in pair:
        if cost.shape != covers.shape:
            raise ValueError(f"the costs are {tuple(cost.shape)}, but the covers are {tuple(covers.shape)}")
    return OWN, [cost.detach().to("cpu", torch.float32).reshape(-1, *covers.shape[-3:]) for cost in pair]


def as_payloads(payload: Payload, count: int) -> Tensor:
    """float64 (N,)."""
    try:
        payloads = torch.as_tensor(payload, dtype=torch.float64, device="cpu").detach()
    except (TypeError, ValueError):
        raise ValueError(f"payload must be a number, or one for each image; got {payload!r}") from None
    if payloads.shape not in ((), (count,)):
        raise ValueError(f"there are {count} images, but the payloads have shape {tuple(payloads.shape)}")
    return payloads.expand(count)


def check_values(algorithm: str, payloads: Sequence[float], own: Sequence[Tensor]) -> None:
    for payload in set(payloads):
        _check_range(algorithm, payload)
    for cost in own:
        if cost.numel() and not (least := cost.min().item()) >= 0:
            raise ValueError(f"costs must be 0 or more, and inf where a change is forbidden; got {least:g}")


def check_payload(algorithm: str, payload: float) -> None:
    check_choice("algorithm", algorithm, ALGORITHMS)
    _check_range(algorithm, payload)


def _check_range(algorithm: str, payload: float) -> None:
    limit = 1 if algorithm in LSB else math.log2(3)
    if not (isinstance(payload, numbers.Real) and 0 < payload <= limit):
        raise ValueError(
            f"the payload of {algorithm} must be over 0 and at most {limit:.4g} bits a pixel; got {payload!r}"
        )
