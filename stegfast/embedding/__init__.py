"""Simulated embedding: from costs to change probabilities, and from those to stegos."""

from .distortion import costs
from .probabilities import ALGORITHMS, change_probabilities, check_payload
from .simulation import change, embed, embed_one, fingerprint, resolve_seed

__all__ = [
    "ALGORITHMS",
    "change",
    "change_probabilities",
    "check_payload",
    "costs",
    "embed",
    "embed_one",
    "fingerprint",
    "resolve_seed",
]
