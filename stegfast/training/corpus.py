"""Which covers a run trains, validates and tests on. Bad data fails here, before any training."""

import hashlib
from collections.abc import Iterable, Sequence

from ..data import audit, splits
from ..data.embedding import fingerprint
from ..data.mixture import Mixture, resized
from ..data.sources import Source, naming, some
from ..models import Network
from ..progress import console, in_threads


class Corpus:
    """Reads every cover of `source` and of the training-only `extras` once, and knows it by its pixels."""

    def __init__(
        self, source: Source, extras: Sequence[Source], mixture: Mixture, network: Network, progress: bool
    ) -> None:
        self.source, self.extras, self.mixture, self.network = source, extras, mixture, network
        self._resized: dict[str, str] = {}  # a cover's fingerprint at the first size, by its own
        self._prints, *self._extra_prints = (self._survey(each, progress) for each in (source, *extras))

    def _survey(self, source: Source, progress: bool) -> dict[str, str]:
        sizes = self.mixture.sizes

        def read(name: str) -> str:
            cover = source.cover(name)
            with naming(source.paths[name]):
                for shape in self.mixture.shapes(cover.shape):
                    self.network.check_size(*shape)
            print_ = fingerprint(cover)
            self._resized[print_] = fingerprint(resized(cover, sizes[0])) if sizes else print_
            return print_

        names = list(source.paths)
        return dict(zip(names, in_threads(read, names, "reading covers", progress), strict=True))

    def digest(self) -> str:
        everything = repr([sorted(each.items()) for each in (self._prints, *self._extra_prints)])
        return hashlib.sha256(everything.encode()).hexdigest()[:16]

    def deal(self, ratios: Sequence[float], seed: int, extra_only: bool) -> None:
        """Sets the split's `parts`, the `training` and `validation` covers, and the card's `seen`."""
        prints = self._prints
        before = {key: set(self.network.card.get(key, ())) for key in ("trained_on", "validated_on")}
        known = {
            key: old | {p for p, small in self._resized.items() if small in old}
            for key, old in before.items()
        }
        self.parts = splits.split(prints, ratios, seed, **known)
        held_out = self._with_resized(prints[name] for name in self.parts["validation"] + self.parts["test"])
        pool = [(self.source, name, prints[name]) for name in self.parts["train"] if not extra_only]
        for extra, names in zip(self.extras, self._extra_prints, strict=True):
            pool += [
                (extra, name, print_)
                for name, print_ in names.items()
                if not self._with_resized([print_]) & held_out
            ]

        self.training = [(copy, name) for each, name, p in pool for copy in self.mixture.copies(each, p)]
        first = self.mixture.first(self.source)
        self.validation = [(first, name) for name in self.parts["validation"]]
        now = {
            "trained_on": [print_ for *_, print_ in pool],
            "validated_on": [prints[name] for name in self.parts["validation"]],
        }
        self.seen = {key: sorted(before[key] | self._with_resized(now[key])) for key in before}

    def _with_resized(self, prints: Iterable[str]) -> set[str]:
        return {each for print_ in prints for each in (print_, self._resized[print_])}


def check_stegos(source: Source, warn: bool) -> None:
    if source.stegos is None:
        return
    faults = audit.check(source.covers, source.stegos).faults
    if names := faults.get(audit.KEY_REUSE):
        raise ValueError(
            f"the stegos in {source.stegos} share an embedding key ({some(names)}), so a network would "
            "learn the key and score falsely well; embed again, or pass --no-check"
        )
    if (names := faults.get(audit.LARGE_CHANGES)) and warn:
        console.print(
            f"Some pairs differ by more than ±1, as after resizing or a wrong pairing: {some(names)}"
        )
