"""All that decides a run's weights. `run.json` and the check before resuming follow from these fields."""

import hashlib
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Self

from ..data.mixture import Mixture

BUDGETS = ("minutes", "steps", "epochs")


@dataclass(frozen=True)
class Settings:
    """What the run was told; see `train`."""

    model: str
    options: Mapping[str, Any]
    init: str | None  # the digest of the starting weights
    design: str | None  # the digest of a given module's layers
    stegos: str  # how they are made, in words
    extra: Sequence[str]  # the same, for each extra folder
    recipe: str
    minutes: float | None
    steps: int | None
    epochs: float | None
    lr: float | None
    batch: int | None
    split: Sequence[float] | str  # ratios, or the digest of given lists
    split_seed: int
    seed: int
    extra_only: bool
    mixture: Mixture | None
    processes: int

    def __post_init__(self) -> None:
        if len(given := [name for name in BUDGETS if getattr(self, name) is not None]) > 1:
            raise ValueError(f"give {given[0]} or {given[1]}, not both")
        for name in (*BUDGETS, "lr", "batch"):
            if (value := getattr(self, name)) is not None and not 0 < value < math.inf:
                raise ValueError(f"{name} must be over zero and finite; got {value}")
        if self.batch is not None and self.batch != int(self.batch):
            raise ValueError(f"batch is a whole number of pairs; got {self.batch}")
        if not 0 <= self.seed < 2**63:
            raise ValueError(f"seed must be from 0 to 2^63 - 1; got {self.seed}")
        if self.extra_only and not self.extra:
            raise ValueError("extra_only needs an extra folder to train on")

    @property
    def budget(self) -> float:
        """In whichever unit it was given."""
        return self.minutes or self.steps or self.epochs or 0


@dataclass(frozen=True)
class Contents:
    """What the run read: digests of the images' names and pixels, the extra folders' included."""

    covers: str
    given_stegos: str | None = None

    @classmethod
    def of(cls, covers: Sequence[Mapping[str, str]], stegos: Sequence[Mapping[str, str]] = ()) -> Self:
        """From each folder's hashes, by name."""

        def digest(folders: Sequence[Mapping[str, str]]) -> str:
            return hashlib.sha256(repr([sorted(each.items()) for each in folders]).encode()).hexdigest()[:16]

        return cls(digest(covers), digest(stegos) if any(stegos) else None)
