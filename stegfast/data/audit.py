"""Finds the faults in a cover/stego data set that make training fail, or succeed falsely."""

from collections import defaultdict
from dataclasses import dataclass, field

import numpy as np
import torch
from torch import Tensor

from ..files import StrPath
from ..progress import in_threads
from .embedding import fingerprint
from .images import is_jpeg, list_images, read_gray

KEY_REUSE = "key reuse: changes that correlate with another image's"
LARGE_CHANGES = "changes beyond ±1"

_SKETCH = 2**14  # values that stand for a change map
_REUSE_SIGMAS = 7  # by chance, once in 10^11 comparisons
_NEIGHBOURS = 512  # images compared with each other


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
    cover_paths, stego_paths = list_images(covers, besides=stegos), list_images(stegos, besides=covers)
    faults: dict[str, list[str]] = defaultdict(list)
    for kind, paths, others in (
        ("strays: covers without a stego", cover_paths, stego_paths),
        ("strays: stegos without a cover", stego_paths, cover_paths),
    ):
        faults[kind] = [path.name for name, path in paths.items() if name not in others]

    def examine(name: str) -> _Pair:
        try:
            cover, stego = read_gray(cover_paths[name]), read_gray(stego_paths[name])
        except ValueError as error:
            return _Pair(fault=("unreadable files", str(error)))
        if cover.shape != stego.shape:
            return _Pair(fingerprint(cover), ("pairs of different sizes", name))
        changes = stego.numpy().astype(np.int16) - cover.numpy()
        pair = _Pair(fingerprint(cover), change_rate=np.count_nonzero(changes) / changes.size)
        if not pair.change_rate:
            pair.fault = ("identical pairs", name)
        elif not (is_jpeg(cover_paths[name]) and is_jpeg(stego_paths[name])):
            if (largest := np.abs(changes).max()) > 1:
                pair.fault = (LARGE_CHANGES, f"{name} (up to {largest})")
            else:
                pair.sketch = _sketch(changes)
        return pair

    names = [name for name in cover_paths if name in stego_paths]
    first_with: dict[str, str] = {}
    rates, waiting = [], {}
    for name, pair in zip(names, in_threads(examine, names, "checking"), strict=True):
        if pair.fault:
            faults[pair.fault[0]].append(pair.fault[1])
        if pair.change_rate is not None:
            rates.append(pair.change_rate)
        if pair.fingerprint and first_with.setdefault(pair.fingerprint, name) != name:
            faults["duplicate covers"].append(f"{name} = {first_with[pair.fingerprint]}")
        elif pair.sketch is not None:
            waiting[name] = pair.sketch
        if len(waiting) == _NEIGHBOURS or name == names[-1]:
            faults[KEY_REUSE] += _sharing_a_key(waiting)
            waiting = {}
    return Audit(len(names), float(np.mean(rates or [0])), {kind: v for kind, v in faults.items() if v})


def _sketch(changes: np.ndarray) -> Tensor:
    """Which of two neighbouring pixels changed, summed down to _SKETCH values; correlations survive that.

    Neighbours have nearly the same chance of a change, so the key decides between them, not the content.
    """
    changed = np.pad(changes.ravel() != 0, (0, -changes.size % (2 * _SKETCH)))
    return torch.from_numpy(np.diff(changed.reshape(-1, _SKETCH, 2).sum(0, dtype=np.float32))[:, 0])


def _sharing_a_key(sketches: dict[str, Tensor]) -> list[str]:
    """Under independent keys each product of two sketches' values is as likely + as -."""
    if len(sketches) < 2:
        return []
    maps = torch.stack(list(sketches.values()))
    squares = maps.square()
    sigmas = (maps @ maps.T).abs() / (squares @ squares.T).clamp_min(1).sqrt()
    shared = (sigmas.fill_diagonal_(0) > _REUSE_SIGMAS).any(1)
    return [name for name, found in zip(sketches, shared, strict=True) if found]
