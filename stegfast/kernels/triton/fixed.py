"""The fixed SRM and DCT filters. Each thread holds one pixel's 25 neighbours and responses in registers.

Every linear step is a sparse matrix taken from `stegfast.filters` and unrolled at compile time, so
zero taps cost nothing and the backward pass is the same code on the transposed matrices.
"""

import hashlib

import numpy as np
import torch
import triton
import triton.language as tl

from ... import filters
from ...spec import Bank
from .launch import kernel
from .pixels import activate, activate_backward, gradient_pointers, load_tile, locate, source, store_tile

GROUP_STARTS = tl.constexpr(tuple(np.cumsum([0, *filters.GROUP_SIZES]).tolist()))
# The responses, in order: 30 SRM, 25 distinct DCT, 10 extremes. What no channel reads is compiled away.
FIRST_DCT, FIRST_EXTREME, RESPONSES = tl.constexpr(30), tl.constexpr(55), tl.constexpr(65)
TILE = tl.constexpr(32)  # channels moved at once: 128 bytes of float32


class Matrices:
    """A bank's linear steps, for the kernels to consult while they compile. "name.T" is a transpose."""

    def __init__(self, bank: Bank) -> None:
        basis = filters.dct(torch.float64, distinct=True)[:5, 0, 0].numpy() * 5**0.5
        aliases = np.array([sign * np.eye(5)[alias] for alias, sign in filters.DCT_ALIASES])
        srm, dct, extremes = np.split(np.eye(RESPONSES.value), [FIRST_DCT.value, FIRST_EXTREME.value])
        dct = dct if bank.distinct else np.kron(aliases, aliases) @ dct
        channels = np.concatenate([srm] * bank.linear + [dct] * bank.dct + [extremes] * bank.minmax)
        steps = {
            "srm": filters.srm(normalize=False).flatten(1).numpy(),
            "across": np.kron(np.eye(5), basis),
            "down": np.kron(basis, np.eye(5)),
            "channels": np.pad(
                channels, ((0, bank.channels + -bank.channels % TILE.value - len(channels)), (0, 0))
            ),
        }
        steps |= {f"{name}.T": matrix.T for name, matrix in steps.items()}
        self._terms = {
            name: [[(int(j), float(row[j])) for j in row.nonzero()[0]] for row in matrix]
            for name, matrix in steps.items()
        }
        divisors = [
            *filters.SRM_DIVISORS,
            *[1] * len(basis) ** 2,
            *np.repeat(filters.GROUP_DIVISORS, 2).tolist(),
        ]
        self._divisors = divisors if bank.normalize else [1] * len(divisors)
        self._key = hashlib.sha256(repr((self._terms, self._divisors)).encode()).hexdigest()[:16]

    def __repr__(self) -> str:
        return self._key  # Triton's cache knows a constant by its repr

    def rows(self, name: str) -> int:
        return len(self._terms[name])

    def terms(self, name: str, row: int) -> int:
        return len(self._terms[name][row])

    def column(self, name: str, row: int, term: int) -> int:
        return self._terms[name][row][term][0]

    def factor(self, name: str, row: int, term: int) -> float:
        return self._terms[name][row][term][1]

    def divisor(self, response: int) -> int:
        return self._divisors[response]

    def shows(self, response: int) -> bool:
        return self.terms("channels.T", response) > 0


@triton.jit
def _apply(M: tl.constexpr, NAME: tl.constexpr, values):
    rows = ()
    for i in tl.static_range(M.rows(NAME)):
        total = tl.full(values[0].shape, 0.0, tl.float32)
        for j in tl.static_range(M.terms(NAME, i)):
            term = values[M.column(NAME, i, j)] * M.factor(NAME, i, j)
            total = term if j == 0 else total + term
        rows += (total,)
    return rows


@triton.jit
def _responses(image, height, width, place, BANK: tl.constexpr, M: tl.constexpr):
    """Undivided, so that on integer pixels the SRM ones are exact."""
    plane, _, y, x, _ = place
    image += plane * height * width
    patch = ()
    for dy in tl.static_range(5):
        row, has_row = source(y + (dy - BANK.top), height, BANK.reflect)
        for dx in tl.static_range(5):
            column, has_column = source(x + (dx - BANK.left), width, BANK.reflect)
            patch += (tl.load(image + (row * width + column), has_row & has_column, 0).to(tl.float32),)
    responses = _apply(M, "srm", patch) + _apply(M, "down", _apply(M, "across", patch))
    for group in tl.static_range(5):
        members = responses[GROUP_STARTS[group] : GROUP_STARTS[group + 1]]
        low, high = members[0], members[0]
        for k in tl.static_range(1, len(members)):
            low = tl.minimum(low, members[k], tl.PropagateNan.ALL)
            high = tl.maximum(high, members[k], tl.PropagateNan.ALL)
        responses += (low, high)
    return responses


