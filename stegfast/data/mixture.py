"""Makes many training covers of one photograph. Every change comes before the embedding."""

import io
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np
import torch
from PIL import Image, ImageFilter
from scipy.ndimage import gaussian_filter
from torch import Tensor

from ..embedding import check_payload
from .images import as_image, as_pixels
from .sources import Source

Random = np.random.Generator


def _shifts(repeat: int) -> tuple[int, int]:
    return divmod(repeat % 4, 2)


def resized_shape(shape: Sequence[int], size: int | None, repeat: int = 0) -> tuple[int, ...]:
    """With its shorter side at most `size`: enlarging would make an unnaturally smooth cover."""
    scale = 1 if size is None else min(1, size / min(shape[-2:]))
    return tuple(round(side * scale) - shift for side, shift in zip(shape[-2:], _shifts(repeat), strict=True))


def resized(
    cover: Tensor, size: int | None, repeat: int = 0, kernel: int = Image.Resampling.BICUBIC
) -> Tensor:
    """A square comes out as `prepare` makes it. The next three `repeat`s sample it a pixel further on."""
    (height, width), (down, right) = resized_shape(cover.shape, size, repeat), _shifts(repeat)
    step_y, step_x = cover.shape[-2] / (height + down), cover.shape[-1] / (width + right)
    box = (
        right,
        down,
        min(right + width * step_x, cover.shape[-1]),
        min(down + height * step_y, cover.shape[-2]),
    )
    return as_pixels(as_image(cover).resize((width, height), kernel, box))


def grainier(cover: Tensor, deviation: float, random: Random) -> Tensor:
    noisy = cover.numpy() + random.normal(0, deviation, cover.shape)
    return torch.from_numpy(noisy.round().clip(0, 255).astype(np.uint8))


def through_jpeg(image: Image.Image, quality: int) -> Image.Image:
    image.save(file := io.BytesIO(), "JPEG", quality=quality)
    return Image.open(file)


def _tone(image: Image.Image, random: Random) -> Image.Image:
    gamma = 2 ** random.uniform(-0.7, 0.5)
    return image.point(lambda level: round(255 * (level / 255) ** gamma))


def _sharpen(image: Image.Image, random: Random) -> Image.Image:
    mask = ImageFilter.UnsharpMask(
        random.uniform(0.5, 2), int(random.integers(20, 160)), int(random.integers(4))
    )
    return image.filter(mask if random.random() < 0.8 else ImageFilter.SHARPEN)


def _grain(image: Image.Image, random: Random) -> Image.Image:
    return as_image(grainier(as_pixels(image), random.uniform(0.6, 2.5), random))


def _film_grain(image: Image.Image, random: Random) -> Image.Image:
    """Coarser than a pixel, and the same in every plane."""
    pixels = as_pixels(image).numpy()
    grain = gaussian_filter(random.normal(size=pixels.shape[-2:]), random.uniform(0.35, 0.9))
    noisy = pixels + grain * (random.uniform(1, 4) / grain.std())
    return as_image(torch.from_numpy(noisy.round().clip(0, 255).astype(np.uint8)))


def _compress(image: Image.Image, random: Random) -> Image.Image:
    return through_jpeg(image, int(random.integers(70, 101)))


def _enlarge(image: Image.Image, random: Random) -> Image.Image:
    """Its corner fills the frame. Half of these were a JPEG, whose grid is then lost."""
    image, share = _compress(image, random) if random.random() < 0.5 else image, random.uniform(0.7, 0.98)
    return image.resize(image.size, _any_kernel(random), (0, 0, share * image.width, share * image.height))


def _cut_out(image: Image.Image, random: Random) -> Image.Image:
    """Its darkest or brightest places become a plain ground."""
    tones = np.asarray(image.convert("L").filter(ImageFilter.BoxBlur(random.uniform(0, 12))))
    ground = str(random.choice(["black", "white"]))
    tones = tones if ground == "black" else ~tones
    kept = Image.fromarray(tones >= np.quantile(tones, random.uniform(0.2, 0.85)))
    return Image.composite(image, Image.new(image.mode, image.size, ground), kept)


def _soften_colours(image: Image.Image, random: Random) -> Image.Image:
    """As video and scanners do, which keep colour at half the resolution."""
    if image.mode == "L":
        return image
    brightness, *colours = image.convert("YCbCr").split()
    soft = [plane.reduce(2).resize(image.size, _any_kernel(random)) for plane in colours]
    return Image.merge("YCbCr", [brightness, *soft]).convert("RGB")


