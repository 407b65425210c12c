"""What the front end's kernels share. A program takes BLOCK consecutive pixels of one output plane.

BANK is a `Layout`. Offsets within a plane are int32, and all others int64.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from ... import spec
from .activations import clamp, tanh_slope

TLU, TANH = tl.constexpr(spec.TLU), tl.constexpr(spec.TANH)


class Layout(NamedTuple):
    """The compile-time facts of a call: those of its `spec.Bank`, and how its tensors lie."""

    channels: int
    activation: int
    threshold: float
    top: int
    bottom: int
    left: int
    right: int
    reflect: bool
    depth: int  # the filters' input channels, and their support
    rows: int
    columns: int
    planes: int  # groups of `depth` input channels in an image
    channels_last: bool
    aligned: bool  # every plane of the output starts on a 16-byte boundary


@triton.jit
def locate(block, height, width, BANK: tl.constexpr, BLOCK: tl.constexpr):
    """A block's plane, counted through the batch; its pixels' indices, rows and columns; a plane's size."""
    out_width = width + (BANK.left + BANK.right - BANK.columns + 1)
    pixels = (height + (BANK.top + BANK.bottom - BANK.rows + 1)) * out_width
    if BANK.aligned:
        pixels = pixels // 8 * 8  # no change, but the compiler now knows
    blocks = tl.cdiv(pixels, BLOCK)
    pixel = block % blocks * BLOCK + tl.arange(0, BLOCK)
    return (block // blocks).to(tl.int64), pixel, pixel // out_width, pixel % out_width, pixels


@triton.jit
def source(i, size, REFLECT: tl.constexpr):
    """The position that padded position i copies, and whether there is one."""
    if REFLECT:
        i = size - 1 - tl.abs(size - 1 - tl.abs(i))
    return i, (i >= 0) & (i < size)


@triton.jit
def activate(response, BANK: tl.constexpr):
    if BANK.activation == TLU:
        response = clamp(response, -BANK.threshold, BANK.threshold)
    if BANK.activation == TANH:
        response = BANK.threshold * _tanh(response)
    return response


@triton.jit
def activate_backward(grad, undivided, DIVISOR: tl.constexpr, BANK: tl.constexpr):
    """The gradient of `undivided`. The bound is tested before dividing, where integers are exact."""
    if BANK.activation == TLU:
        grad = tl.where(tl.abs(undivided) <= BANK.threshold * DIVISOR, grad, 0.0)
    if BANK.activation == TANH:
        grad *= BANK.threshold * tanh_slope(undivided * (1.0 / DIVISOR))
    return grad * (1.0 / DIVISOR)


@triton.jit
def _tanh(x):
    """Cheaper than the epilogue's, and as good on the scale of a pixel."""
    return 1.0 - 2.0 / (tl.exp(2.0 * clamp(x, -10.0, 10.0)) + 1.0)


@triton.jit
def store_tile(out, tile, channel, wanted, place, BANK: tl.constexpr):
    """Writes a (channels, pixels) tile. The compiler regroups it so that neighbours write together."""
    plane, pixel, _, _, pixels = place
    if BANK.channels_last:
        step: tl.constexpr = BANK.planes * BANK.channels
        out += plane // BANK.planes * pixels * step + plane % BANK.planes * BANK.channels
        out += channel[:, None] + pixel[None, :].to(tl.int64) * step
    else:
        out += (plane * BANK.channels + channel[:, None]) * pixels + pixel[None, :]
    tl.store(out, tile.to(out.dtype.element_ty), wanted[:, None] & (pixel < pixels)[None, :])


@triton.jit
def gradient_pointers(grad, strides, place, BANK: tl.constexpr):
    """Where each pixel's first channel lies in a gradient with any strides, and the step to the next."""
    plane, _, y, x, _ = place
    grad += plane // BANK.planes * strides[0] + plane % BANK.planes * BANK.channels * strides[1]
    return grad + y * strides[2] + x * strides[3], strides[1]


@triton.jit
def load_tile(pointers, channel, wanted, place, BANK: tl.constexpr):
    """A float32 (channels, pixels) tile of the gradient; zero where not `wanted` or past the plane."""
    first, step = pointers
    offset = channel if BANK.channels_last else channel * step
    mask = wanted[:, None] & (place[1] < place[4])[None, :]
    return tl.load(first[None, :] + offset[:, None], mask, 0.0).to(tl.float32)