@triton.jit
def _stack(values):
    """A power of two of (pixels,) values as the columns of a (pixels, 2, 2, ..) tile."""
    if len(values) == 1:
        return values[0]
    else:
        pairs = ()
        for i in tl.static_range(len(values) // 2):
            pairs += (tl.join(values[i], values[i + len(values) // 2]),)
        return _stack(pairs)


@triton.jit
def _unstack(tile):
    """The columns of a (pixels, 2, 2, ..) tile."""
    if len(tile.shape) == 1:
        return (tile,)
    else:
        even, odd = tl.split(tile)
        evens, odds = _unstack(even), _unstack(odd)
        columns = ()
        for i in tl.static_range(len(evens)):
            columns += (evens[i], odds[i])
        return columns


@kernel
def forward(
    image,
    out,
    height: tl.int32,
    width: tl.int32,
    BANK: tl.constexpr,
    M: tl.constexpr,
    BLOCK: tl.constexpr,
):
    place = locate(tl.program_id(0), height, width, BANK, BLOCK)
    responses = _responses(image, height, width, place, BANK, M)
    active = ()
    for k in tl.static_range(RESPONSES):
        active += (activate(responses[k] * (1.0 / M.divisor(k)), BANK),)
    channels = _apply(M, "channels", active)
    for first in tl.static_range(0, M.rows("channels"), TILE):
        channel = first + tl.arange(0, TILE)
        tile = tl.trans(tl.reshape(_stack(channels[first : first + TILE]), (BLOCK, TILE)))
        store_tile(out, tile, channel, channel < BANK.channels, place, BANK)


@kernel
def backward(
    image,
    grad,
    tap_grads,
    height: tl.int32,
    width: tl.int32,
    image_stride: tl.int64,
    channel_stride: tl.int64,
    row_stride: tl.int64,
    column_stride: tl.int64,
    BANK: tl.constexpr,
    M: tl.constexpr,
    BLOCK: tl.constexpr,
):
    """tap_grads[plane, tap, pixel]: what each output pixel sends to the input pixel under each tap."""
    place = locate(tl.program_id(0), height, width, BANK, BLOCK)
    plane, pixel, _, _, pixels = place
    pointers = gradient_pointers(grad, (image_stride, channel_stride, row_stride, column_stride), place, BANK)
    channels = ()
    if BANK.channels_last:
        for first in tl.static_range(0, M.rows("channels"), TILE):
            channel = first + tl.arange(0, TILE)
            tile = load_tile(pointers, channel, channel < BANK.channels, place, BANK)
            channels += _unstack(tl.reshape(tl.trans(tile), (BLOCK, 2, 2, 2, 2, 2)))
    else:
        for k in tl.static_range(tl.constexpr(BANK.channels)):
            channels += (tl.load(pointers[0] + k * pointers[1], pixel < pixels, 0.0).to(tl.float32),)

    responses = _responses(image, height, width, place, BANK, M)
    active = _apply(M, "channels.T", channels)
    grads = ()
    for k in tl.static_range(RESPONSES):
        if M.shows(k):
            grads += (activate_backward(active[k], responses[k], M.divisor(k), BANK),)
        else:
            grads += (active[k],)

    srm = ()
    for group in tl.static_range(5):
        srm += _with_extremes(responses, grads, group, M.shows(FIRST_EXTREME))
    taps = _apply(M, "srm.T", srm)
    dct = _apply(M, "across.T", _apply(M, "down.T", grads[FIRST_DCT:FIRST_EXTREME]))
    for tap in tl.static_range(25):
        total = taps[tap] + dct[tap] if M.shows(FIRST_DCT) else taps[tap]
        tl.store(tap_grads + (plane * 25 + tap) * pixels + pixel, total, pixel < pixels)


@triton.jit
def _with_extremes(responses, grads, GROUP: tl.constexpr, MINMAX: tl.constexpr):
    """A group's gradients, with that of each extreme shared equally among the members that attain it."""
    members = responses[GROUP_STARTS[GROUP] : GROUP_STARTS[GROUP + 1]]
    own = grads[GROUP_STARTS[GROUP] : GROUP_STARTS[GROUP + 1]]
    for extreme in tl.static_range(FIRST_EXTREME + 2 * GROUP, FIRST_EXTREME + 2 * GROUP + 2 * MINMAX):
        ties = tl.zeros_like(members[0])
        for k in tl.static_range(len(members)):
            ties += tl.where(members[k] == responses[extreme], 1.0, 0.0)
        share = grads[extreme] / ties
        shared = ()
        for k in tl.static_range(len(members)):
            shared += (own[k] + tl.where(members[k] == responses[extreme], share, 0.0),)
        own = shared
    return own
