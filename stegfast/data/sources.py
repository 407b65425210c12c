"""Where pairs come from: a folder of covers, with given stegos or a way to embed."""

import contextlib
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

import torch
from torch import Tensor

from ..embedding import chance_map, check_payload, embed_one
from ..files import StrPath
from .images import Picture, list_images, read_picture


@contextlib.contextmanager
def naming(path: StrPath) -> Iterator[None]:
    """Puts the file's name before an error about its pixels."""
    try:
        yield
    except ValueError as error:
        raise ValueError(f"{path}: {error}") from None


def some(names: Iterable[str], most: int = 5) -> str:
    names = sorted(names)
    return ", ".join(names[:most]) + (f" and {len(names) - most} more" if len(names) > most else "")


@dataclass
class Source:
    """Covers with either a folder of `stegos`, paired by name, or an `algorithm` and `payload`."""

    covers: StrPath
    stegos: StrPath | None = None
    algorithm: str | None = None
    payload: float | None = None

    def __post_init__(self) -> None:
        given = (self.stegos is not None, self.algorithm is not None, self.payload is not None)
        if given not in ((True, False, False), (False, True, True)):
            raise ValueError("give either a folder of stegos, or both an algorithm and a payload")
        if self.algorithm is not None and self.payload is not None:
            check_payload(self.algorithm, self.payload)

    def __str__(self) -> str:
        return "given stegos" if self.stegos is not None else f"{self.algorithm} at {self.payload} bpp"

    @cached_property
    def paths(self) -> dict[str, Path]:
        """The covers, by name."""
        return list_images(self.covers, besides=self.stegos)

    @cached_property
    def stego_paths(self) -> dict[str, Path]:
        """The given stegos, by name."""
        if self.stegos is None:
            return {}
        stegos = list_images(self.stegos, besides=self.covers)
        if strays := self.paths.keys() - stegos.keys():
            raise ValueError(f"{self.stegos} has no stego named {some(strays)}; pairs share a name")
        if strays := stegos.keys() - self.paths.keys():
            raise ValueError(f"{self.covers} has no cover named {some(strays)}; pairs share a name")
        return stegos

    def inputs(self) -> list[StrPath]:
        """Its folders, and their files, which may be links to other places."""
        stegos = [] if self.stegos is None else [self.stegos, *list_images(self.stegos, self.covers).values()]
        return [self.covers, *self.paths.values(), *stegos]

    def read(self, path: Path) -> Picture:
        return read_picture(path)

    def cover(self, name: str) -> Tensor:
        return self.read(self.paths[name]).pixels

    def stego(self, name: str, cover: Tensor, seed: int = 0) -> Tensor:
        if self.algorithm is not None and self.payload is not None:
            with naming(self.paths[name]):
                return embed_one(cover, self.algorithm, self.payload, seed)
        path = self.stego_paths[name]
        stego = self.read(path).pixels
        if stego.shape != cover.shape:
            raise ValueError(f"{path} is {tuple(stego.shape)}, but its cover is {tuple(cover.shape)}")
        if torch.equal(stego, cover):
            raise ValueError(f"{path} is identical to its cover; `stegfast check` lists all such pairs")
        return stego

    def probabilities(self, name: str, cover: Tensor) -> Tensor:
        assert self.algorithm is not None and self.payload is not None
        with naming(self.paths[name]):
            return chance_map(cover, self.algorithm, self.payload)
