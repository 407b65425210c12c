"""Makes folders of covers and of stegos."""

from collections.abc import Callable
from pathlib import Path

import numpy as np
import torch
from PIL import Image, ImageOps
from torch import Tensor

from ..files import StrPath
from ..progress import in_threads
from ..spec import check_choice
from .embedding import resolve_seed
from .images import list_images, open_image, write_gray
from .sources import Source, some

FORMATS = ("png", "pgm")
MAX_SIZE = 8000


def prepare(
    source: StrPath,
    out: StrPath,
    size: int | None = 256,
    crop: bool = False,
    format: str = "png",
    overwrite: bool = False,
) -> list[Path]:
    """Writes each photograph in `source` as a lossless gray cover of `size` x `size`.

    The largest central square is resized with a bicubic filter; with `crop`, the centre is cut out
    as it is. A `size` of None keeps the whole image.
    """
    if size is not None and not 0 < size <= MAX_SIZE:
        raise ValueError(f"size must be from 1 to {MAX_SIZE}; got {size}")
    paths = list_images(source, besides=out)

    def make(name: str) -> Tensor:
        image = ImageOps.exif_transpose(open_image(paths[name])).convert("L")
        if size is not None:
            if min(image.size) < size:  # enlarging would make an unnaturally smooth cover
                raise ValueError(f"{paths[name]}: {image.width}x{image.height} is smaller than {size}x{size}")
            side = size if crop else min(image.size)
            left, top = (image.width - side) // 2, (image.height - side) // 2
            image = image.crop((left, top, left + side, top + side)).resize(
                (size, size), Image.Resampling.BICUBIC
            )
        return torch.from_numpy(np.array(image))

    return _write_all(make, paths, Path(out), format, overwrite, "preparing")


def embed_folder(
    covers: StrPath,
    out: StrPath,
    algorithm: str,
    payload: float,
    seed: int | None = None,
    format: str = "png",
    overwrite: bool = False,
) -> list[Path]:
    """Writes the stego of each cover under the cover's name; see `stegfast.embed`."""
    source, key = Source(covers, None, algorithm, payload), resolve_seed(seed)
    source.paths = list_images(covers, besides=out)

    def make(name: str) -> Tensor:
        return source.stego(name, source.cover(name), key)

    return _write_all(make, source.paths, Path(out), format, overwrite, "embedding")


def _write_all(
    make: Callable[[str], Tensor],
    inputs: dict[str, Path],
    out: Path,
    format: str,
    overwrite: bool,
    title: str,
) -> list[Path]:
    """A bad file does not stop the others: their faults are raised together at the end."""
    check_choice("format", format, FORMATS)
    targets = {name: out / f"{name}.{format}" for name in inputs}
    sources = {place for path in inputs.values() for place in (path.resolve(), path.parent.resolve())}
    if any(t.resolve() in sources or t.parent.resolve() in sources for t in targets.values()):
        raise ValueError(f"the output folder {out} holds the input images; choose another")
    if not overwrite and (taken := [t.name for t in targets.values() if t.exists()]):
        raise FileExistsError(
            f"{out} already holds {some(taken)}; choose another folder, or pass --overwrite"
        )

    def write(name: str) -> str | None:
        try:
            write_gray(make(name), targets[name])
        except ValueError as error:
            return str(error)
        return None

    if faults := [fault for fault in in_threads(write, list(inputs), title) if fault]:
        summary = f"{len(faults)} of {len(inputs)} images failed, and the rest were written to {out}:"
        raise ValueError("\n".join([summary, *faults]))
    return list(targets.values())
