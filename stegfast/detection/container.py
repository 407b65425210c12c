"""The test for data outside a file's pixels. It counts bytes, and does not look into them."""

from pathlib import Path
from typing import Any, NamedTuple

from PIL import Image
from PIL.TiffImagePlugin import STRIPBYTECOUNTS, TILEBYTECOUNTS, TiffImageFile

from ..data.images import webp_chunks
from .results import OUTSIDE_DATA, Result

MOST_AFTER, MOST = 1024, 8192  # bytes: ordinary colour profiles and tags take less, and mostly come first


class Outside(NamedTuple):
    """The bytes of a file that its pixels do not need."""

    total: int
    after: int = 0  # those that follow the pixels, where the format shows that


def load(image: Image.Image, path: Path) -> Outside:
    """Decodes a freshly opened image, and notes which bytes that took."""
    size = path.stat().st_size
    if isinstance(image, TiffImageFile):
        parts = image.tag_v2.get(STRIPBYTECOUNTS) or image.tag_v2.get(TILEBYTECOUNTS) or [size]
        needed = sum(parts) + 8 * len(parts)
    elif image.format == "WEBP":
        needed = sum(n for kind, n in webp_chunks(path).items() if kind in (b"VP8L", b"VP8 ", b"ALPH"))
    elif len(getattr(image, "tile", ())) == 1:
        return _load_stream(image, size)
    else:
        needed = image.width * image.height * len(image.getbands())
    image.load()
    return Outside(max(0, size - needed))


def _load_stream(image: Any, size: int) -> Outside:
    """A decoder that is fed small pieces stops within one piece of the pixels' end."""
    before = image.tile[0][2] + sum(len(data) for _, data in getattr(image, "applist", ()))
    ends, finish = [], image.load_end
    image.filename = ""  # or the file might be mapped, and not read
    image.decodermaxblock = min(max(256, size // 8192), 4096)

    def load_end() -> None:
        ends.append(image.fp.tell())
        finish()

    image.load_end = load_end
    try:
        image.load()
    finally:
        del image.load_end
    after = size - ends[0] if ends else 0
    return Outside(before + after, after)


def examine(outside: Outside) -> Result:
    most = min(MOST, outside.total - outside.after + MOST_AFTER)
    if outside.total <= most:
        return Result(OUTSIDE_DATA, "passed", None, outside.total, most)
    reason = f"it holds data outside its pixels, which was not examined: about {outside.total:,} bytes"
    return Result(OUTSIDE_DATA, "unsure", reason, outside.total, most, {"bytes": outside.total})
