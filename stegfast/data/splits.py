"""Splits by cover. All the copies of a photograph stay together."""

import hashlib
from collections.abc import Collection, Mapping, Sequence

PARTS = ("train", "validation", "test")


def check_ratios(ratios: Sequence[float]) -> None:
    if len(ratios) != 3 or not sum(ratios) < 1e100 or min(ratios) < 0 or min(ratios[:2]) <= 0:
        raise ValueError(
            f"a split is three numbers, train:validation:test, the first two over zero; got {tuple(ratios)}"
        )


def split(
    prints: Mapping[str, str],
    ratios: Sequence[float],
    seed: int = 0,
    trained_on: Collection[str] = (),
    validated_on: Collection[str] = (),
) -> dict[str, list[str]]:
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
