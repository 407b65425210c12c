"""Launchers: they allocate outputs and pass pointers and sizes. Policy lives in `stegfast.ops`."""

from collections.abc import Sequence

import torch
from torch import Tensor


def allocate(like: Tensor, shape: Sequence[int], dtype: torch.dtype, channels_last: bool = True) -> Tensor:
    """An uninitialised image tensor. Kernels and fakes share it, so their strides agree."""
    layout = torch.channels_last if channels_last else torch.contiguous_format
    return torch.empty(shape, dtype=dtype, device=like.device, memory_format=layout)


def as_taps(parameter: Tensor | None) -> Tensor | None:
    return None if parameter is None else parameter.float().contiguous()


def norm_gradients(
    sums: Tensor, variance: Tensor, norm_weight: Tensor | None, eps: float
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """The gradients of BatchNorm's mean, variance, weight and bias.

    `sums` is (2, C): those of g and g (u - mean), with u the input and g the output's gradient.
    """
    total, centred = sums.float()
    inverse = (variance.float() + eps).rsqrt()
    slope = -inverse if norm_weight is None else -inverse * norm_weight
    weight_grad = centred * inverse
    return total * slope, weight_grad * slope * inverse / 2, weight_grad, total.clone()
