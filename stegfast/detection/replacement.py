"""The test for replaced low bits, which needs no network and no calibration.

The votes by row and by column propose places. The votes by level then confirm one: replacement acts alike
at every level, while a tone curve, a poster's steps or a smooth sky sways each level another way.
"""

from collections.abc import Iterator, Sequence
from functools import partial
from itertools import pairwise
from typing import NamedTuple

import numpy as np

from .results import MAP_SIDE, REPLACED_BITS, Map, Result
from .votes import BITS, Tally, tally

SIGMAS = 5.5  # an estimate must lie this many standard errors over zero
LEAST_SHARE = 0.04, 0.15, 0.15, 0.15  # by bit: clean images can show less than this, however large they are
RUN_SHARE = 0.3  # half of the least that a filled run shows: plain text gives about 0.6
MOST_SHARE = 2.5  # text in several bits can show this much, since its bits go together; dither shows more
LEAST_LINES = 3  # of a run: a ruled line can sway one or two
LEVEL_SWAY, LONE_SWAY = 0.1, 0.5  # how far a clean level may stray, among many and alone
PROPOSALS = 3


class Place(NamedTuple):
    """The rows or columns from `start` up to `stop`."""

    axis: str
    start: int
    stop: int

    def cut(self, planes: np.ndarray) -> np.ndarray:
        """With the line on each side that the votes need."""
        lines = slice(max(0, self.start - 1), self.stop + 1)
        return planes[:, lines] if self.axis == "rows" else planes[:, :, lines]


class Estimate(NamedTuple):
    share: float  # of the pixels, that carry a bit of the message
    error: float


class Proposal(NamedTuple):
    sigmas: float
    share: float
    layer: int
    bit: int
    place: Place | None  # None for the whole image


class Layer(NamedTuple):
    name: str
    planes: np.ndarray
    plane: int

    def tally(self, place: Place | None = None) -> Tally:
        return tally(self.planes if place is None else place.cut(self.planes), self.plane)


def examine(planes: np.ndarray, alpha: np.ndarray | None = None) -> Result | None:
    """For uint8 (1 or 3, H, W) planes, and (H, W) alpha."""
    if min(planes.shape[1:]) < 3:
        return None
    names = ("gray",) if len(planes) == 1 else ("red", "green", "blue")
    layers = [Layer(name, planes, plane) for plane, name in enumerate(names)]
    layers += [] if alpha is None else [Layer("alpha", alpha[None], 0)]
    tallies = [layer.tally() for layer in layers]
    overall = [_by_level(sums.levels, range(BITS)) for sums in tallies]

    whole = [_weighed(bits, i, bit, None) for i, bits in enumerate(overall) for bit in range(BITS)]
    runs = [run for i, sums in enumerate(tallies) for run in _runs(sums, i)]
    confirmed = [
        _weighed(_by_level(layers[i].tally(place).levels, range(bit + 1)), i, bit, place)
        for _, _, i, bit, place in sorted(runs, key=lambda run: -run.sigmas)[:PROPOSALS]
    ]
    best = max(whole + confirmed, key=lambda each: each.sigmas)
    result = partial(
        Result,
        REPLACED_BITS,
        value=best.sigmas,
        threshold=SIGMAS,
        map=partial(_map, layers[best.layer], best.bit),
    )
    if _by_level(tallies[best.layer].levels, [7])[0].share > 0.8:
        return result("unsure", "it is noise in every bit, with no picture to tell a message from")
    if best.sigmas > SIGMAS:
        reason, estimates = _describe(layers, best)
        return result("failed", f"low bits were replaced: {reason}", estimates=estimates)
    if any(_could_hide(tallies[i].levels[0], overall[i][0]) for i in range(len(planes))):
        return result("unsure", "it is too noisy or too even to rule out replaced bits")
    if any(each.bit == 0 and 0.6 < each.share < 1.2 for each in confirmed):
        return result("unsure", "part of it looks like replaced bits, but dither or noise could do the same")
    return result("passed")


def _could_hide(histogram: np.ndarray, lowest: Estimate) -> bool:
    """Whether half of the lowest bits could be a message. They cannot if few pixels' bits vary at all."""
    varying = histogram.reshape(-1, 2).min(1).sum() > histogram.sum() / 20
    return bool(varying and lowest.share + 2 * lowest.error > 0.5)


def _weighed(estimates: Sequence[Estimate], layer: int, bit: int, place: Place | None) -> Proposal:
    """With no sigmas if a clean image could show such a share, or replacement could not."""
    share, error = estimates[bit]
    least = LEAST_SHARE[bit] if place is None else RUN_SHARE
    if bit and estimates[0].share + 3 * estimates[0].error < share / 2:
        least = 0.8  # tools start at the lowest bit, and a stretch by 4/3 can mimic the next one
    return Proposal(share / error if least < share < MOST_SHARE else 0.0, share, layer, bit, place)


