"""The DCTR features of Holub and Fridrich, and the unrounded pixels of a JPEG file that they start from."""

import io
import os
import threading
from collections.abc import Sequence
from functools import cache
from typing import NamedTuple

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from .. import backends
from ..data.images import UnreadableImage, open_image
from ..data.sources import naming
from ..files import StrPath
from ..kernels import cpu
from ..progress import in_threads
from . import reference
from .batches import Images, as_tensor, check_images, in_parts, on_kernels

MIN_SIZE = 12  # one response at each of the five phases
WIDTH = 8000
SLICES = {f"dct{mode // 8}{mode % 8}": slice(125 * mode, 125 * mode + 125) for mode in range(64)}

_FREQUENCY, _SAMPLE = np.ogrid[:8, :8]
BASIS = torch.from_numpy(
    np.sqrt(np.where(_FREQUENCY, 2, 1) / 8) * np.cos(np.pi * _FREQUENCY * (_SAMPLE + 0.5) / 8)
)
_TIE = 5e-6  # thousands of an image's responses are exact halves, which round up as in the authors' code
_JPEGLIB = threading.Lock()  # it keeps a file's markers in globals


def dctr(pixels: Images | StrPath | Sequence[StrPath], quality: float | None = None) -> Tensor:
    """float32 (N, 8000): the DCTR features of JPEG files, or of their (N, 1, H, W) pixels.

    Pixels are as the inverse DCT gives them: not rounded, not clipped, and with no 128 added. The JPEG
    `quality` sets the quantisation step. By default it is each file's own, and 75 for pixels.

    >>> dctr(torch.randn(2, 1, 40, 48, dtype=torch.float64), quality=95).shape
    torch.Size([2, 8000])
    """
    check_quality(quality)
    if isinstance(pixels, str | os.PathLike):
        jpeg = read_jpeg(pixels)
        with naming(pixels):
            return dctr(jpeg.pixels[None, None], quality or jpeg.quality)
    if isinstance(pixels, Sequence):
        chosen = backends.choice.name  # each thread has its own

        def extract(path: StrPath) -> Tensor:
            with backends.backend(chosen):
                return dctr(path, quality)

        return torch.cat([torch.empty(0, WIDTH), *in_threads(extract, pixels, "", shown=False)]).float()
    x = as_tensor(pixels)
    check_images(x, "dctr", MIN_SIZE)
    return in_parts(lambda part: _histograms(x[part], quality or 75), len(x), WIDTH).to(x.device)


def check_quality(quality: float | None) -> None:
    if quality is not None and not 1 <= quality <= 100:
        raise ValueError(f"quality must be from 1 to 100; got {quality!r}")


def _histograms(x: Tensor, quality: float) -> Tensor:
    x = x.to("cpu", torch.float64)
    if not x.sum().isfinite():
        raise ValueError("dctr takes finite pixels; got NaN or infinity")
    step = max(8 * (2 - quality / 50), 0.2) if quality >= 50 else min(400 / quality, 100)
    thresholds = (torch.arange(4, dtype=torch.float64) + 0.5 - _TIE) * step
    reached = (cpu if on_kernels() else reference).dct_counts(x, BASIS, thresholds).numpy()
    totals = np.outer(*(np.bincount(reference.phases(side - 7)) for side in x.shape[2:])).reshape(25, 1)
    edge = np.broadcast_to(totals, (*reached.shape[:3], 1))
    return torch.from_numpy(np.diff(-reached, prepend=-edge, append=0) / totals).flatten(1)


class Jpeg(NamedTuple):
    pixels: Tensor  # float64 (H, W): the luminance, less 128
    quality: int


def read_jpeg(path: StrPath) -> Jpeg:
    try:
        import jpeglib
    except ImportError:
        raise ImportError("DCTR reads JPEG files with jpeglib: pip install 'stegfast[jpeg]'") from None
    image = open_image(path)  # names any damage, on which libjpeg could end the process
    if not hasattr(image, "quantization"):
        raise UnreadableImage(path, f"it is a {image.format} file, not a JPEG")
    with _JPEGLIB:
        try:
            jpeg = jpeglib.read_dct(path)
            if jpeg.jpeg_color_space.name not in ("JCS_GRAYSCALE", "JCS_YCbCr"):
                raise UnreadableImage(path, "it is a JPEG in RGB or CMYK, which holds no luminance")
            coefficients, table = jpeg.Y, jpeg.get_component_qt(0)
        except OSError as error:
            raise UnreadableImage(path, f"jpeglib cannot read it ({error})") from error
    blocks = torch.from_numpy(coefficients * table.astype(np.float64)).flatten(2) @ torch.kron(BASIS, BASIS)
    pixels = blocks.unflatten(2, (8, 8)).transpose(1, 2).flatten(2).flatten(0, 1)
    distances = np.abs(_standard_tables() - table.ravel()).sum(1)
    return Jpeg(pixels[: jpeg.height, : jpeg.width], 1 + int(distances.argmin()))


@cache
def _standard_tables() -> np.ndarray:
    """(100, 64): libjpeg's luminance table at each quality from 1."""
    tables = []
    for quality in range(1, 101):
        Image.new("L", (1, 1)).save(content := io.BytesIO(), "JPEG", quality=quality)
        tables.append(Image.open(content).quantization[0])  # type: ignore[attr-defined]
    return np.array(tables)
