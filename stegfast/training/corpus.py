"""Which covers a run trains, validates and tests on. Bad data fails here, before any training."""

from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch

from ..data import audit, splits
from ..data.identity import Identity, identify, photographs
from ..data.images import Picture
from ..data.mixture import Mixture, resized
from ..data.seen import USES, remembered, seen
from ..data.sources import Source, naming, some
from ..data.spool import Spool
from ..embedding import fingerprint
from ..models import Detector
from ..progress import console, in_threads
from .settings import Contents, Settings


class Decoded(Source):
    """A source whose files are read once, now. Their pixels wait in `folder`."""

    def __init__(self, source: Source, folder: Path, progress: bool) -> None:
        super().__init__(source.covers, source.stegos, source.algorithm, source.payload)
        self.paths, self.stego_paths = source.paths, source.stego_paths
        self.identities: dict[Path, Identity] = {}
        self._places: dict[Path, tuple[int, bool]] = {}  # in the spool; whether it is a JPEG
        self.in_colour: set[Path] = set()
        covers, paths = set(self.paths.values()), [*self.paths.values(), *self.stego_paths.values()]

        def read(path: Path) -> Picture:
            pixels, _, others = picture = source.read(path)
            self.identities[path] = (
                identify(pixels, others) if path in covers else Identity((fingerprint(pixels),))
            )
            return picture

        self._spool = Spool(folder)
        for place, picture in enumerate(in_threads(read, paths, "reading images", progress)):
            self._places[paths[place]] = place, picture.jpeg
            self._spool.append(picture.pixels.numpy())
            if picture.pixels.dim() == 3:
                self.in_colour.add(paths[place])

    def read(self, path: Path) -> Picture:
        place, jpeg = self._places[path]
        return Picture(torch.from_numpy(self._spool[place].copy()), jpeg)

    def is_jpeg(self, path: Path) -> bool:
        return self._places[path][1]

    def hashes(self, paths: dict[str, Path]) -> dict[str, str]:
        return {name: self.identities[path].hashes[0] for name, path in paths.items()}

    def check_stegos(self, warn: bool) -> None:
        faults = audit.compare(
            list(self.stego_paths),
            lambda name: (self.read(self.paths[name]), self.read(self.stego_paths[name])),
        ).faults
        if names := faults.get(audit.KEY_REUSE):
            raise ValueError(
                f"the stegos in {self.stegos} share an embedding key ({some(names)}), so a network would "
                "learn the key and score falsely well; embed again, or pass --no-check"
            )
        if (names := faults.get(audit.LARGE_CHANGES)) and warn:
            console.print(
                f"Some pairs differ by more than ±1, as after resizing or a wrong pairing: {some(names)}"
            )


def agree_on_planes(sources: Sequence[Decoded]) -> int:
    """A colour set may hold a few gray photographs. A gray set holds no colour ones."""
    pairs = [(s.paths[name], s.stego_paths.get(name), s.in_colour) for s in sources for name in s.paths]
    found = [cover if cover in colour else stego for cover, stego, colour in pairs if colour & {cover, stego}]
    if 0 < len(found) < len(pairs) / 2:
        raise ValueError(
            f"most of the images are gray, but these are in colour: {some(map(str, found))}; "
            "`stegfast prepare` makes covers of one kind"
        )
    for source in sources:
        source.colour = bool(found)
    return 3 if found else 1


class Cover(NamedTuple):
    source: Decoded
    name: str
    identity: Identity


class Corpus:
    """The covers of `sources`. The first source is split, and the others only train."""

    def __init__(
        self, sources: Sequence[Decoded], settings: Settings, network: Detector, by_hash: bool
    ) -> None:
        """`by_hash` counts only equal pixels as one photograph, as runs of format version 1 do."""
        self.sources, self.settings, self.network, self._by_hash = sources, settings, network, by_hash
        self.mixture = settings.mixture or Mixture()
        self.covers = [self._cover(source, name) for source in sources for name in source.paths]
        self._own = self.covers[: len(sources[0].paths)]

    def _cover(self, source: Decoded, name: str) -> Cover:
        pixels, identity = source.cover(name), source.identities[source.paths[name]]
        with naming(source.paths[name]):
            for shape in self.mixture.shapes(pixels.shape):
                self.network.check_shape(3 if source.colour else 1, *shape)
        first = [fingerprint(resized(pixels, size)) for size in self.mixture.sizes[:1]]
        return Cover(source, name, replace(identity, hashes=(*identity.hashes, *first)))

    @cached_property
    def _photographs(self) -> list[str]:
        return photographs(
            [Identity(c.identity.hashes) if self._by_hash else c.identity for c in self.covers]
        )

    def split(self, given: Sequence[float] | splits.Parts) -> splits.Parts:
        """The names in each part. Under ratios, what the starting weights have seen keeps its part."""
        if isinstance(given, dict):
            self._check_apart(given)
            return given
        identities, labels = [cover.identity for cover in self.covers], np.array(self._photographs)
        known = {use: labels[seen(self.network.card, identities, use)].tolist() for use in USES}
        by_name = dict(zip(self.sources[0].paths, self._photographs, strict=False))
        return splits.split(by_name, given, self.settings.split_seed, **known)

    def _check_apart(self, parts: splits.Parts) -> None:
        pixels, first = {c.name: c.identity.hashes[0] for c in self._own}, dict[str, tuple[str, str]]()
        for part, names in parts.items():
            for name in names:
                other, other_part = first.setdefault(pixels[name], (name, part))
                if other_part != part:
                    raise ValueError(
                        f"the split puts one image into {other_part} as {other}, and into {part} as {name}"
                    )

    def deal(self, parts: dict[str, list[str]]) -> None:
        """Sets the `training` and `validation` covers, and the card's entries for them, `seen`."""
        self.parts, own = parts, {cover.name: cover for cover in self._own}
        labels = dict(zip(own, self._photographs, strict=False))
        held_out = {labels[name] for name in parts["validation"] + parts["test"]}
        listed = [] if self.settings.extra_only else parts["train"]
        self.withheld = [name for name in listed if labels[name] in held_out]  # only lists can give any
        pool = [own[name] for name in listed if labels[name] not in held_out]
        extras = zip(self.covers[len(own) :], self._photographs[len(own) :], strict=True)
        pool += [cover for cover, label in extras if label not in held_out]

        copies, first = self.mixture.copies, self.mixture.first(self.sources[0])
        self.training = [(copy, c.name) for c in pool for copy in copies(c.source, c.identity.hashes[0])]
        self.validation = [(first, name) for name in parts["validation"]]
        used = {
            "trained_on": [cover.identity for cover in pool],
            "validated_on": [own[name].identity for name in parts["validation"]],
        }
        self.seen = remembered(self.network.card, used)


def contents(sources: Sequence[Decoded]) -> Contents:
    return Contents.of([s.hashes(s.paths) for s in sources], [s.hashes(s.stego_paths) for s in sources])
