"""Simulates optimal ±1 embedding: from costs to change probabilities, and from those to stegos.

No message is hidden or recovered.
"""

from .arguments import check_payload
from .interface import chance_map, change_probabilities, costs, embed, embed_one
from .probabilities import ALGORITHMS
from .simulation import change, fingerprint, resolve_seed

__all__ = [
    "ALGORITHMS",
    "chance_map",
    "change",
    "change_probabilities",
    "check_payload",
    "costs",
    "embed",
    "embed_one",
    "fingerprint",
    "resolve_seed",
]
