"""The layers as functions. Images are (N, C, H, W) or (C, H, W), uint8 or floating, on the 0..255 scale."""

from collections.abc import Sequence

import torch
from torch import Tensor

from . import spec
from .ops.banks import filter_given
from .ops.programs import run
from .ops.residuals import residuals
from .spec import Block, Pointwise

__all__ = [
    "Block",
    "Pointwise",
    "conv_block",
    "filter_bank",
    "joint_residuals",
    "srm_residuals",
]


def joint_residuals(
    x: Tensor,
    srm: bool = True,
    dct: bool = True,
    minmax: bool = True,
    activation: str | None = "tlu",
    threshold: float = 3.0,
    padding: str = "zeros",
    normalize: bool = True,
    weight: Tensor | None = None,
    out_dtype: torch.dtype | None = None,
    memory_format: torch.memory_format = torch.contiguous_format,
) -> Tensor:
    """30 SRM responses, 64 DCT responses and 10 min/max maps of each plane, through an activation.

    Args:
        srm, dct, minmax: which channels to return. With K of them, plane c fills c*K .. c*K+K-1.
        activation: "tlu" clamps to ±threshold, "tanh" is threshold * tanh(x), None leaves them.
        padding: "zeros" and "reflect" keep the size; "valid" takes 4 off each dimension.
        normalize: divide each SRM filter by its order.
        weight: taps to use in place of the fixed ones: the SRM filters if `srm` or `minmax`, then
            the DCT filters if `dct`. `normalize` does not apply to them.
        out_dtype: by default autocast's type, else that of `x`, or float32 for uint8. The
            arithmetic is float32 regardless, or float64 for float64 images.

    >>> joint_residuals(torch.zeros(2, 1, 32, 48, dtype=torch.uint8)).shape
    torch.Size([2, 104, 32, 48])
    """
    bank = spec.joint_bank(srm, dct, minmax, activation, threshold, padding, normalize, weight)
    return spec.apply_bank(residuals, x, bank, weight, None, out_dtype, memory_format)


def srm_residuals(
    x: Tensor,
    activation: str | None = "tlu",
    threshold: float = 3.0,
    padding: str = "zeros",
    normalize: bool = True,
    weight: Tensor | None = None,
    out_dtype: torch.dtype | None = None,
    memory_format: torch.memory_format = torch.contiguous_format,
) -> Tensor:
    """The 30 SRM channels of `joint_residuals`."""
    return joint_residuals(
        x, True, False, False, activation, threshold, padding, normalize, weight, out_dtype, memory_format
    )


def filter_bank(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    activation: str | None = "tlu",
    threshold: float = 3.0,
    padding: str = "zeros",
    margins: Sequence[int] | None = None,
    out_dtype: torch.dtype | None = None,
    memory_format: torch.memory_format = torch.contiguous_format,
) -> Tensor:
    """`activation(conv2d(x, weight, bias))` for a (K, C, h, w) weight of up to 5x5.

    `margins` is the (top, bottom, left, right) padding, each up to 4; by default it keeps the size.
    The other arguments are those of `joint_residuals`.

    >>> filter_bank(torch.zeros(3, 16, 16), torch.ones(8, 3, 5, 5), padding="valid").shape
    torch.Size([8, 12, 12])
    """
    bank = spec.dense_bank(weight, bias, activation, threshold, padding, margins)
    return spec.apply_bank(filter_given, x, bank, weight, bias, out_dtype, memory_format, per_plane=False)


def conv_block(x: Tensor, block: Block) -> Tensor:
    """Dropout, convolution, BatchNorm, activation and pooling. The kernels return channels last.

    >>> block = Block(torch.ones(8, 4, 3, 3), pointwise=Pointwise(slope=0.0, pool=True))
    >>> conv_block(torch.zeros(2, 4, 16, 16), block).shape
    torch.Size([2, 8, 8, 8])
    """
    tape = spec.Tape(x)
    return tape.play(run, tape.block(tape.start, block))
