"""Where pairs come from: a folder of covers, with given stegos or a way to embed."""

import contextlib
import re
from collections.abc import Collection, Iterable, Iterator
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path

import torch
from torch import Tensor

from ..embedding import chance_map, check_payload, embed_one
from ..files import StrPath
from .images import Picture, is_jpeg, list_images, named_as_image, read_picture

_ROLE = re.compile(r"(?i)(?:^|(?<=/))(stego|cover)[-_. ]?(?=[^/]+$)|[-_. ](stego|cover)$")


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


def known_names(given: Iterable[object], names: Collection[str]) -> list[str]:
    """Covers' names as a user lists them, with or without their extensions."""

    def name(text: str) -> str:
        return text if text in names or not named_as_image(Path(text)) else text.rpartition(".")[0]

    found = [name(str(each)) for each in given]
    if unknown := set(found).difference(names):
        raise ValueError(f"there is no cover named {some(unknown)}")
    return found


def paired(covers: StrPath, stegos: StrPath) -> tuple[dict[str, Path], dict[str, Path]]:
    """Both folders' images, with each stego under its cover's name.

    The two have one name, or names that differ by the words "cover" and "stego" at an end. Then they may
    also share a folder.
    """
    cover_paths, stego_paths = list_images(covers, besides=stegos), list_images(stegos, besides=covers)
    if Path(covers).samefile(stegos) and (marked := set(filter(_says_stego, stego_paths))):
        cover_paths = {name: path for name, path in cover_paths.items() if name not in marked}
        stego_paths = {name: path for name, path in stego_paths.items() if name in marked}
    unmatched = {_ROLE.sub("", name): name for name in cover_paths if name not in stego_paths}

    def cover_of(name: str) -> str:
        return name if name in cover_paths else unmatched.pop(_ROLE.sub("", name), name)

    return cover_paths, dict(sorted((cover_of(name), path) for name, path in stego_paths.items()))


def _says_stego(name: str) -> bool:
    return any("stego" in found[0].lower() for found in _ROLE.finditer(name))


def in_colour(pixels: Tensor) -> Tensor:
    return pixels if pixels.dim() == 3 else pixels.repeat(3, 1, 1)


@dataclass
class Source:
    """Covers with either a folder of `stegos`, paired by name, or an `algorithm` and `payload`."""

    covers: StrPath
    stegos: StrPath | None = None
    algorithm: str | None = None
    payload: float | None = None
    colour: bool = field(default=False, kw_only=True)  # then gray images get three planes too

    def __post_init__(self) -> None:
        given = (self.stegos is not None, self.algorithm is not None, self.payload is not None)
        if given not in ((True, False, False), (False, True, True)):
            raise ValueError("give either a folder of stegos, or both an algorithm and a payload")
        if self.algorithm is not None and self.payload is not None:
            check_payload(self.algorithm, self.payload)

    def __str__(self) -> str:
        return "given stegos" if self.stegos is not None else f"{self.algorithm} at {self.payload} bpp"

    @cached_property
    def _files(self) -> tuple[dict[str, Path], dict[str, Path]]:
        return (list_images(self.covers), {}) if self.stegos is None else paired(self.covers, self.stegos)

    @cached_property
    def paths(self) -> dict[str, Path]:
        """The covers, by name."""
        return self._files[0]

    @cached_property
    def stego_paths(self) -> dict[str, Path]:
        """The given stegos, by their covers' names."""
        self.check_pairing()
        return {} if self.stegos is None else self._files[1]

    def check_pairing(self) -> None:
        if self.stegos is None:
            return
        if strays := self.paths.keys() - self._files[1].keys():
            raise ValueError(f"{self.stegos} has no stego named {some(strays)}; pairs share a name")
        if strays := self._files[1].keys() - self.paths.keys():
            raise ValueError(f"{self.covers} has no cover named {some(strays)}; pairs share a name")

    def inputs(self) -> list[StrPath]:
        """Its folders, and their files, which may be links to other places."""
        stegos = [] if self.stegos is None else [self.stegos, *self._files[1].values()]
        return [self.covers, *self.paths.values(), *stegos]

    def is_jpeg(self, path: Path) -> bool:
        return is_jpeg(path)

    def is_jpeg_pair(self, name: str) -> bool:
        """Whether its changes are in JPEG coefficients."""
        return self.stegos is not None and all(map(self.is_jpeg, (self.paths[name], self.stego_paths[name])))

    def read(self, path: Path) -> Picture:
        return read_picture(path)

    def cover(self, name: str) -> Tensor:
        return self._pixels(self.paths[name])

    def _pixels(self, path: Path) -> Tensor:
        pixels = self.read(path).pixels
        return in_colour(pixels) if self.colour else pixels

    def pair(self, name: str, seed: int = 0) -> Tensor:
        """uint8 (2, planes, H, W)."""
        cover = self.cover(name)
        return torch.stack([cover, self.stego(name, cover, seed)]).view(2, -1, *cover.shape[-2:])

    def stego(self, name: str, cover: Tensor, seed: int = 0) -> Tensor:
        if self.algorithm is not None and self.payload is not None:
            with naming(self.paths[name]):
                return embed_one(cover, self.algorithm, self.payload, seed)
        path = self.stego_paths[name]
        stego = self._pixels(path)
        if stego.dim() == 3 and self.is_jpeg(self.paths[name]):
            raise ValueError(
                f"{path} is in colour, but its cover is a JPEG, which gives only its luminance; "
                "`stegfast prepare --colour --size 0` makes lossless covers to embed in"
            )
        if stego.dim() != cover.dim():
            raise ValueError(f"of {path} and its cover, one is gray and one is in colour")
        if stego.shape != cover.shape:
            raise ValueError(f"{path} is {tuple(stego.shape)}, but its cover is {tuple(cover.shape)}")
        if torch.equal(stego, cover):
            raise ValueError(f"{path} is identical to its cover; `stegfast check` lists all such pairs")
        return stego

    def probabilities(self, name: str, cover: Tensor) -> Tensor:
        assert self.algorithm is not None and self.payload is not None
        with naming(self.paths[name]):
            return chance_map(cover, self.algorithm, self.payload)
