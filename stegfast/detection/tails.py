"""How high a new draw can go, from those seen so far."""

from collections.abc import Sequence

import numpy as np


def alarm_threshold(odds: Sequence[float], chance: float) -> float:
    """The level that a new draw from the same source passes with this `chance`.

    It passes the k-th highest of n with a chance of k / (n + 1). If n is too small for that, the
    highest is raised as for an exponential tail, whose scale the top quarter gives.
    """
    highest = np.sort(odds)[::-1]
    rank = chance * (len(odds) + 1)
    if rank >= 1:
        return float(highest[int(rank) - 1])
    quarter = len(odds) // 4
    excess = (highest[:quarter] - highest[quarter]).sum()
    return float(highest[0] + excess * (rank ** (-1 / quarter) - 1))  # allows for the scale's own error
