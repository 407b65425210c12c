"""Bias, BatchNorm, activation, pooling and dropout on a convolution's channels-last output z.

A program takes a (pixels, channels) tile of one image. With u what BatchNorm sees and g the
gradient of what it gives, the backward pass sums g and g (u - mean) in one sweep, and writes the
gradient of z in a second. Without batch statistics one sweep does both.
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor
from triton import cdiv

from ...spec import Pointwise
from .. import Parameters, allocate
from .launch import MAX_PARTS, TILES, Tile, kernel, launch
from .pixels import clamp


class Settings(NamedTuple):
    """The compile-time facts of a call: those of its `spec.Pointwise`, and its channels."""

    slope: float
    threshold: float
    activation_first: bool
    pool: bool
    eps: float
    channels: int
    span: int  # the channels of a tile


def _plan(z: Tensor, settings: Pointwise, pixels: int) -> tuple[Settings, Tile, int, int]:
    """Also the number of tiles along the pixels, given those of one image, and along the channels."""
    channels, tile = z.shape[1], TILES["normalization"]
    span = min(triton.next_power_of_2(channels), 128)
    tile = tile._replace(size=tile.size // span)
    settings = settings._replace(slope=float(settings.slope), threshold=float(settings.threshold))
    plan = Settings(**settings._asdict(), channels=channels, span=span)
    return plan, tile, len(z) * cdiv(pixels, tile.size), cdiv(channels, span)


def _channels_last(x: Tensor) -> Tensor:
    return x.contiguous(memory_format=torch.channels_last)


def _dense(parameters: Parameters) -> list[Tensor | None]:
    return [None if t is None else t.contiguous() for t in parameters]


def moments(z: Tensor, bias: Tensor | None, settings: Pointwise) -> tuple[Tensor, Tensor]:
    pixels = z.shape[2] * z.shape[3]
    plan, tile, blocks, spans = _plan(z, settings, pixels)
    z, bias = _channels_last(z), None if bias is None else bias.contiguous()
    parts = z.new_empty((min(blocks, MAX_PARTS), 2, plan.channels), dtype=torch.float32)
    mean, variance = (parts.new_zeros(plan.channels) for _ in range(2))
    if blocks:
        launch(_sum_moments, (len(parts), spans), tile, z, bias, parts, blocks, pixels, plan)
        launch(
            _finish_moments, (1, spans), tile, z, bias, parts.sum(0), mean, variance, len(z) * pixels, plan
        )
    return mean, variance


def pointwise(z: Tensor, parameters: Parameters, settings: Pointwise) -> Tensor:
    out = allocate(z, (*z.shape[:2], z.shape[2] >> settings.pool, z.shape[3] >> settings.pool), z.dtype)
    plan, tile, blocks, spans = _plan(z, settings, out.shape[2] * out.shape[3])
    launch(_forward, (blocks, spans), tile, _channels_last(z), out, *_dense(parameters), *z.shape[2:], plan)
    return out


def pointwise_backward(
    grad: Tensor, z: Tensor, parameters: Parameters, settings: Pointwise, batch_statistics: bool
) -> tuple[Tensor, Parameters]:
    """The gradients of z and of the parameters."""
    pixels = z.shape[2] * z.shape[3]
    plan, tile, blocks, spans = _plan(z, settings, pixels)
    z_grad = allocate(z, z.shape, z.dtype)
    inputs = _channels_last(z), _channels_last(grad), *_dense(parameters)

    def sweep(sums: Tensor | None, out: Tensor | None) -> Tensor:
        parts = z.new_empty((min(blocks, MAX_PARTS), 3, plan.channels), dtype=torch.float32)
        sizes = blocks, len(z) * pixels, *z.shape[2:]
        launch(_backward, (len(parts), spans), tile, *inputs, sums, out, parts, *sizes, plan)
        return parts.sum(0)

    total, centred, bias = sweep(sweep(None, None) if batch_statistics else None, z_grad)
    if parameters.variance is None:
        return z_grad, Parameters(bias.clone())
    inverse = (parameters.variance.float() + plan.eps).rsqrt()
    slope = -inverse if parameters.norm_weight is None else -inverse * parameters.norm_weight
    weight = centred * inverse
    return z_grad, Parameters(
        bias.clone(), total * slope, weight * slope * inverse / 2, weight, total.clone()
    )


@triton.jit
def _span(S: tl.constexpr):
    channel = (tl.program_id(1) * S.span + tl.arange(0, S.span))[None, :]
    return channel, channel < S.channels


@triton.jit
def _per_channel(values, absent, S: tl.constexpr):
    channel, real = _span(S)
    if values is None:
        return tl.full((1, S.span), absent, tl.float32)
    else:
        return tl.load(values + channel, real, 1.0).to(tl.float32)


@triton.jit
def _locate(block, pixels, BLOCK: tl.constexpr):
    blocks = tl.cdiv(pixels, BLOCK)
    return (block // blocks).to(tl.int64), (block % blocks * BLOCK + tl.arange(0, BLOCK))[:, None]


@triton.jit
def _load(features, pixel, inside, S: tl.constexpr):
    """`pixel` counts through the whole batch."""
    channel, real = _span(S)
    return tl.load(features + pixel * S.channels + channel, inside & real, 0.0).to(tl.float32)


@triton.jit
def _store(features, values, pixel, inside, S: tl.constexpr):
    channel, real = _span(S)
    tl.store(features + pixel * S.channels + channel, values.to(features.dtype.element_ty), inside & real)


@triton.jit
def _store_sum(parts, values, row, S: tl.constexpr):
    channel, real = _span(S)
    tl.store(parts + row * S.channels + channel, tl.sum(values, 0)[None, :], real)


@triton.jit
def _rectify(x, S: tl.constexpr):
    return clamp(tl.where(x > 0, x, x * S.slope), S.threshold)


@triton.jit
def _rectify_backward(grad, x, S: tl.constexpr):
    slope = tl.where(x > 0, 1.0, S.slope)
    return tl.where(tl.abs(x * slope) <= S.threshold, grad * slope, 0.0)


@triton.jit
def _seen(z, S: tl.constexpr):
    return _rectify(z, S) if S.activation_first else z


@triton.jit
def _normalization(mean, variance, weight, shift, S: tl.constexpr):
    """The mean, 1 / variance, and the scale and shift of u - mean."""
    precision = 1.0 / _per_channel(variance, 1.0, S)
    if variance is not None:
        precision = 1.0 / (_per_channel(variance, 1.0, S) + S.eps)
    scale = _per_channel(weight, 1.0, S) * tl.sqrt(precision)
    return _per_channel(mean, 0.0, S), precision, scale, _per_channel(shift, 0.0, S)


@triton.jit
def _gain(keep, index, S: tl.constexpr):
    gain = tl.full((1, S.span), 0.25 if S.pool else 1.0, tl.float32)
    if keep is not None:
        gain *= _per_channel(keep + index * S.channels, 1.0, S)
    return gain


@kernel
def _sum_moments(z, bias, parts, blocks: tl.int32, pixels: tl.int32, S: tl.constexpr, BLOCK: tl.constexpr):
    """Measuring from the first pixel keeps the variance accurate when the mean is large."""
    offset = _per_channel(bias, 0.0, S)
    pivot = _seen(_per_channel(z, 0.0, S) + offset, S)
    sums, squares = tl.full((BLOCK, S.span), 0.0, tl.float32), tl.full((BLOCK, S.span), 0.0, tl.float32)
    block = tl.program_id(0)
    while block < blocks:
        index, pixel = _locate(block, pixels, BLOCK)
        u = _seen(_load(z, index * pixels + pixel, pixel < pixels, S) + offset, S)
        u = tl.where(pixel < pixels, u - pivot, 0.0)
        sums += u
        squares += u * u
        block += tl.num_programs(0)
    _store_sum(parts, sums, 2 * tl.program_id(0), S)
    _store_sum(parts, squares, 2 * tl.program_id(0) + 1, S)


@kernel
def _finish_moments(z, bias, sums, mean, variance, count: tl.int64, S: tl.constexpr, BLOCK: tl.constexpr):
    channel, real = _span(S)
    first, second = _per_channel(sums, 0.0, S) / count, _per_channel(sums + S.channels, 0.0, S) / count
    tl.store(mean + channel, first + _seen(_per_channel(z, 0.0, S) + _per_channel(bias, 0.0, S), S), real)
    tl.store(variance + channel, tl.maximum(second - first * first, 0.0, tl.PropagateNan.ALL), real)


@kernel
def _forward(
    z,
    out,
    bias,
    mean,
    variance,
    norm_weight,
    norm_bias,
    keep,
    height: tl.int32,
    width: tl.int32,
    S: tl.constexpr,
    BLOCK: tl.constexpr,
):
    step: tl.constexpr = 2 if S.pool else 1
    pixels = (height // step) * (width // step)
    index, pixel = _locate(tl.program_id(0), pixels, BLOCK)
    corner = pixel // (width // 2) * 2 * width + pixel % (width // 2) * 2 if S.pool else pixel
    offset = _per_channel(bias, 0.0, S)
    centre, _, scale, shift = _normalization(mean, variance, norm_weight, norm_bias, S)
    total = tl.full((BLOCK, S.span), 0.0, tl.float32)
    for i in tl.static_range(step * step):
        value = _load(z, index * height * width + (corner + i // 2 * width + i % 2), pixel < pixels, S)
        value = (_seen(value + offset, S) - centre) * scale + shift
        total += value if S.activation_first else _rectify(value, S)
    _store(out, total * _gain(keep, index, S), index * pixels + pixel, pixel < pixels, S)


@kernel
def _backward(
    z,
    grad,
    bias,
    mean,
    variance,
    norm_weight,
    norm_bias,
    keep,
    sums,
    z_grad,
    parts,
    blocks: tl.int32,
    count: tl.int64,
    height: tl.int32,
    width: tl.int32,
    S: tl.constexpr,
    BLOCK: tl.constexpr,
):
    """parts[program]: the sums of g, g (u - mean) and z's gradient. `sums` is a first sweep's total."""
    offset = _per_channel(bias, 0.0, S)
    centre, precision, scale, shift = _normalization(mean, variance, norm_weight, norm_bias, S)
    plain = tl.full((BLOCK, S.span), 0.0, tl.float32)
    centred, biases = plain, plain
    block = tl.program_id(0)
    while block < blocks:
        index, pixel = _locate(block, height * width, BLOCK)
        at, inside = index * height * width + pixel, pixel < height * width
        if S.pool:  # which drops an odd last row and column
            y, x = pixel // width // 2, pixel % width // 2
            g = _load(
                grad, (index * (height // 2) + y) * (width // 2) + x, (y < height // 2) & (x < width // 2), S
            )
        else:
            g = _load(grad, at, inside, S)
        g *= _gain(keep, index, S)
        value = _load(z, at, inside, S) + offset
        u = _seen(value, S) - centre
        if not S.activation_first:
            g = _rectify_backward(g, u * scale + shift, S)
        plain += g
        centred += g * u
        if sums is not None:
            g -= (
                _per_channel(sums, 0.0, S) + u * precision * _per_channel(sums + S.channels, 0.0, S)
            ) / count
        if z_grad is not None:
            g = _rectify_backward(g * scale, value, S) if S.activation_first else g * scale
            biases += tl.where(inside, g, 0.0)
            _store(z_grad, g, at, inside, S)
        block += tl.num_programs(0)
    _store_sum(parts, plain, 3 * tl.program_id(0), S)
    _store_sum(parts, centred, 3 * tl.program_id(0) + 1, S)
    _store_sum(parts, biases, 3 * tl.program_id(0) + 2, S)
