"""Makes folders of covers and of stegos."""

from collections.abc import Callable
from pathlib import Path

from PIL import Image
from torch import Tensor

from .. import failures, files
from ..embedding import resolve_seed
from ..files import StrPath
from ..progress import console, in_threads
from ..spec import check_choice
from .images import as_pixels, list_images, named_as_image, open_image, upright, write_gray
from .sources import Source, some

FORMATS = ("png", "pgm", "ppm")
MAX_SIZE = 8000


def prepare(
    source: StrPath,
    out: StrPath,
    size: int | None = 256,
    crop: bool = False,
    format: str = "png",
    overwrite: bool = False,
    colour: bool = False,
) -> list[Path]:
    """Writes each photograph in `source` as a lossless cover of `size` x `size`: gray, or RGB if `colour`.

    The largest central square is resized with a bicubic filter; with `crop`, the centre is cut out
    as it is. A `size` of None keeps the whole image.
    """
    if size is not None and not 0 < size <= MAX_SIZE:
        raise ValueError(f"size must be from 1 to {MAX_SIZE}; got {size}")
    paths = list_images(source)

    def make(name: str) -> Tensor:
        image = upright(open_image(paths[name], colour), "RGB" if colour else "L")
        if size is not None:
            if min(image.size) < size:  # enlarging would make an unnaturally smooth cover
                raise ValueError(f"{paths[name]}: {image.width}x{image.height} is smaller than {size}x{size}")
            side = size if crop else min(image.size)
            left, top = (image.width - side) // 2, (image.height - side) // 2
            image = image.crop((left, top, left + side, top + side)).resize(
                (size, size), Image.Resampling.BICUBIC
            )
        return as_pixels(image)

    return _write_all(make, Path(source), paths, Path(out), format, overwrite, "preparing")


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

    def make(name: str) -> Tensor:
        return source.stego(name, source.cover(name), key)

    return _write_all(make, Path(covers), source.paths, Path(out), format, overwrite, "embedding")


def _write_all(
    make: Callable[[str], Tensor],
    folder: Path,
    inputs: dict[str, Path],
    out: Path,
    format: str,
    overwrite: bool,
    title: str,
) -> list[Path]:
    """A bad file does not stop the others: their faults are raised together at the end."""
    check_choice("format", format, FORMATS)
    targets = {name: out / f"{name}.{format}" for name in inputs}
    files.check_apart([out, *targets.values()], [folder, *inputs.values()])
    present = [path for path in files.walk(out) if named_as_image(path) and not files.is_hidden(path, out)]
    if others := [path.name for path in present if path.suffix != f".{format}" and path != out]:
        raise FileExistsError(
            f"{out} holds images that are not {format} ({some(others)}); choose another folder"
        )
    if not overwrite and (taken := [t.name for t in targets.values() if t.exists()]):
        raise FileExistsError(
            f"{out} already holds {some(taken)}; choose another folder, or pass --overwrite"
        )

    def write(name: str) -> str | None:
        try:
            pixels = make(name)
        except ValueError as error:
            return str(error)
        except Exception as error:
            return f"{inputs[name]}: {failures.cause(error)}"
        if format == "pgm" and pixels.dim() > 2:
            return f"{inputs[name]}: it is in colour, which pgm cannot hold; choose png or ppm"
        write_gray(pixels, targets[name])
        return None

    if passed := set(files.walk(folder)) - set(inputs.values()):
        console.print(
            f"passed over {len(passed)} hidden or non-image file(s): {some(p.name for p in passed)}"
        )
    if faults := [fault for fault in in_threads(write, list(inputs), title) if fault]:
        summary = f"{len(faults)} of {len(inputs)} images failed, and the rest were written to {out}:"
        raise ValueError("\n".join([summary, *faults]))
    return list(targets.values())
