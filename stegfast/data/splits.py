"""Splits by cover. All the copies of a photograph stay together."""

import hashlib
import os
from collections import Counter
from collections.abc import Collection, Mapping, Sequence
from numbers import Real
from pathlib import Path

from .. import files
from .sources import known_names, some

PARTS = ("train", "validation", "test")
Parts = dict[str, list[str]]
Given = Sequence[float] | Mapping[str, Sequence[str]] | files.StrPath


def understood(given: Given, names: Collection[str]) -> Sequence[float] | Parts:
    """Ratios, also as "8:1:1"; or lists of these `names`, also in a JSON file."""
    if isinstance(given, str) and ":" in given and not os.path.exists(given):
        try:
            given = [float(ratio) for ratio in given.split(":")]
        except ValueError:
            raise ValueError(f"a split is three numbers, such as 8:1:1, or a file; got {given!r}") from None
    if isinstance(given, str | os.PathLike):
        if not os.path.isfile(given):
            raise FileNotFoundError(f"there is no file {given}; a split is that or ratios, such as 8:1:1")
        given = files.read_record(Path(given), (), f"it should be JSON, with the lists {', '.join(PARTS)}")
    if isinstance(given, Mapping):
        return _listed(given, names)
    check_ratios(given)
    return given


def _listed(given: Mapping[str, Sequence[str]], names: Collection[str]) -> Parts:
    if given.keys() - set(PARTS) or any(
        isinstance(each, str) or not isinstance(each, Collection) for each in given.values()
    ):
        raise ValueError(f"a split has lists of names called {', '.join(PARTS)}; got {some(given)}")
    try:
        parts = {part: sorted(set(known_names(given.get(part, ()), names))) for part in PARTS}
    except ValueError as error:
        raise ValueError(f"the split does not fit the covers: {error}") from None
    if empty := [part for part in PARTS[:2] if not parts[part]]:
        raise ValueError(f"the split lists no cover under {empty[0]!r}")
    counts = Counter(name for part in parts.values() for name in part)
    if repeated := [name for name, count in counts.items() if count > 1]:
        raise ValueError(f"the split lists {some(repeated)} in more than one part")
    return parts


def check_ratios(ratios: Sequence[float]) -> None:
    if (
        len(ratios) != 3
        or not all(isinstance(r, Real) for r in ratios)
        or not sum(ratios) < 1e100
        or min(ratios) < 0
        or min(ratios[:2]) <= 0
    ):
        raise ValueError(
            f"a split is three numbers, train:validation:test, the first two over zero; got {tuple(ratios)}"
        )


def split(
    prints: Mapping[str, str],
    ratios: Sequence[float],
    seed: int = 0,
    trained_on: Collection[str] = (),
    validated_on: Collection[str] = (),
) -> Parts:
    """Deals names, given with the labels of their photographs, into the three PARTS.

    Covers that the starting weights were `trained_on` or `validated_on` keep that part, so that
    transfer never tests on what it has seen.

    >>> [len(part) for part in split({f"{i}": f"{i}" for i in range(20)}, (8, 1, 1)).values()]
    [16, 2, 2]
    """
    check_ratios(ratios)
    distinct = set(prints.values())
    part = dict.fromkeys(distinct & set(validated_on), "validation")
    part |= dict.fromkeys(distinct & set(trained_on), "train")
    fresh = sorted(distinct - part.keys(), key=lambda p: hashlib.sha256(f"{seed} {p}".encode()).digest())
    for name, ratio in (("validation", ratios[1]), ("test", ratios[2])):
        wanted = max(round(len(distinct) * ratio / sum(ratios)), int(ratio > 0))
        missing = max(0, wanted - list(part.values()).count(name))
        part |= dict.fromkeys(fresh[:missing], name)
        fresh = fresh[missing:]
    parts = {name: [n for n, p in prints.items() if part.get(p, "train") == name] for name in PARTS}
    if not parts["train"] or not parts["validation"]:
        known = len(distinct & {*trained_on, *validated_on})
        raise ValueError(
            f"{len(distinct)} distinct cover(s) leave none for training or none for validation"
            + (f", as the {known} that the starting weights have seen keep their part" if known else "")
        )
    return parts
