"""A `spec.Epilogue` on a convolution's channels-last output z.

A program takes a (pixels, channels) tile of one image. With u the normalised values and g the
gradient of BatchNorm's result, the backward pass sums g and g u in one sweep, and writes the
gradient of z in a second. Without batch statistics one sweep does both.
"""

from functools import lru_cache
from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from ...spec.epilogue import Epilogue
from .. import Parameters, allocate
from .activations import chain, chain_backward
from .launch import MAX_PARTS, TILES, Tile, cdiv, kernel, launch
from .pooling import covering, share, tap
from .settings import split


@lru_cache(maxsize=512)
def _tiled(epilogue: Epilogue, z_width: int, skip_width: int, tile: Tile) -> tuple[list[Any], Tile, int]:
    widest = max(z_width, skip_width, epilogue.width)
    span = min(triton.next_power_of_2(widest), 128)
    settings, numbers = split(epilogue, z_width, skip_width, span)
    return [*numbers, settings], tile._replace(size=tile.size // span), cdiv(widest, span)


def _plan(epilogue: Epilogue, z: Tensor, skip: Tensor | None) -> tuple[list[Any], Tile, int]:
    """Every kernel's last arguments, the tile in pixels, and the number of tiles along the channels."""
    return _tiled(epilogue, z.shape[1], 0 if skip is None else skip.shape[1], TILES["normalization"])


def _blocks(features: Tensor, tile: Tile) -> int:
    images, _, height, width = features.shape
    return images * cdiv(height * width, tile.size)


def _dense(*tensors: Tensor | None) -> list[Any]:
    """Feature maps and masks go channels last."""
    layouts = {1: torch.contiguous_format, 4: torch.channels_last}
    return [None if t is None else t.contiguous(memory_format=layouts[t.dim()]) for t in tensors]


def moments(z: Tensor, bias: Tensor | None, epilogue: Epilogue) -> tuple[Tensor, Tensor]:
    """The mean and biased variance of what BatchNorm sees."""
    plan, tile, spans = _plan(Epilogue(epilogue.before, channels=epilogue.channels), z, None)
    blocks, pixels, inputs = _blocks(z, tile), z.shape[2] * z.shape[3], _dense(z, bias)
    parts = z.new_empty((2, min(blocks, MAX_PARTS), epilogue.channels), dtype=torch.float32)
    mean, variance = ((parts.new_empty if blocks else parts.new_zeros)(epilogue.channels) for _ in range(2))
    if blocks:
        launch(_sum_moments, (parts.shape[1], spans), tile, *inputs, parts, blocks, pixels, *plan)
        sizes = parts.shape[1], z.shape[0] * pixels
        launch(_finish_moments, (1, spans), tile, *inputs, parts, mean, variance, *sizes, *plan)
    return mean, variance


def pointwise(z: Tensor, parameters: Parameters, epilogue: Epilogue) -> Tensor:
    out = allocate(z, *parameters.result(z, epilogue))
    plan, tile, spans = _plan(epilogue, z, parameters.skip)
    sizes = *z.shape[2:], *out.shape[2:]
    launch(_forward, (_blocks(out, tile), spans), tile, *_dense(z, *parameters), out, *sizes, *plan)
    return out


def pointwise_backward(
    grad: Tensor, z: Tensor, parameters: Parameters, epilogue: Epilogue
) -> tuple[Tensor, Parameters]:
    """The gradients of z, of the skip, of the bias, and of BatchNorm's weight and bias."""
    plan, tile, spans = _plan(epilogue, z, parameters.skip)
    blocks, inputs = _blocks(z, tile), _dense(z, *parameters, grad)
    parts = z.new_empty((3, min(blocks, MAX_PARTS), epilogue.channels), dtype=torch.float32)
    sizes = blocks, z.shape[0] * z.shape[2] * z.shape[3], *z.shape[2:], *grad.shape[2:]
    z_grad, skip_grad = (None if t is None else allocate(t, t.shape, t.dtype) for t in (z, parameters.skip))

    def sweep(*sums_and_outputs: Tensor | None) -> None:
        launch(_backward, (parts.shape[1], spans), tile, *inputs, *sums_and_outputs, parts, *sizes, *plan)

    sweep(None, None, None if epilogue.batch else z_grad, skip_grad)
    plain, weighted = (None, None) if parameters.variance is None else (parts[0].sum(0), parts[1].sum(0))
    if epilogue.batch:
        sweep(plain, weighted, z_grad, None)
    bias = None if parameters.bias is None else parts[2].sum(0)
    assert z_grad is not None
    return z_grad, Parameters(bias, norm_weight=weighted, norm_bias=plain, skip=skip_grad)


@triton.jit
def _channel(S: tl.constexpr):
    return (tl.program_id(1) * S.span + tl.arange(0, S.span))[None, :]


@triton.jit
def _zeros(S: tl.constexpr, BLOCK: tl.constexpr):
    return tl.full((BLOCK, S.span), 0.0, tl.float32)


@triton.jit
def _per_channel(values, absent, S: tl.constexpr):
    if values is None:
        return tl.full((1, S.span), absent, tl.float32)
    else:
        return tl.load(values + _channel(S), _channel(S) < S.channels, 1.0).to(tl.float32)


@triton.jit
def _locate(block, pixels, BLOCK: tl.constexpr):
    blocks = tl.cdiv(pixels, BLOCK)
    return (block // blocks).to(tl.int64), (block % blocks * BLOCK + tl.arange(0, BLOCK))[:, None]


@triton.jit
def _load(features, WIDTH: tl.constexpr, pixel, inside, S: tl.constexpr):
    """`pixel` counts through the whole batch."""
    channel = _channel(S)
    return tl.load(features + pixel * WIDTH + channel, inside & (channel < WIDTH), 0.0).to(tl.float32)


@triton.jit
def _store(features, WIDTH: tl.constexpr, values, pixel, inside, S: tl.constexpr):
    channel = _channel(S)
    if S.channels < WIDTH:
        values = tl.where(channel < S.channels, values, 0.0)
    tl.store(
        features + pixel * WIDTH + channel, values.to(features.dtype.element_ty), inside & (channel < WIDTH)
    )


@triton.jit
def _store_sum(parts, which, values, S: tl.constexpr):
    """To parts[which, program]."""
    parts += (which * tl.num_programs(0) + tl.program_id(0)) * S.channels
    tl.store(parts + _channel(S), tl.sum(values, 0)[None, :], _channel(S) < S.channels)


@triton.jit
def _normalization(mean, variance, weight, shift, S: tl.constexpr):
    """The mean, 1 / deviation, and the scale and shift of what is centred."""
    inverse = _per_channel(variance, 1.0, S)
    if variance is not None:
        inverse = 1.0 / tl.sqrt(inverse + S.eps)
    scale = _per_channel(weight, 1.0, S) * inverse
    return _per_channel(mean, 0.0, S), inverse, scale, _per_channel(shift, 0.0, S)


@triton.jit
def _joined(normalized, skip, pixel, inside, numbers, S: tl.constexpr):
    """What `after` sees."""
    joined = chain(normalized, numbers, S, "between")
    if skip is not None:
        joined += _load(skip, S.skip_width, pixel, inside, S)
    return joined


@triton.jit
def _masked(values, keep, index, S: tl.constexpr):
    if keep is not None:
        values *= _per_channel(keep + index * S.channels, 1.0, S)
    return values


@triton.jit
def _pivot(z, bias, numbers, S: tl.constexpr):
    """Measuring from the first pixel keeps the variance accurate when the mean is large."""
    return chain(_per_channel(z, 0.0, S) + _per_channel(bias, 0.0, S), numbers, S, "before")


@kernel
def _sum_moments(
    z,
    bias,
    parts,
    blocks: tl.int32,
    pixels: tl.int32,
    n0: tl.int64,
    n1: tl.int64,
    n2: tl.int64,
    S: tl.constexpr,
    BLOCK: tl.constexpr,
):
    numbers = n0, n1, n2
    offset, pivot = _per_channel(bias, 0.0, S), _pivot(z, bias, numbers, S)
    sums, squares = _zeros(S, BLOCK), _zeros(S, BLOCK)
    block = tl.program_id(0)
    while block < blocks:
        index, pixel = _locate(block, pixels, BLOCK)
        seen = chain(
            _load(z, S.z_width, index * pixels + pixel, pixel < pixels, S) + offset, numbers, S, "before"
        )
        seen = tl.where(pixel < pixels, seen - pivot, 0.0)
        sums += seen
        squares += seen * seen
        block += tl.num_programs(0)
    _store_sum(parts, 0, sums, S)
    _store_sum(parts, 1, squares, S)


@kernel
def _finish_moments(
    z,
    bias,
    parts,
    mean,
    variance,
    programs: tl.int32,
    count: tl.int64,
    n0: tl.int64,
    n1: tl.int64,
    n2: tl.int64,
    S: tl.constexpr,
    BLOCK: tl.constexpr,
):
    numbers = n0, n1, n2
    sums, squares = _zeros(S, BLOCK), _zeros(S, BLOCK)
    first = tl.program_id(0)
    while first < programs:
        row = first + tl.arange(0, BLOCK)[:, None]
        sums += _load(parts, S.channels, row, row < programs, S)
        squares += _load(parts, S.channels, programs + row, row < programs, S)
        first += BLOCK
    centre, square = tl.sum(sums, 0)[None, :] / count, tl.sum(squares, 0)[None, :] / count
    channel = _channel(S)
    tl.store(mean + channel, centre + _pivot(z, bias, numbers, S), channel < S.channels)
    spread = tl.maximum(square - centre * centre, 0.0, tl.PropagateNan.ALL)
    tl.store(variance + channel, spread, channel < S.channels)


@kernel
def _forward(
    z,
    bias,
    mean,
    variance,
    norm_weight,
    norm_bias,
    keep,
    skip,
    out,
    height: tl.int32,
    width: tl.int32,
    out_height: tl.int32,
    out_width: tl.int32,
    n0: tl.int64,
    n1: tl.int64,
    n2: tl.int64,
    S: tl.constexpr,
    BLOCK: tl.constexpr,
):
    """Where windows overlap, each computes its values again, from the cache."""
    numbers = n0, n1, n2
    pixels, sizes = out_height * out_width, (height, width, out_height, out_width)
    index, pixel = _locate(tl.program_id(0), pixels, BLOCK)
    offset = _per_channel(bias, 0.0, S)
    centre, _, scale, shift = _normalization(mean, variance, norm_weight, norm_bias, S)
    total = _zeros(S, BLOCK)
    for i in tl.range(S.rows * S.columns, num_stages=1):
        at, inside = tap(pixel, i, sizes, S)
        at += index * height * width
        centred = chain(_load(z, S.z_width, at, inside, S) + offset, numbers, S, "before") - centre
        total += tl.where(
            inside,
            chain(_joined(centred * scale + shift, skip, at, inside, numbers, S), numbers, S, "after"),
            0.0,
        )
    total = _masked(total * share(pixel // out_width, pixel % out_width, sizes, S), keep, index, S)
    _store(out, S.out_width, total, index * pixels + pixel, pixel < pixels, S)


@kernel
def _backward(
    z,
    bias,
    mean,
    variance,
    norm_weight,
    norm_bias,
    keep,
    skip,
    grad,
    plain_sum,
    weighted_sum,
    z_grad,
    skip_grad,
    parts,
    blocks: tl.int32,
    count: tl.int64,
    height: tl.int32,
    width: tl.int32,
    out_height: tl.int32,
    out_width: tl.int32,
    n0: tl.int64,
    n1: tl.int64,
    n2: tl.int64,
    S: tl.constexpr,
    BLOCK: tl.constexpr,
):
    """parts[:, program]: the sums of g, g u and z's gradient. A second sweep gets the first two's totals."""
    numbers = n0, n1, n2
    offset, sizes = _per_channel(bias, 0.0, S), (height, width, out_height, out_width)
    centre, inverse, scale, shift = _normalization(mean, variance, norm_weight, norm_bias, S)
    plain_mean, weighted_mean = (
        _per_channel(plain_sum, 0.0, S) / count,
        _per_channel(weighted_sum, 0.0, S) / count,
    )
    plain, weighted, biases = _zeros(S, BLOCK), _zeros(S, BLOCK), _zeros(S, BLOCK)
    block = tl.program_id(0)
    while block < blocks:
        index, pixel = _locate(block, height * width, BLOCK)
        at, inside = index * height * width + pixel, pixel < height * width
        g = _zeros(S, BLOCK)
        for i in tl.range(S.down * S.across, num_stages=1):
            source, exists, part = covering(pixel, i, sizes, S)
            g += _load(grad, S.out_width, index * out_height * out_width + source, exists, S) * part

        value = _load(z, S.z_width, at, inside, S) + offset
        centred = chain(value, numbers, S, "before") - centre
        normalized = centred * scale + shift
        g = chain_backward(
            _masked(g, keep, index, S), _joined(normalized, skip, at, inside, numbers, S), numbers, S, "after"
        )
        if skip_grad is not None:
            _store(skip_grad, S.skip_width, g, at, inside, S)
        g = chain_backward(g, normalized, numbers, S, "between")
        if plain_sum is None:
            plain += g
            weighted += g * centred
        else:
            g -= plain_mean + centred * (inverse * weighted_mean)
        if z_grad is not None:
            g = chain_backward(g * scale, value, numbers, S, "before")
            biases += tl.where(inside, g, 0.0)
            _store(z_grad, S.z_width, g, at, inside, S)
        block += tl.num_programs(0)
    if variance is not None and plain_sum is None:
        _store_sum(parts, 0, plain, S)
        _store_sum(parts, 1, weighted * inverse, S)
    if bias is not None and z_grad is not None:
        _store_sum(parts, 2, biases, S)
