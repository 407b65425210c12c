"""The part of a model's card that says which photographs it has seen."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from .identity import Identity, recognised

USES = ("trained_on", "validated_on")


def _lists(card: Mapping[str, Any], *uses: str) -> tuple[set[str], set[str]]:
    """Hashes and signatures. A card may hold hashes alone."""
    hashes, signatures = (
        {x for use in uses for x in of.get(use, ())} for of in (card, card.get("signatures", {}))
    )
    return hashes, signatures


def seen(card: Mapping[str, Any], identities: Sequence[Identity], *uses: str) -> np.ndarray:
    """Whether the model has put each image's photograph to one of these USES."""
    return recognised(identities, *_lists(card, *uses))


def remembered(card: Mapping[str, Any], identities: Mapping[str, Sequence[Identity]]) -> dict[str, Any]:
    """The card's entries once the model has also seen these images, by use."""
    entries: dict[str, Any] = {"signatures": {}}
    for use in USES:
        hashes, signatures = _lists(card, use)
        entries[use] = sorted(hashes.union(*(each.hashes for each in identities[use])))
        entries["signatures"][use] = sorted(signatures.union(*(each.stored() for each in identities[use])))
    return entries
