"""Finds and reads the files to examine. A file is known by its content, never by its name."""

import os
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch
from PIL.JpegImagePlugin import JpegImageFile
from torch import Tensor

from .. import failures, files
from ..data.images import (
    NotAnImage,
    UnreadableImage,
    alpha_plane,
    check_file,
    colour_planes,
    lossy_format,
    open_image,
)
from ..files import StrPath
from ..progress import in_threads
from . import container

MAX_BYTES = 2**30  # more than any image within the pixel limit takes
READ_AHEAD = 4  # decoded images in memory, at most


@dataclass
class InputFile:
    """One file: its pixels, or its `error`."""

    path: Path
    sha256: str | None = None
    error: str | None = None
    planes: Tensor | None = None  # uint8 (1 or 3, H, W); of a lossy file, only a JPEG's luminance
    alpha: np.ndarray | None = None  # uint8 (H, W), if it varies
    lossy: str | None = None  # the format's name
    jpeg_steps: list[int] | None = None  # a JPEG's first quantisation table
    outside: container.Outside | None = None


def find(paths: StrPath | Iterable[StrPath], out: StrPath | None) -> list[tuple[Path, bool]]:
    """Each file in `paths` or under them, with whether it is hidden. They must lie apart from `out`."""
    tops = list(map(Path, [paths] if isinstance(paths, str | os.PathLike) else paths))
    found = [(path, files.is_hidden(path, top)) for top in tops for path in files.walk(top) or [top]]
    if out is not None:
        files.check_apart([out], [*tops, *(path for path, _ in found)])
    return found


def read_all(found: Sequence[tuple[Path, bool]], title: str, progress: bool) -> Iterator[InputFile]:
    """What `find` gave, in order."""
    ahead = min(READ_AHEAD, torch.get_num_threads())
    return filter(None, in_threads(lambda entry: _read(*entry), found, title, progress, ahead))


def _read(path: Path, hidden: bool) -> InputFile | None:
    """None for the hidden files that systems leave in folders, unless they are images."""
    file = InputFile(path)
    try:
        check_file(path)
        if path.stat().st_size > MAX_BYTES:
            raise UnreadableImage(path, f"it is over the limit of {MAX_BYTES:,} bytes")
        file.sha256 = files.sha256(path)
        image = open_image(path, load=lambda image: setattr(file, "outside", container.load(image, path)))
        file.lossy = lossy_format(image, path)
        if isinstance(image, JpegImageFile):
            file.planes, file.jpeg_steps = (
                colour_planes(image),
                list(image.quantization[min(image.quantization)]),
            )
        elif not file.lossy:
            file.planes, file.alpha = colour_planes(image), alpha_plane(image)
    except UnreadableImage as error:
        if hidden and isinstance(error, NotAnImage):
            return None
        file.error = error.cause
    except Exception as error:
        file.error = failures.cause(error)
    return file
