"""SRM's submodels, as the one table that the reference and the kernel both read."""

from functools import cache
from typing import NamedTuple

import numpy as np

from .. import filters

BINS = 625  # runs of four values from -2 to 2

# A histogram's sets of residuals, for runs along rows and for runs down columns; None means the same.
# Commas part the sets. A name that ends in h has a twin in v, which exchanges the two directions.
_FIRST_AND_THIRD = {
    "spam14h": ("E", "N"),
    "minmax22h": ("E W", "N S"),
    "minmax24": ("N E, N W, S E, S W", None),
    "minmax34h": ("W N E, W S E", "N E S, N W S"),
    "minmax41": ("N E S W", None),
    "minmax34": ("N NE E, E SE S, S SW W, W NW N", None),
    "minmax48h": (
        "NW N NE E, NW N NE W, SW S SE E, SW S SE W",
        "NE E SE N, NE E SE S, NW W SW N, NW W SW S",
    ),
    "minmax54": ("NW N NE E SE, NE E SE S SW, SE S SW W NW, SW W NW N NE", None),
}
_SECOND = {
    "spam12h": ("E", "N"),
    "minmax21": ("E N", None),
    "minmax41": ("E N NE SE", None),
    "minmax32": ("E N NE, E N SE", None),
    "minmax24h": ("E NE, E SE", "N NE, N SE"),
}
_SQUARES = {
    "spam11": ("Q", None),
    "spam14h": ("N, S", "E, W"),
    "minmax24": ("N E, N W, S E, S W", None),
    "minmax22h": ("N S", "E W"),
    "minmax41": ("N E S W", None),
}


class Family(NamedTuple):
    """Residuals of one order."""

    name: str
    residuals: str  # their names, in the order of `filters.srm`
    margin: int
    steps: tuple[float, ...]  # q: the quantisation steps, in multiples of the centre tap
    histograms: dict[str, tuple[str, str | None]]
    order: str  # of its submodels in the authors' MATLAB code; bare numbers are minmax

    def steps_of(self, all_steps: bool) -> tuple[float, ...]:
        return self.steps if all_steps else (1,)

    def taps(self) -> np.ndarray:
        """Integers, (residuals, side, side)."""
        first = sum(len(family.residuals.split()) for family in FAMILIES[: FAMILIES.index(self)])
        window = slice(2 - self.margin, 3 + self.margin)
        return _TAPS[first : first + len(self.residuals.split()), window, window]

    def quantise(self, residuals: np.ndarray, q: float) -> np.ndarray:
        """From 0 to 4: the residual in steps, with halves rounded away from zero, clipped at 2, plus 2."""
        step = q * filters.GROUP_DIVISORS[FAMILIES.index(self)]
        twice = 2 * np.abs(residuals)
        return 2 + np.sign(residuals).astype(np.int8) * (
            (twice >= step).astype(np.int8) + (twice >= 3 * step)
        )


_TAPS = filters.srm(normalize=False).numpy()[:, 0].astype(np.int16)
_COMPASS, _ORDER = "N NE E SE S SW W NW", "22h 34h 22v 24 34v 41 34 48h 48v 54 spam14hv"
FAMILIES = (
    Family("s1", _COMPASS, 1, (1, 2), _FIRST_AND_THIRD, _ORDER),
    Family("s2", "N NE E SE", 1, (1, 1.5, 2), _SECOND, "21 41 32 24h 24v spam12hv"),
    Family("s3", _COMPASS, 2, (1, 1.5, 2), _FIRST_AND_THIRD, _ORDER),
    Family("s3x3", "Q N E S W", 1, (1, 1.5, 2), _SQUARES, "24 22h 22v 41 spam14hv"),
    Family("s5x5", "Q N E S W", 2, (1, 1.5, 2), _SQUARES, "24 22h 22v 41 spam11 spam14hv"),
)

Sets = tuple[tuple[int, ...], ...]


