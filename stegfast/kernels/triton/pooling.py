"""The geometry of an average pool, from either side.

Pixels are counted within one image. `sizes` is the input's height and width, then the output's.
S is a `Settings`.
"""

import triton
import triton.language as tl


@triton.jit
def tap(pixel, i, sizes, S: tl.constexpr):
    """The input pixel under tap i of each output pixel, and whether there is one."""
    height, width, out_height, out_width = sizes
    exists = pixel < out_height * out_width
    if S.pools:
        y = pixel // out_width * S.stride + (i // S.columns - S.top)
        x = pixel % out_width * S.stride + (i % S.columns - S.left)
        pixel = y * width + x
        exists &= (y >= 0) & (y < height) & (x >= 0) & (x < width)
    return pixel, exists


@triton.jit
def covering(pixel, i, sizes, S: tl.constexpr):
    """The i-th output pixel whose window holds each input pixel, whether there is one, and its `share`."""
    height, width, out_height, out_width = sizes
    exists, part = pixel < height * width, 1.0
    if S.pools:
        y, has_row = _covering(pixel // width + S.top, i // S.across, out_height, S.rows, S.stride)
        x, has_column = _covering(pixel % width + S.left, i % S.across, out_width, S.columns, S.stride)
        pixel, part = y * out_width + x, share(y, x, sizes, S)
        exists &= has_row & has_column
    return pixel, exists, part


@triton.jit
def _covering(padded, back, outputs, SIZE: tl.constexpr, STRIDE: tl.constexpr):
    """Along one axis: the window that lies `back` before the last one to start by this position."""
    window = padded // STRIDE - back
    return window, (padded >= 0) & (window >= 0) & (window < outputs) & (padded < window * STRIDE + SIZE)


@triton.jit
def share(y, x, sizes, S: tl.constexpr):
    """The weight of each value in the average at this output row and column."""
    if S.count_padding:
        return 1.0 / (S.rows * S.columns)
    else:
        top, left = y * S.stride - S.top, x * S.stride - S.left
        rows = tl.minimum(top + S.rows, sizes[0]) - tl.maximum(top, 0)
        columns = tl.minimum(left + S.columns, sizes[1]) - tl.maximum(left, 0)
        return 1.0 / tl.maximum(rows * columns, 1)
