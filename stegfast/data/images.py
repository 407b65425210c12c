"""Reading and writing image files."""

import contextlib
import io
import os
import re
import stat
import struct
import zlib
from collections.abc import Callable
from functools import cache
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
from PIL import ExifTags, Image, ImageOps, ImageSequence, UnidentifiedImageError
from torch import Tensor

from .. import failures, files

MAX_PIXELS = 64_000_000
_NOT_IMAGES = {"BUFR", "EPS", "GRIB", "HDF5", "MPEG", "WMF"}  # Pillow knows them, but has no decoder
JPEG = ("JPEG", "MPO")  # MPO: a JPEG with previews
_LOSSY = dict.fromkeys(JPEG, "JPEG") | {"AVIF": "AVIF", "DDS": "DDS", "JPEG2000": "JPEG 2000"}
_UNREAD = {  # by their first bytes
    "a HEIC": rb"....ftyp(hei|hev|mif1|msf1)",
    "an AVIF": rb"....ftypavi",
    "a Canon raw": rb"....ftypcrx",
    "a JPEG XL": rb"\xff\x0a|....JXL ",
    "a JPEG XR": rb"II\xbc",
    "an OpenEXR": rb"v/1\x01",
    "a Radiance": rb"#\?(RADIANCE|RGBE)",
    "a PAM": rb"P7\n",
    "a GIMP": rb"gimp xcf",
}

Loader = Callable[[Image.Image], object]


class UnreadableImage(ValueError):
    def __init__(self, path: files.StrPath, cause: object) -> None:
        super().__init__(path, cause)
        self.path, self.cause = path, str(cause)

    def __str__(self) -> str:
        return f"{self.path}: {self.cause}"


class NotAnImage(UnreadableImage):
    pass


@cache
def _formats() -> list[str]:
    Image.init()
    return [kind for kind in Image.ID if kind not in _NOT_IMAGES]


@cache
def _extensions() -> set[str]:
    return {extension for extension, kind in Image.registered_extensions().items() if kind in _formats()}


def named_as_image(path: Path) -> bool:
    return path.suffix.lower() in _extensions()


def _may_be_image(path: Path) -> bool:
    """True too of what cannot be looked into, such as a dangling link, so that reading it tells why."""
    if named_as_image(path) or not os.path.isfile(path):
        return True
    try:
        Image.open(path, formats=_formats()).close()
    except Exception as error:
        return isinstance(error, Image.DecompressionBombError)
    return True


def list_images(folder: files.StrPath, besides: files.StrPath | None = None) -> dict[str, Path]:
    """The images under a folder, but for hidden ones and those in its subfolder `besides`.

    They are sorted by name: the path within the folder, less an image's extension.
    """
    folder = Path(folder)
    if not folder.is_dir():
        raise FileNotFoundError(f"there is no folder {folder}")
    paths = [path for path in files.walk(folder) if not files.is_hidden(path, folder)]
    if besides is not None and not folder.resolve().is_relative_to(other := Path(besides).resolve()):
        paths = [p for p in paths if not (p.parent.resolve() / p.name).is_relative_to(other)]
        paths = [p for p in paths if not (p.is_dir() and p.resolve() == other)]  # a link to it
    found: dict[str, Path] = {}
    for path in filter(_may_be_image, paths):
        name = (path.with_suffix("") if named_as_image(path) else path).relative_to(folder).as_posix()
        if found.setdefault(name, path) != path:
            raise ValueError(f"{found[name]} and {path} share a name, so neither could be paired")
    if not found:
        raise ValueError(f"there are no images in {folder}")
    return dict(sorted(found.items()))


def check_file(path: Path) -> None:
    """Raises `UnreadableImage` for anything but a regular file."""
    if path.is_dir():
        next(path.iterdir(), None)  # raises if the folder is forbidden
        linked = "it is a link to a folder, which is not followed"
        raise UnreadableImage(path, linked if path.is_symlink() else "the folder holds no files")
    if path.is_symlink() and not path.exists():
        raise UnreadableImage(path, f"it is a dangling link to {path.readlink()}: No such file or directory")
    if not stat.S_ISREG(path.stat().st_mode):
        raise UnreadableImage(path, "it is not a regular file")


def _largest_sample(image: Image.Image) -> int:
    """The top level that a PGM or PPM declares, if Pillow rescales it to 255. Read it before `load`."""
    for codec, _, _, settings in getattr(image, "tile", [])[:1]:
        if codec in ("ppm", "ppm_plain") and isinstance(settings, tuple):
            return settings[-1]
    return 255


