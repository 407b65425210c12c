"""What each op computes, in plain torch. `stegfast.functional` documents the same signatures."""

import contextlib
import math
from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from . import filters, spec
from .spec import Bank, Block, Pointwise

with torch.inference_mode(False):
    _SRM = filters.srm(normalize=False, dtype=torch.float64)
    _DIVISORS = torch.tensor(filters.SRM_DIVISORS, dtype=torch.float64, device="cpu").view(-1, 1, 1)
    _DCT, _DISTINCT_DCT = filters.dct(torch.float64), filters.dct(torch.float64, distinct=True)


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
    bank = spec.dense_bank(weight, bias, activation, threshold, padding, margins)
    return spec.apply_bank(residuals, x, bank, weight, bias, out_dtype, memory_format, per_plane=False)


def residuals(
    x: Tensor, bank: Bank, weight: Tensor | None, bias: Tensor | None, dtype: torch.dtype, channels_last: bool
) -> Tensor:
    """Any front end, on a checked batch."""
    shape = bank.output_shape(x, weight)
    # cuDNN rounds float32 taps to TF32 by default, which would drown a change of ±1.
    exact = torch.float64 if x.dtype == torch.float64 or x.is_cuda else torch.float32
    depth = 1 if weight is None else weight.shape[1]
    planes = x.to(exact).reshape(x.shape[0] * (x.shape[1] // depth), depth, x.shape[2], x.shape[3])
    margins = (bank.left, bank.right, bank.top, bank.bottom)
    planes = F.pad(planes, margins, "reflect" if bank.reflect else "constant")
    with torch.autocast(x.device.type, enabled=False) if spec.autocast_dtype(x) else contextlib.nullcontext():
        linear = _responses(planes, bank, weight, bias)

    maps = [linear if bank.srm or not bank.minmax else linear[:, filters.SRM_CHANNELS :]]
    if bank.minmax:
        for group in linear[:, : filters.SRM_CHANNELS].split(filters.GROUP_SIZES, 1):
            maps += [group.amin(1, keepdim=True), group.amax(1, keepdim=True)]
    out = torch.cat(maps, 1) if bank.minmax else linear
    if bank.activation == spec.TLU:
        out = out.clamp(-bank.threshold, bank.threshold)
    if bank.activation == spec.TANH:
        out = bank.threshold * out.tanh()
    if out.shape[1] < bank.channels:
        out = F.pad(out, (0, 0, 0, 0, 0, bank.channels - out.shape[1]))
    out = out.reshape(shape).to(dtype)
    # vmap refuses memory formats, but not permutations.
    return out.movedim(1, 3).contiguous().movedim(3, 1) if channels_last else out.contiguous()


def _responses(planes: Tensor, bank: Bank, weight: Tensor | None, bias: Tensor | None) -> Tensor:
    if weight is not None:
        return F.conv2d(planes, weight.to(planes.dtype), None if bias is None else bias.to(planes.dtype))
    parts = []
    if bank.srm or bank.minmax:
        # Integer taps first, so that on integer pixels ties and the clamp's bound are exact.
        integer = F.conv2d(planes, _SRM.to(planes))
        parts.append(integer / _DIVISORS.to(planes) if bank.normalize else integer)
    if bank.dct:
        parts.append(F.conv2d(planes, (_DISTINCT_DCT if bank.distinct else _DCT).to(planes)))
    return torch.cat(parts, 1) if len(parts) > 1 else parts[0]


def conv_blocks(x: Tensor, blocks: Sequence[Block], front: Bank | None = None) -> Tensor:
    if front is not None:
        x = spec.apply_bank(residuals, x, front, None, None, None, torch.contiguous_format)
    for block in blocks:
        x = conv_block(x, block)
    return x


def conv_block(x: Tensor, block: Block) -> Tensor:
    if block.dropout:
        x = F.dropout2d(x, block.dropout)
    x = convolve(x, block.depthwise, block.weight, block.bias)
    if block.pointwise.activation_first:
        x = activate(x, block.pointwise)
    if block.batch_statistics or block.running_mean is not None:
        x = F.batch_norm(
            x,
            block.running_mean,
            block.running_var,
            block.norm_weight,
            block.norm_bias,
            block.batch_statistics,
            block.momentum,
            block.pointwise.eps,
        )
    if not block.pointwise.activation_first:
        x = activate(x, block.pointwise)
    return F.avg_pool2d(x, 2) if block.pointwise.pool else x


def convolve(x: Tensor, depthwise: Tensor | None, weight: Tensor | None, bias: Tensor | None) -> Tensor:
    if depthwise is not None:
        x = F.conv2d(x, depthwise, padding=depthwise.shape[-1] // 2, groups=depthwise.shape[0])
    return x if weight is None else F.conv2d(x, weight, bias, padding=weight.shape[-1] // 2)


def activate(x: Tensor, pointwise: Pointwise) -> Tensor:
    if pointwise.slope != 1:
        x = F.leaky_relu(x, pointwise.slope) if pointwise.slope else F.relu(x)
    return x.clamp(-pointwise.threshold, pointwise.threshold) if pointwise.threshold < math.inf else x