class Histogram(NamedTuple):
    """The runs of some sets of residuals. A set of one gives its residual, and a larger one its extremes."""

    family: Family
    name: str
    q: float
    sets: tuple[Sets, Sets]  # for runs down columns, and along rows

    @property
    def is_spam(self) -> bool:
        return self.name.startswith("spam")

    @property
    def size(self) -> int:
        return 169 if self.is_spam else 325

    @property
    def merged(self) -> np.ndarray:
        """Each of the 625 runs' place among the features."""
        return _merged(self.is_spam)


@cache
def _merged(with_negations: bool) -> np.ndarray:
    """A run shares its place with its reverse. Places go by their first run, but spam's 0000 leads."""
    runs = np.arange(BINS).reshape(5, 5, 5, 5)
    first = np.minimum(runs, runs.T).ravel()
    if with_negations:
        first = np.minimum(first, first[::-1])
        first[BINS // 2] = -1
    return np.unique(first, return_inverse=True)[1]


def _histogram(family: Family, name: str, q: float) -> Histogram:
    twin = name.endswith("v")
    along, down = family.histograms[name[:-1] + "h" if twin else name]
    number = family.residuals.split().index
    first, second = (
        tuple(tuple(map(number, each.split())) for each in sets.split(",")) for sets in (down or along, along)
    )
    return Histogram(family, name, q, (second, first) if twin else (first, second))


@cache
def submodels(all_steps: bool) -> dict[str, list[Histogram]]:
    """Each submodel's one or two histograms, in order. Without `all_steps`, only those with q = 1."""
    found = {}
    for family in FAMILIES:
        for q in family.steps_of(all_steps):
            for short in family.order.split():
                name = short if short.startswith("spam") else f"minmax{short}"
                if name == "spam11":
                    prefix, parts = "s35", [(each, name) for each in FAMILIES[-2:]]
                elif name.endswith("hv"):
                    prefix, parts = family.name, [(family, name[:-2] + end) for end in "hv"]
                else:
                    prefix, parts = family.name, [(family, name)]
                found[f"{prefix}_{name}_q{q:g}".replace(".", "")] = [_histogram(*part, q) for part in parts]
    return found


@cache
def histograms(all_steps: bool) -> list[Histogram]:
    return [histogram for parts in submodels(all_steps).values() for histogram in parts]


class Scan(NamedTuple):
    sets: Sets
    histograms: tuple[int, ...]  # for each step, its place in `histograms`


class Pass(NamedTuple):
    """A family and a direction of runs, as the kernel takes them; see csrc/features/srm.h."""

    transposed: bool
    margin: int
    residuals: tuple[tuple[tuple[int, int, int], ...], ...]  # each one's taps: row, column, weight
    thresholds: tuple[int, ...]  # the residuals at which any step's value changes
    values: tuple[tuple[int, ...], ...]  # for each step, its value below the first threshold and at each
    scans: tuple[Scan, ...]


def _pass(family: Family, transposed: bool, all_steps: bool) -> Pass:
    residuals = np.arange(-64, 65)
    values = np.stack([family.quantise(residuals, q) for q in family.steps_of(all_steps)])
    changes = 1 + np.flatnonzero(np.diff(values).any(0))
    scans: dict[str, Scan] = {}
    for place, histogram in enumerate(histograms(all_steps)):
        if histogram.family is family:
            earlier = scans[histogram.name].histograms if histogram.name in scans else ()
            scans[histogram.name] = Scan(histogram.sets[transposed], (*earlier, place))
    taps = family.taps().swapaxes(1, 2) if transposed else family.taps()
    return Pass(
        transposed,
        family.margin,
        tuple(tuple((y, x, int(weight)) for (y, x), weight in np.ndenumerate(t) if weight) for t in taps),
        tuple(residuals[changes].tolist()),
        tuple(map(tuple, values[:, [0, *changes]].tolist())),
        tuple(scans.values()),
    )


@cache
def passes(all_steps: bool) -> tuple[Pass, ...]:
    """The longest come first, so that the threads finish together."""
    found = [_pass(family, transposed, all_steps) for family in FAMILIES for transposed in (False, True)]
    return tuple(sorted(found, key=lambda each: -len(each.thresholds) * sum(len(s.sets) for s in each.scans)))