def _is_deep(image: Image.Image) -> bool:
    """Pillow opens deep colour files as 8-bit without a word; their decoder's settings still tell."""
    if image.mode.startswith(("I", "F")) or _largest_sample(image) > 255:
        return True
    for codec, _, _, settings in getattr(image, "tile", [])[:1]:
        return codec == "SGI16" or re.search(r";16[BLN]", str(settings)) is not None
    return False


def _fault(error: Exception, kind: str = "") -> str:
    """Pillow's decoders raise nearly anything, both for damage and for variants that they lack."""
    if failures.out_of_memory(error) or getattr(error, "strerror", None):
        return failures.cause(error)
    if re.search(
        "unsupported|not supported|unknown .*(mode|compression)|cannot handle|not available", str(error), re.I
    ):
        return f"it is a variant of {kind or 'its format'} that cannot be read ({error})"
    return f"it is {kind and f'a {kind} file that is '}damaged or cut off ({error})"


def _unidentified(path: files.StrPath) -> UnreadableImage:
    """`Image.open` keeps the cause to itself, so the format's own reader is asked again."""
    with Path(path).open("rb") as file:
        start = file.read(16)
        for name, signature in _UNREAD.items():
            if re.match(signature, start, re.DOTALL):
                return UnreadableImage(path, f"it is {name} file, a format that cannot be read")
        for kind in ("PNG", "TIFF", "JPEG", "WEBP", "GIF"):
            reader, accepts = Image.OPEN[kind]
            if accepts and accepts(start):
                try:
                    file.seek(0)
                    reader(file, "")
                except Exception as error:
                    return UnreadableImage(path, _fault(error, kind))
    return NotAnImage(path, "it is not an image" if start else "the file is empty")


def _bare_png(path: files.StrPath) -> io.BytesIO | None:
    """A PNG with the chunks that its pixels do not need renamed, so that Pillow passes over them."""
    with Path(path).open("rb") as file:
        if file.read(4) != b"\x89PNG":
            return None
    content, at = bytearray(Path(path).read_bytes()), 8
    while at + 12 <= len(content):
        size, kind = struct.unpack_from(">I4s", content, at)
        if (end := at + 8 + size) + 4 > len(content) or kind == b"IEND":
            break
        if kind[:1].islower() and kind not in (b"tRNS", b"acTL", b"fcTL", b"fdAT"):
            content[at + 4 : at + 8] = b"sKIP"
            struct.pack_into(">I", content, end, zlib.crc32(content[at + 4 : end]))
        at = end + 4
    return io.BytesIO(content)


def _turn_to_only_page(image: Image.Image, path: files.StrPath) -> None:
    """A TIFF's thumbnails are not pages."""
    if image.format == "MPO" or not getattr(image, "is_animated", False):
        return
    areas = []
    if image.format == "TIFF":
        for page in ImageSequence.Iterator(image):
            reduced = page.getexif().get(ExifTags.Base.NewSubfileType, 0) & 1
            areas.append(0 if reduced else page.width * page.height)
    if not areas or 4 * sorted(areas)[-2] > max(areas):
        raise UnreadableImage(path, "it has several pages or frames")
    image.seek(areas.index(max(areas)))


def _decoded(source: files.StrPath | io.BytesIO, path: files.StrPath, load: Loader) -> Image.Image:
    with Image.open(source, formats=_formats()) as image:
        _turn_to_only_page(image, path)
        if image.width * image.height > MAX_PIXELS:
            raise UnreadableImage(
                path, f"{image.width}x{image.height} is over the limit of {MAX_PIXELS:,} pixels"
            )
        if _is_deep(image):
            raise UnreadableImage(
                path, "it has 16-bit or floating-point samples, and only 8-bit images are supported"
            )
        load(image)
        return image


def open_image(path: files.StrPath, colour_jpeg: bool = False, load: Loader | None = None) -> Image.Image:
    """A decoded 8-bit image, or an `UnreadableImage` error that names the file and the cause.

    `load` is called in place of the image's own.
    """

    def decode(image: Image.Image) -> None:
        if image.format in JPEG and not colour_jpeg:
            image.draft("L", image.size)  # the stored luminance, not a conversion back from RGB
        (load or type(image).load)(image)

    try:
        check_file(Path(path))
        try:
            return _decoded(path, path, decode)
        except (OSError, ValueError, SyntaxError) as error:  # Pillow refuses a PNG for its text or profile
            if isinstance(error, UnreadableImage) or (bare := _bare_png(path)) is None:
                raise
            return _decoded(bare, path, decode)
    except UnidentifiedImageError as error:
        raise _unidentified(path) from error
    except Image.DecompressionBombError as error:
        raise UnreadableImage(path, f"it is over the limit of {MAX_PIXELS:,} pixels") from error
    except UnreadableImage:
        raise
    except Exception as error:
        raise UnreadableImage(path, _fault(error)) from error


