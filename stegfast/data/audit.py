"""Finds the faults in a cover/stego data set that make training fail, or succeed falsely."""

import math
from collections import defaultdict
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np
from torch import Tensor

from ..embedding import fingerprint
from ..files import StrPath
from ..progress import in_threads
from . import keys
from .identity import Identity, identify, photographs
from .images import Picture, read_picture
from .sources import paired

KEY_REUSE = "key reuse: changes that correlate with another image's"
LARGE_CHANGES = "changes beyond ±1"

_NEIGHBOURS = 512  # images whose keys are compared with each other, at most


@dataclass
class Audit:
    pairs: int = 0
    change_rate: float = 0.0  # the mean share of pixels that differ
    faults: dict[str, list[str]] = field(default_factory=dict)  # from a kind of fault to its files


@dataclass
class _Pair:
    fingerprint: str | None = None
    fault: tuple[str, str] | None = None
    change_rate: float | None = None
    sketch: Tensor | None = None


def check(covers: StrPath, stegos: StrPath) -> Audit:
    """Looks for strays, unreadable files, identical pairs, changes beyond ±1, key reuse and duplicate covers.

    JPEG pairs are changed in their coefficients, so they are not held to ±1 or tested for key reuse.
    """
    cover_paths, stego_paths = paired(covers, stegos)
    identities: dict[str, Identity] = {}

    def read(name: str) -> tuple[Picture, Picture]:
        cover = read_picture(cover_paths[name])
        identities[name] = identify(cover.pixels, cover.others)
        return cover, read_picture(stego_paths[name])

    audit = compare([name for name in cover_paths if name in stego_paths], read)
    faults = {
        "strays: covers without a stego": _strays(cover_paths, stego_paths),
        "strays: stegos without a cover": _strays(stego_paths, cover_paths),
        **audit.faults,
        "duplicate covers": _duplicates(dict(sorted(identities.items()))),
    }
    audit.faults = {kind: names for kind, names in faults.items() if names}
    return audit


def _strays(paths: Mapping[str, Path], others: Mapping[str, Path]) -> list[str]:
    return [path.name for name, path in paths.items() if name not in others]


def _duplicates(identities: Mapping[str, Identity]) -> list[str]:
    first: dict[str, str] = {}
    labelled = zip(identities, photographs(list(identities.values())), strict=True)
    return [f"{name} = {first[label]}" for name, label in labelled if first.setdefault(label, name) != name]


def compare(names: list[str], read: Callable[[str], tuple[Picture, Picture]]) -> Audit:
    """The faults that show between covers and their stegos, which `read` gives by name."""

    def examine(name: str) -> _Pair:
        try:
            cover, stego = read(name)
        except ValueError as error:
            return _Pair(fault=("unreadable files", str(error)))
        if cover.pixels.shape[-2:] != stego.pixels.shape[-2:]:
            return _Pair(fault=("pairs of different sizes", name))
        changes = stego.pixels.numpy().astype(np.int16) - cover.pixels.numpy()  # gray meets each plane
        pair = _Pair(fingerprint(cover.pixels), change_rate=np.count_nonzero(changes) / changes.size)
        if not pair.change_rate:
            pair.fault = ("identical pairs", name)
        elif not (cover.jpeg and stego.jpeg):
            if (largest := np.abs(changes).max()) > 1:
                pair.fault = (LARGE_CHANGES, f"{name} (up to {largest})")
            else:
                pair.sketch = keys.sketch(changes)
        return pair

    faults: dict[str, list[str]] = defaultdict(list)
    rates, waiting, met = [], {}, set()
    together = math.ceil(len(names) / max(1, math.ceil(len(names) / _NEIGHBOURS)))  # none is left alone
    for name, pair in zip(names, in_threads(examine, names, "checking"), strict=True):
        if pair.fault:
            faults[pair.fault[0]].append(pair.fault[1])
        if pair.change_rate is not None:
            rates.append(pair.change_rate)
        if pair.sketch is not None and pair.fingerprint not in met:  # equal covers rightly get equal keys
            waiting[name] = pair.sketch
            met.add(pair.fingerprint)
        if len(waiting) == together or name == names[-1]:
            faults[KEY_REUSE] += keys.sharing_a_key(waiting)
            waiting = {}
    return Audit(len(names), float(np.mean(rates or [0])), {kind: v for kind, v in faults.items() if v})