def _by_level(levels: np.ndarray, bits: Sequence[int]) -> list[Estimate]:
    """Each bit's share, from the groups of levels that its replacement mixes. No one group can decide."""
    estimates = []
    for bit in bits:
        halves = levels.reshape(4, -1, 2, 2**bit).sum(3)
        used = np.flatnonzero(halves[0].any(1))
        pixels, weights, squares, _ = halves[:, used].sum(2)
        scale = 2 / 2**bit / weights
        shares, variances = scale * (halves[3, used, 1] - halves[3, used, 0]), scale**2 * squares + 1 / pixels
        # Replacement leaves no half of a group unused, as a contrast stretch or a palette does.
        shares = np.minimum(shares, 4 * MOST_SHARE * halves[0, used].min(1) / pixels)
        trust = 1 / (variances + LEVEL_SWAY**2)
        trust /= trust.sum()
        share = trust @ shares
        variance = max(trust**2 @ variances, trust**2 @ np.square(shares - share))
        # Noise or dither about a flat level looks like replacement, but spills into the next levels.
        largest = pixels.argmax()
        spilt = pixels[abs(used - used[largest]) == 1].sum()
        sealed = 0.6 < shares[largest] < 1.1 and pixels[largest] > 250 * (spilt + 16)
        sway = 0 if sealed else LONE_SWAY / (1 + bit) * trust @ trust
        estimates.append(Estimate(float(share), float(np.sqrt(variance + sway**2))))
    return estimates


def _runs(sums: Tally, layer: int) -> Iterator[Proposal]:
    """For each bit, the stretch of rows and that of columns which look most filled, if they stand out."""
    for axis, lines in (("rows", sums.rows), ("columns", sums.columns)):
        running = np.zeros((len(lines), lines.shape[1] + 1))
        np.cumsum(lines, 1, out=running[:, 1:])
        weights, squares, votes = running[0], running[1], running[2:] * 2 / 2 ** np.arange(BITS)[:, None]
        for bit, gain in enumerate(votes - RUN_SHARE * weights):
            stop = int((gain - np.minimum.accumulate(gain)).argmax())
            start = int(gain[: stop + 1].argmin())
            if stop - start < LEAST_LINES or (weight := weights[stop] - weights[start]) <= 0:
                continue
            total = votes[bit, stop] - votes[bit, start]
            sigmas = total / (2 / 2**bit * np.sqrt(squares[stop] - squares[start]))
            if sigmas > SIGMAS and total < MOST_SHARE * weight:
                stop += stop == lines.shape[1] - 1  # the last line has no votes
                yield Proposal(sigmas, total / weight, layer, bit, Place(axis, start, stop))


def _describe(layers: Sequence[Layer], best: Proposal) -> tuple[str, dict]:
    """The message's length and place, in words and in figures."""
    _, height, width = layers[0].planes.shape
    place = best.place or Place("rows", 0, height)
    lines, across = (height, width) if place.axis == "rows" else (width, height)
    whole = place.stop - place.start > 0.9 * lines
    share = min(1.0, best.share)
    found = {}
    for i, layer in enumerate(layers):
        by_bit = list(enumerate(_by_level(layer.tally(place).levels, range(8))))
        shown = [b for b, e in by_bit if e.share > max(share / 3, 2.5 * e.error)]
        if shown := shown + [best.bit] * (i == best.layer):  # a high bit's votes drown those of the low ones
            lowest = min(b for b, e in by_bit if b in shown or e.share + 3 * e.error > share / 2)
            found[layer.name] = range(lowest, max(shown) + 1)
    share = 1.0 if not whole and share > 0.5 else share
    size = round(share * (place.stop - place.start) * across * sum(map(len, found.values())) / 8)
    bits = sorted(set().union(*found.values()))
    where = f"{share:.0%} of the pixels" if whole else f"{place.axis} {place.start} to {place.stop - 1}"
    which = f"bit {bits[0]}" if len(bits) == 1 else f"bits {bits[0]} to {bits[-1]}"
    estimates: dict[str, object] = {"bytes": size, "share": share, "planes": list(found), "bits": bits}
    estimates |= {} if whole else {place.axis: [place.start, place.stop - 1]}
    return f"about {float(f'{size:.2g}'):,.0f} bytes in {where}, in {which} of {', '.join(found)}", estimates


def _map(layer: Layer, bit: int) -> Map:
    _, height, width = layer.planes.shape
    cell = max(16, max(height, width) // MAP_SIDE)
    rows, columns = (np.linspace(0, side, max(1, side // cell) + 1, dtype=int) for side in (height, width))
    bands = [layer.tally(Place("rows", *ends)).columns for ends in pairwise(rows)]
    sums = np.add.reduceat(np.array(bands), columns[:-1], 2)
    scale = 2 / 2**bit / sums[:, 0]
    faded = scale * sums[:, 2 + bit] / (1 + scale**2 * sums[:, 1] / 0.2**2)  # where the estimate is rough
    return Map(faded, f"share of bit {bit} of {layer.name} that was replaced", 1.0)