def _any_kernel(random: Random) -> int:
    return int(random.choice(list(Image.Resampling)))


# Each with its share of the copies.
_EDITS: dict[Callable[[Image.Image, Random], Image.Image], float] = {
    lambda image, random: image: 0.2,
    _sharpen: 0.25,
    _tone: 0.1,
    _compress: 0.1,
    _enlarge: 0.1,
    _grain: 0.1,
    _film_grain: 0.05,
    _cut_out: 0.05,
    _soften_colours: 0.05,
}


def varied(cover: Tensor, size: int | None, random: Random) -> Tensor:
    """As another camera or editor might have left it: perhaps a JPEG, resampled, then edited."""
    if random.random() < 0.25 and resized_shape(cover.shape, size) != cover.shape[-2:]:
        cover = as_pixels(_compress(as_image(cover), random))
    image = as_image(resized(cover, size, kernel=_any_kernel(random)))
    edit = list(_EDITS)[random.choice(len(_EDITS), p=list(_EDITS.values()))]
    return as_pixels(edit(image, random))


@dataclass
class Copy(Source):
    """A source whose covers are resized, and varied if there is a `key`."""

    original: Source | None = None
    size: int | None = None
    repeat: int = 0
    key: int | None = None

    def cover(self, name: str) -> Tensor:
        assert self.original is not None
        cover = self.original.cover(name)
        if self.key is None:
            return resized(cover, self.size, self.repeat)
        return varied(cover, self.size, np.random.default_rng(self.key))

    def probabilities(self, name: str, cover: Tensor) -> Tensor:
        """A copy that is too flat for the embedding dealt to it takes the original's."""
        try:
            return super().probabilities(name, cover)
        except ValueError:
            assert self.original is not None
            return self.original.probabilities(name, cover)


@dataclass(frozen=True)
class Mixture:
    """What to train on besides the covers as they are under one embedding.

    Attributes:
        sizes: each cover gives a copy with each of these shorter sides. Validation uses the first.
        embeddings: (algorithm, payload)s that share half of the copies; the source's own has the rest.
        vary: the share of the copies after the first that are `varied`.
    """

    sizes: Sequence[int] = ()
    embeddings: Sequence[tuple[str, float]] = ()
    vary: float = 0.0

    def __post_init__(self) -> None:
        for embedding in self.embeddings:
            check_payload(*embedding)
        if not 0 <= self.vary <= 1:
            raise ValueError(f"vary is a share, from 0 to 1; got {self.vary}")
        if self.vary and len(self.sizes) < 2:
            raise ValueError("vary needs two sizes or more, since a cover's first copy is never varied")

    def __bool__(self) -> bool:
        """Whether anything is mixed."""
        return bool(self.sizes or self.embeddings)

    def _repeats(self) -> list[tuple[int | None, int]]:
        """Each size, with how often it has come before."""
        if not self.sizes:
            return [(None, 0)]
        return [(size, self.sizes[:place].count(size)) for place, size in enumerate(self.sizes)]

    def shapes(self, shape: Sequence[int]) -> list[tuple[int, ...]]:
        """Those of a cover's copies."""
        return [resized_shape(shape, *each) for each in self._repeats()]

    def first(self, source: Source) -> Source:
        """The source at the first size."""
        return _copy(source, source.algorithm, source.payload, self.sizes[0]) if self.sizes else source

    def copies(self, source: Source, print_: str) -> list[Source]:
        """The sources that give one cover's training copies, which follow from its fingerprint."""
        if not self:
            return [source]
        random, made = np.random.default_rng(int(print_, 16)), []
        for place, (size, repeat) in enumerate(self._repeats()):
            algorithm, payload = source.algorithm, source.payload
            if self.embeddings and random.random() < 0.5:
                algorithm, payload = self.embeddings[int(random.integers(len(self.embeddings)))]
            key = int(random.integers(2**63)) if place and random.random() < self.vary else None
            made.append(_copy(source, algorithm, payload, size, repeat, key))
        return made


def _copy(
    source: Source,
    algorithm: str | None,
    payload: float | None,
    size: int | None,
    repeat: int = 0,
    key: int | None = None,
) -> Source:
    if source.stegos is not None:
        raise ValueError("given stegos cannot be resized or mixed; give an algorithm and a payload")
    copy = Copy(source.covers, None, algorithm, payload, source, size, repeat, key)
    copy.paths = source.paths
    return copy
