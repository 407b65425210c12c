"""Launchers: they allocate outputs and pass pointers and sizes. Policy lives in `stegfast.plan`."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..spec.epilogue import Epilogue


class Parameters(NamedTuple):
    """What an epilogue reads beside its feature map. Each is a tensor, its slot or its gradient, or None."""

    bias: Any = None
    mean: Any = None
    variance: Any = None
    norm_weight: Any = None
    norm_bias: Any = None
    keep: Any = None  # (N, C, 1, 1): dropout's multiplier
    skip: Any = None  # another feature map, to add

    def result(self, z: Tensor, epilogue: Epilogue) -> tuple[Sequence[int], torch.dtype]:
        """The shape and type of the epilogue's result."""
        shape = z.shape[0], epilogue.width, *epilogue.pool.stencil.slide(z.shape[2], z.shape[3])
        return shape, z.dtype if self.skip is None or self.skip.dtype == z.dtype else torch.float32


def allocate(like: Tensor, shape: Sequence[int], dtype: torch.dtype, channels_last: bool = True) -> Tensor:
    """An uninitialised image tensor. Kernels and fakes share it, so their strides agree."""
    layout = torch.channels_last if channels_last else torch.contiguous_format
    return torch.empty(shape, dtype=dtype, device=like.device, memory_format=layout)


def as_taps(parameter: Tensor | None) -> Tensor | None:
    return None if parameter is None else parameter.float().contiguous()
