"""Finds and reads the files to examine. A file is known by its content, never by its name."""

import os
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path

import torch
from torch import Tensor

from ..data.images import NotAnImage, UnreadableImage, colour_planes, lossy_format, open_image
from ..files import StrPath, sha256
from ..progress import in_threads

MAX_BYTES = 2**30  # more than any image within the pixel limit takes
READ_AHEAD = 4  # decoded images in memory, at most


@dataclass
class Exhibit:
    """One file, with exactly one of `planes`, `lossy` and `error`."""

    path: Path
    sha256: str | None = None
    planes: Tensor | None = None  # uint8 (1 or 3, H, W)
    lossy: str | None = None  # the format's name
    error: str | None = None


def read_all(
    paths: StrPath | Iterable[StrPath],
    title: str,
    progress: bool,
    skip: Callable[[Path], bool] = lambda path: False,
) -> Iterator[Exhibit]:
    """Each file in `paths` or under them, in order, but for those to `skip`."""
    tops = [paths] if isinstance(paths, str | os.PathLike) else paths
    found = [
        entry for top in map(Path, tops) for entry in _list(top) if entry[0] == top or not skip(entry[0])
    ]
    ahead = min(READ_AHEAD, torch.get_num_threads())
    return filter(None, in_threads(lambda entry: _read(*entry), found, title, progress, ahead))


def _list(top: Path) -> list[tuple[Path, bool]]:
    """Paths, each with whether it is hidden. A folder that cannot be listed is kept, to be reported."""
    found: list[Path] = []
    errors: list[OSError] = []
    for folder, inner, names in os.walk(top, onerror=errors.append):
        links = [name for name in inner if Path(folder, name).is_symlink()]
        found += [Path(folder, name) for name in names + links]
    found += [Path(error.filename) for error in errors]
    return [(p, any(part[0] == "." for part in p.relative_to(top).parts)) for p in sorted(found or [top])]


def _read(path: Path, hidden: bool) -> Exhibit | None:
    """None for the hidden files that systems leave in folders, unless they are images."""
    exhibit = Exhibit(path)
    try:
        _check_file(path)
        exhibit.sha256 = sha256(path)
        image = open_image(path)
        exhibit.lossy = lossy_format(image, path)
        exhibit.planes = None if exhibit.lossy else colour_planes(image)
    except UnreadableImage as error:
        if hidden and isinstance(error, NotAnImage):
            return None
        exhibit.error = error.cause
    except (OSError, ValueError) as error:
        exhibit.error = getattr(error, "strerror", None) or str(error)
    return exhibit


def _check_file(path: Path) -> None:
    size = path.stat().st_size
    if path.is_dir():
        next(path.iterdir(), None)  # raises if the folder is forbidden
        raise ValueError(
            "it is a link to a folder, which is not followed"
            if path.is_symlink()
            else "the folder holds no files"
        )
    if not path.is_file():
        raise ValueError("it is not a regular file")
    if size > MAX_BYTES:
        raise ValueError(f"it is over the limit of {MAX_BYTES:,} bytes")
