"""Filters with weights of their own, as float32 matrix products over (taps, pixels) tiles.

`weights` is (filters, taps + 1) with the bias last: one more tap, over a pixel of 1. With MINMAX the
first 30 filters feed the extremes, and the first HIDDEN of them have no channel.
"""

import triton
import triton.language as tl

from .fixed import GROUP_STARTS
from .launch import kernel
from .pixels import activate, activate_backward, gradient_pointers, load_tile, locate, source, store_tile

TILE = tl.constexpr(32)  # taps, or filters, in one product


@triton.jit
def _patches(image, height, width, first_tap, place, BANK: tl.constexpr):
    plane, pixel, y, x, pixels = place
    taps: tl.constexpr = BANK.depth * BANK.rows * BANK.columns
    tap = (first_tap + tl.arange(0, TILE))[:, None]
    row, has_row = source(y[None, :] + (tap // BANK.columns % BANK.rows - BANK.top), height, BANK.reflect)
    column, has_column = source(x[None, :] + (tap % BANK.columns - BANK.left), width, BANK.reflect)
    image += (plane * BANK.depth + tap // (BANK.rows * BANK.columns)) * height * width + (
        row * width + column
    )
    patches = tl.load(image, has_row & has_column & (tap < taps) & (pixel < pixels)[None, :], 0)
    return tl.where(tap == taps, 1.0, patches.to(tl.float32))


@triton.jit
def _weights(weights, first_filter, first_tap, FILTERS: tl.constexpr, BANK: tl.constexpr):
    length: tl.constexpr = BANK.depth * BANK.rows * BANK.columns + 1
    k, tap = (first_filter + tl.arange(0, TILE))[:, None], (first_tap + tl.arange(0, TILE))[None, :]
    return tl.load(weights + k * length + tap, (k < FILTERS) & (tap < length), 0.0)


@triton.jit
def _responses(call, first_filter, place, FILTERS: tl.constexpr, BANK: tl.constexpr):
    image, weights, height, width = call
    responses = tl.zeros((TILE, place[1].shape[0]), tl.float32)
    for first_tap in tl.range(0, BANK.depth * BANK.rows * BANK.columns + 1, TILE, num_stages=1):
        patches = _patches(image, height, width, first_tap, place, BANK)
        tile = _weights(weights, first_filter, first_tap, FILTERS, BANK)
        responses = tl.dot(tile, patches, responses, input_precision="ieee")
    return responses


@triton.jit
def _extreme(responses, index):
    """Which filters are in this extreme's group, and its value: NaN if any member's is."""
    group = tl.zeros((TILE, 1), tl.int32)
    for g in tl.static_range(1, 6):
        group += tl.arange(0, TILE)[:, None] >= GROUP_STARTS[g]
    member, sign = group == index // 2, index % 2 * 2.0 - 1.0
    value = sign * tl.max(tl.where(member, sign * responses, -float("inf")), 0)
    return member, (value + tl.sum(tl.where(member & (responses != responses), responses, 0.0), 0))[None, :]


@kernel
def forward(
    image,
    weights,
    out,
    height: tl.int32,
    width: tl.int32,
    BANK: tl.constexpr,
    FILTERS: tl.constexpr,
    HIDDEN: tl.constexpr,
    MINMAX: tl.constexpr,
    BLOCK: tl.constexpr,
):
    place = locate(tl.program_id(0), height, width, BANK, BLOCK)
    responses = tl.zeros((TILE, BLOCK), tl.float32)
    # Backwards, to end with the SRM responses: inside the loop, their extremes would spill registers.
    for first in tl.range((FILTERS - 1) // TILE * TILE, -1, -TILE, num_stages=1):
        responses = _responses((image, weights, height, width), first, place, FILTERS, BANK)
        k = first + tl.arange(0, TILE)
        store_tile(out, activate(responses, BANK), k - HIDDEN, (k >= HIDDEN) & (k < FILTERS), place, BANK)
    if MINMAX:
        index = tl.arange(0, 16)
        extremes = tl.zeros((16, BLOCK), tl.float32)
        for i in tl.range(10, num_stages=1):
            extremes = tl.where(index[:, None] == i, _extreme(responses, i)[1], extremes)
        store_tile(out, activate(extremes, BANK), FILTERS - HIDDEN + index, index < 10, place, BANK)


@triton.jit
def _response_grads(
    call,
    pointers,
    first,
    place,
    BANK: tl.constexpr,
    FILTERS: tl.constexpr,
    HIDDEN: tl.constexpr,
    MINMAX: tl.constexpr,
):
    responses = _responses(call, first, place, FILTERS, BANK)
    k = first + tl.arange(0, TILE)
    grads = load_tile(pointers, k - HIDDEN, (k >= HIDDEN) & (k < FILTERS), place, BANK)
    grads = activate_backward(grads, responses, 1, BANK)
    if MINMAX and first == 0:
        for i in tl.range(10, num_stages=1):
            member, extreme = _extreme(responses, i)
            grad = load_tile(
                pointers, FILTERS - HIDDEN + i + tl.arange(0, 1), tl.arange(0, 1) == 0, place, BANK
            )
            tied = tl.where(member & (responses == extreme), 1.0, 0.0)
            grads += tied * (activate_backward(grad, extreme, 1, BANK) / tl.sum(tied, 0)[None, :])
    return grads


@kernel
def backward(
    image,
    weights,
    grad,
    out,
    blocks: tl.int32,
    height: tl.int32,
    width: tl.int32,
    image_stride: tl.int64,
    channel_stride: tl.int64,
    row_stride: tl.int64,
    column_stride: tl.int64,
    BANK: tl.constexpr,
    FILTERS: tl.constexpr,
    HIDDEN: tl.constexpr,
    MINMAX: tl.constexpr,
    FOR_WEIGHTS: tl.constexpr,
    BLOCK: tl.constexpr,
):
    """The grid is (programs, tiles of taps, tiles of filters if FOR_WEIGHTS).

    FOR_WEIGHTS, each program sums its share of the `blocks` into out[program, tap, filter].
    Otherwise it has one block, and `out` is the tap_grads of `fixed.backward`.
    """
    call, strides = (image, weights, height, width), (image_stride, channel_stride, row_stride, column_stride)
    taps: tl.constexpr = BANK.depth * BANK.rows * BANK.columns
    block, first_tap = tl.program_id(0), tl.program_id(1) * TILE
    tap = (first_tap + tl.arange(0, TILE))[:, None]
    if FOR_WEIGHTS:
        first = tl.program_id(2) * TILE
        sums = tl.zeros((TILE, TILE), tl.float32)
        while block < blocks:
            place = locate(block, height, width, BANK, BLOCK)
            pointers = gradient_pointers(grad, strides, place, BANK)
            grads = _response_grads(call, pointers, first, place, BANK, FILTERS, HIDDEN, MINMAX)
            patches = _patches(image, height, width, first_tap, place, BANK)
            sums = tl.dot(patches, tl.trans(grads), sums, input_precision="ieee")
            block += tl.num_programs(0)
        k = (first + tl.arange(0, TILE))[None, :]
        out += (tl.program_id(0).to(tl.int64) * (taps + 1) + tap) * FILTERS + k
        tl.store(out, sums, (tap <= taps) & (k < FILTERS))
    else:
        place = locate(block, height, width, BANK, BLOCK)
        plane, pixel, _, _, pixels = place
        pointers = gradient_pointers(grad, strides, place, BANK)
        sums = tl.zeros((TILE, BLOCK), tl.float32)
        for first in tl.range(0, FILTERS, TILE, num_stages=1):
            grads = _response_grads(call, pointers, first, place, BANK, FILTERS, HIDDEN, MINMAX)
            tile = _weights(weights, first, first_tap, FILTERS, BANK)
            sums = tl.dot(tl.trans(tile), grads, sums, input_precision="ieee")
        tl.store(
            out + (plane * taps + tap) * pixels + pixel[None, :],
            sums,
            (tap < taps) & (pixel < pixels)[None, :],
        )
