"""Launches the front end's kernels, and collects the image's gradient from its taps'."""

from functools import cache
from typing import Any

import torch
import triton.language as tl
from torch import Tensor

from ... import filters
from ...spec import Bank
from .. import allocate
from . import dense, fixed
from .launch import MAX_PARTS, TILES, cdiv, kernel, launch
from .pixels import Layout

_matrices = cache(fixed.Matrices)


def _layout(x: Tensor, bank: Bank, weight: Tensor | None, channels_last: bool, aligned: bool) -> Layout:
    depth, rows, columns = (1, 5, 5) if weight is None else weight.shape[1:]
    if (x.shape[2] + 8) * (x.shape[3] + 8) > 2**30:
        raise ValueError(f"the Triton kernels take planes of up to 2^30 pixels; got {tuple(x.shape[2:])}")
    return Layout(
        channels=bank.channels,
        activation=bank.activation,
        threshold=float(bank.threshold),
        **bank.margins._asdict(),
        reflect=bank.reflect,
        depth=depth,
        rows=rows,
        columns=columns,
        planes=x.shape[1] // depth,
        channels_last=channels_last,
        aligned=aligned,
    )


def _blocks(layout: Layout, residuals: Tensor, kind: str) -> int:
    images, _, height, width = residuals.shape
    return images * layout.planes * cdiv(height * width, TILES[kind].size)


def _dense_arguments(bank: Bank, weight: Tensor, bias: Tensor | None) -> tuple[Tensor, dict[str, Any]]:
    last = weight.new_zeros(len(weight)) if bias is None else bias
    weights = torch.cat([weight.flatten(1).float(), last[:, None].float()], 1)
    hidden = filters.SRM_CHANNELS * (bank.minmax and not bank.linear)
    return weights, {"FILTERS": len(weight), "HIDDEN": hidden, "MINMAX": bank.minmax}


def residuals(
    x: Tensor, bank: Bank, weight: Tensor | None, bias: Tensor | None, dtype: torch.dtype, channels_last: bool
) -> Tensor:
    out = allocate(x, bank.output_shape(x.shape, weight), dtype, channels_last)
    aligned = not channels_last and out.shape[2] * out.shape[3] % 8 == 0
    x, layout = x.contiguous(), _layout(x, bank, weight, channels_last, aligned)
    if weight is None:
        grid = (_blocks(layout, out, "fixed"),)
        launch(fixed.forward, grid, TILES["fixed"], x, out, *x.shape[2:], layout, _matrices(bank))
    else:
        weights, constants = _dense_arguments(bank, weight, bias)
        grid, tile = (_blocks(layout, out, "dense"),), TILES["dense"]
        if bank.minmax and channels_last:  # its narrow stores hold more addresses, which would spill on sm_75
            tile = tile._replace(warps=2 * tile.warps)
        launch(dense.forward, grid, tile, x, weights, out, *x.shape[2:], layout, **constants)
    return out


def residuals_backward(
    grad: Tensor,
    x: Tensor,
    bank: Bank,
    weight: Tensor | None,
    bias: Tensor | None,
    for_x: bool,
    for_taps: bool,
) -> tuple[Tensor | None, Tensor | None]:
    """As `cpu.residuals_backward`. Responses are computed again, which is cheaper than storing them."""
    x, layout = x.contiguous(), _layout(x, bank, weight, grad.stride(1) == 1, False)
    taps = layout.depth * layout.rows * layout.columns
    sizes = *x.shape[2:], *grad.stride(), layout
    tap_grads = x.new_empty((len(x) * layout.planes * for_x, taps, *grad.shape[2:]), dtype=torch.float32)
    weight_grad = None
    if weight is None:
        grid = (_blocks(layout, grad, "fixed") * for_x,)
        launch(fixed.backward, grid, TILES["fixed"], x, grad, tap_grads, *sizes, _matrices(bank))
    else:
        weights, constants = _dense_arguments(bank, weight, bias)
        blocks, tile = _blocks(layout, grad, "dense backward"), dense.TILE.value

        def run(grid: tuple[int, ...], out: Tensor, for_weights: bool) -> None:
            arguments = x, weights, grad, out, blocks, *sizes
            options = constants | {"FOR_WEIGHTS": for_weights}
            launch(dense.backward, grid, TILES["dense backward"], *arguments, **options)

        if for_x:
            run((blocks, cdiv(taps, tile)), tap_grads, False)
        if for_taps:
            sums = weights.new_empty(min(blocks, MAX_PARTS), taps + 1, len(weight))
            run((len(sums), cdiv(taps + 1, tile), cdiv(len(weight), tile)), sums, True)
            weight_grad = sums.sum(0).T
    if not for_x:
        return None, weight_grad
    x_grad = torch.empty_like(x, dtype=torch.float32, memory_format=torch.contiguous_format)
    grid = (x.shape[0] * x.shape[1] * cdiv(x.shape[2] * x.shape[3], TILES["gather"].size),)
    launch(_gather, grid, TILES["gather"], tap_grads, x_grad, *x.shape[2:], *grad.shape[2:], layout)
    return x_grad, weight_grad


@kernel
def _gather(
    tap_grads,
    x_grad,
    height: tl.int32,
    width: tl.int32,
    out_height: tl.int32,
    out_width: tl.int32,
    BANK: tl.constexpr,
    BLOCK: tl.constexpr,
):
    """Each input pixel adds up what it was sent, at its own place and at its reflections'."""
    blocks = tl.cdiv(height * width, BLOCK)
    channel = (tl.program_id(0) // blocks).to(tl.int64)
    pixel = tl.program_id(0) % blocks * BLOCK + tl.arange(0, BLOCK)
    y, x, inside = pixel // width, pixel % width, pixel < height * width
    total = tl.zeros((BLOCK,), tl.float32)
    for mirror in range(9 if BANK.reflect else 1):  # along each axis: itself, before the start, past the end
        row = tl.where(mirror // 3 == 0, y, (mirror // 3 - 1) * 2 * (height - 1) - y)
        column = tl.where(mirror % 3 == 0, x, (mirror % 3 - 1) * 2 * (width - 1) - x)
        exists = inside & ((mirror // 3 == 0) | (row != y)) & ((mirror % 3 == 0) | (column != x))
        exists &= (row >= -BANK.top) & (row < height + BANK.bottom)
        exists &= (column >= -BANK.left) & (column < width + BANK.right)
        if tl.max(exists.to(tl.int32)) > 0:
            for tap in tl.static_range(BANK.rows * BANK.columns):
                i, j = row + (BANK.top - tap // BANK.columns), column + (BANK.left - tap % BANK.columns)
                sent = tap_grads + (channel * (BANK.rows * BANK.columns) + tap) * out_height * out_width
                mask = exists & (i >= 0) & (i < out_height) & (j >= 0) & (j < out_width)
                total += tl.load(sent + (i * out_width + j), mask, 0.0)
    tl.store(x_grad + channel * height * width + pixel, total, inside)
