"""Lays a run of convolution blocks onto a back end's ops."""

from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from .. import backends, filters, reference, spec
from ..spec import Bank, Block, Link, Pointwise
from . import links, pointwise
from .registry import needs_grad
from .residuals import residuals

# Past this many weights a tap, the Winograd form of the weights no longer stays in cache.
MAX_CHANNEL_PRODUCT = 128 * 128
# A wide block on few pixels does not repay transforming its weights: 64 to 64 on 512 ran at 0.9x torch.
WIDE_CHANNEL_PRODUCT, FEW_PIXELS = 64 * 64, 1024
# Tensor cores want whole groups of eight channels.
GPU_CHANNEL_MULTIPLE = 8


def conv_blocks(x: Tensor, blocks: Sequence[Block], front: Bank | None) -> Tensor:
    """`reference.conv_blocks` on the back end that suits the call. `x` is a checked batch."""
    dtype = _parameter_dtype(blocks) or torch.float32
    if front is not None and dtype == torch.float64:
        x = x.double()
    out_dtype = spec.autocast_dtype(x) or dtype
    name = backends.resolve(x, dtype)
    if name != "reference" and front is not None and x.shape[1] == 1:
        front, first = _fold(front, blocks[0], GPU_CHANNEL_MULTIPLE if name == "triton" else 1)
        blocks = [first, *blocks[1:]]

    pixels = x.shape[0] * x.shape[2] * x.shape[3]
    on_cpu = name == "cpu" and dtype == torch.float32
    if front is not None and not (
        on_cpu and _suits_cpu(blocks[0], pixels) and x.shape[1] == 1 and not needs_grad([x])
    ):
        x = residuals(x, front, None, None, dtype if on_cpu else out_dtype, name != "reference")
        front = None
    if name == "triton":
        return _around_cudnn(x, blocks)

    run: list[Block] = []
    for block in blocks:
        suits, pixels = _suits_cpu(block, pixels), pixels // 4 if block.pointwise.pool else pixels
        if on_cpu and suits:
            run.append(block)
            continue
        x = reference.conv_block(_pipeline(x, run, front) if run else x, block)
        run, front = [], None
    return _pipeline(x, run, front).to(out_dtype) if run else x


def _parameter_dtype(blocks: Sequence[Block]) -> torch.dtype | None:
    for block in blocks:
        for tensor in block.tensors():
            return tensor.dtype
    return None


def _suits_cpu(block: Block, pixels: int) -> bool:
    """The static rule: whether the CPU kernels have this block, and beat torch on it."""
    if block.weight is None:
        return True
    outputs, inputs, size, _ = block.weight.shape
    if block.depthwise is not None and (size != 1 or block.depthwise.shape[-1] != 3):
        return False
    if inputs * outputs >= WIDE_CHANNEL_PRODUCT and pixels < FEW_PIXELS:
        return False
    return size in (1, 3, 5) and inputs * outputs <= MAX_CHANNEL_PRODUCT


def _fold(front: Bank, block: Block, multiple: int) -> tuple[Bank, Block]:
    """Has the block read only the distinct DCT channels, with zeros up to a multiple."""
    if not front.dct or block.weight is None or block.depthwise is not None or block.dropout:
        return front, block
    weight = filters.fold(block.weight, filters.SRM_CHANNELS * front.srm)
    if extra := -weight.shape[1] % multiple:
        weight = F.pad(weight, (0, 0, 0, 0, 0, extra))
    return front._replace(distinct=True, channels=weight.shape[1]), block._replace(weight=weight)


def _with_dropout(link: Link, block: Block, x: Tensor, channels: int) -> Link:
    if not block.dropout:
        return link
    # The same draws as dropout on the features themselves.
    keep = F.dropout2d(x.new_ones((x.shape[0], channels, 1, 1), dtype=torch.float32), block.dropout)
    return link._replace(pointwise=link.pointwise or Pointwise(), keep=keep.flatten(1))


def _after(block: Block, z: Tensor, batch: Sequence[Tensor] | None = None) -> Link:
    """The start of the link that follows a block's convolution, given its batch statistics if any."""
    mean, variance = batch or (block.running_mean, block.running_var)
    if batch and block.running_mean is not None and block.running_var is not None and z.shape[0] > 0:
        count = z.shape[0] * z.shape[2] * z.shape[3]
        unbiased = batch[1].detach() * (count / (count - 1))
        for running, value in ((block.running_mean, batch[0].detach()), (block.running_var, unbiased)):
            running.lerp_(value.to(running.dtype), block.momentum)
    return Link(block.pointwise, mean, variance, block.norm_weight, block.norm_bias)


def _pipeline(x: Tensor, blocks: Sequence[Block], front: Bank | None) -> Tensor:
    if front is None:
        x = x.float()
    training = needs_grad([x, *(t for block in blocks for t in block.tensors())])
    training = training or any(block.batch_statistics for block in blocks)
    channels = x.shape[1] if front is None else front.channels
    link, chain = Link(), []
    for block in blocks:
        link = _with_dropout(link, block, x, channels)
        link = Link(*link[:6], block.depthwise, block.weight, block.bias)
        batch = None
        if training:
            x, *batch = links.link(x, front, link, block.pointwise if block.batch_statistics else None)
            front = None
        else:
            chain.append(link)
        channels = channels if block.weight is None else block.weight.shape[0]
        link = _after(block, x, batch if block.batch_statistics else None)
    return links.link(x, None, link, None)[0] if training else links.chain(x, front, [*chain, link])


def _around_cudnn(x: Tensor, blocks: Sequence[Block]) -> Tensor:
    x = x.contiguous(memory_format=torch.channels_last)
    if blocks[0].dropout:
        x = F.dropout2d(x, blocks[0].dropout)
    for i, block in enumerate(blocks):
        z = reference.convolve(x, block.depthwise, block.weight, None)
        link = _after(
            block, z, pointwise.moments(z, block.bias, block.pointwise) if block.batch_statistics else None
        )
        if i + 1 < len(blocks):
            link = _with_dropout(link, blocks[i + 1], z, z.shape[1])
        x = pointwise.pointwise(z, block.bias, link, block.batch_statistics)
    return x