def lossy_format(image: Image.Image, path: files.StrPath) -> str | None:
    """The name of the file's format, if that may have changed the pixels."""
    if image.format == "WEBP":
        return None if b"VP8L" in webp_chunks(path) else "lossy WebP"
    if image.format == "TIFF" and re.search("jpeg|webp", str(image.info.get("compression"))):
        return "TIFF with lossy compression"
    if image.format == "PPM":
        with Image.open(path) as header:
            if (most := _largest_sample(header)) != 255:
                return f"a PGM or PPM whose levels end at {most} and are stretched on reading"
    if image.mode in ("CMYK", "LAB", "YCbCr") and image.format not in _LOSSY:
        return f"{image.format} in {image.mode}, whose conversion to RGB changes the samples"
    return _LOSSY.get(image.format or "")


def webp_chunks(path: files.StrPath) -> dict[bytes, int]:
    """The sizes of the RIFF chunks up to the one that holds the pixels: VP8L is lossless, and VP8 is not."""
    sizes: dict[bytes, int] = {}
    with Path(path).open("rb") as file:
        file.seek(12)
        while not sizes.keys() & {b"VP8 ", b"VP8L"} and len(header := file.read(8)) == 8:
            kind, size = struct.unpack("<4sI", header)
            sizes[kind] = size
            file.seek(16 if kind == b"ANMF" else size + size % 2, 1)  # a frame's chunks lie within it
    return sizes


def colour_planes(image: Image.Image) -> Tensor:
    """uint8 (3, H, W) without alpha, or (1, H, W) if the planes are equal."""
    if image.mode not in ("L", "RGB", "RGBA"):
        image = image.convert("RGBA")
    if image.mode == "L":
        return torch.from_numpy(np.array(image))[None]
    planes = np.empty((3, image.height, image.width), np.uint8)
    for band, plane in enumerate(planes):
        plane[:] = np.asarray(image.getchannel(band))
    gray = all(np.array_equal(planes[0], other) for other in planes[1:])
    return torch.from_numpy(planes[:1].copy() if gray else planes)


def alpha_plane(image: Image.Image) -> np.ndarray | None:
    """uint8 (H, W), unless it is the same everywhere."""
    if not image.has_transparency_data:
        return None
    alpha = np.array((image if "A" in image.getbands() else image.convert("RGBA")).getchannel("A"))
    return alpha if alpha.min() < alpha.max() else None


class Picture(NamedTuple):
    pixels: Tensor  # uint8: (H, W) if gray, else (3, H, W)
    jpeg: bool = False
    others: tuple[Tensor, ...] = ()  # gray forms in which the same photograph may be met, such as upright


def upright(image: Image.Image, mode: str = "L") -> Image.Image:
    return ImageOps.exif_transpose(image).convert(mode)


def as_image(pixels: Tensor) -> Image.Image:
    """From uint8 (H, W) or (3, H, W)."""
    return Image.fromarray((pixels.permute(1, 2, 0) if pixels.dim() == 3 else pixels).numpy())


def as_pixels(image: Image.Image) -> Tensor:
    """The inverse of `as_image`."""
    pixels = torch.from_numpy(np.array(image))
    return pixels.permute(2, 0, 1).contiguous() if pixels.dim() == 3 else pixels


def read_picture(path: files.StrPath) -> Picture:
    """Equal colour planes count as gray, and a JPEG gives its luminance."""
    picture = Picture(colour_planes(image := open_image(path)).squeeze(0), image.format in JPEG)
    with contextlib.suppress(Exception):  # the pixels are good, whatever state the tags are in
        if image.getexif().get(ExifTags.Base.Orientation, 1) != 1:
            return picture._replace(others=(as_pixels(upright(image)),))
    return picture


def is_jpeg(path: files.StrPath) -> bool:
    with Image.open(path, formats=_formats()) as image:
        return image.format in JPEG


def read_gray(path: files.StrPath) -> Tensor:
    """uint8 (H, W). True colour is refused: turning it gray would blur away a change of ±1."""
    if (pixels := read_picture(path).pixels).dim() > 2:
        raise ValueError(f"{path}: it is a colour image; make gray covers with `stegfast prepare`")
    return pixels


def write_gray(pixels: Tensor, path: Path) -> None:
    """Writes uint8 (H, W) or (3, H, W) in the lossless format that the extension names."""
    path.parent.mkdir(parents=True, exist_ok=True)
    kind = Image.registered_extensions()[path.suffix.lower()]
    as_image(pixels).save(content := io.BytesIO(), kind, compress_level=1)
    files.write(path, content.getvalue())
