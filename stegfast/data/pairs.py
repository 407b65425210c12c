"""Training pairs: decoded once into a file on disk, then drawn as paired, augmented batches."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from .. import devices
from ..embedding import change
from ..progress import in_threads
from .crops import JPEG_GRID, crops
from .sources import Source
from .spool import Spool

# Each pixel has an int16 code: its chance of each change times _SCALE, or its given stego's value less 256.
_SCALE = 2 * (2**15 - 1)  # no chance exceeds a half
DEVICE_SHARE = 0.25  # of a GPU's free memory, at most


class Pairs:
    """Holds each cover with its stego, or for a `fresh` stego at each draw, its change probabilities.

    The pixels wait on disk, in `folder`. A batch takes the same few calls however many pairs it has.
    """

    def __init__(
        self, covers: Sequence[tuple[Source, str]], folder: Path, fresh: bool = True, progress: bool = True
    ) -> None:
        pixels, codes, shapes = Spool(folder), Spool(folder), []
        for cover, code in in_threads(
            lambda item: _encode(*item, fresh), covers, "preparing pairs", progress
        ):
            pixels.append(cover)
            codes.append(code)
            shapes.append(cover.shape)
        self._shapes: np.ndarray = np.array([shape[-2:] for shape in shapes])
        self.planes = 1 if len(shapes[0]) == 2 else 3
        self._starts = np.cumsum([0, *self.planes * self._shapes.prod(1)])
        self.are_jpeg = any(source.is_jpeg_pair(name) for source, name in covers)
        self._covers, self._codes = (
            torch.from_numpy(pixels.bytes),
            torch.from_numpy(codes.bytes.view(np.int16)),
        )
        self._flipping = np.array([source.algorithm == "lsb-replacement" for source, _ in covers])
        self._device = torch.device("cpu")

    def __len__(self) -> int:
        return len(self._shapes)

    @property
    def least_shape(self) -> tuple[int, int, int]:
        """The planes, height and width of its smallest image."""
        height, width = self._shapes[self._shapes.prod(1).argmin()].tolist()
        return self.planes, height, width

    def draw_on(self, device: torch.device) -> None:
        """Makes batches there. A GPU with room takes all the pixels; any other device gets only the crops."""
        self._device, size = device, self._covers.nbytes + self._codes.nbytes
        if devices.is_cuda(device) and size < DEVICE_SHARE * torch.cuda.mem_get_info(device)[0]:
            self._covers, self._codes = self._covers.to(device), self._codes.to(device)

    def whole(self, index: int) -> Tensor:
        """uint8 (2, planes, H, W): a cover and its stored stego."""
        span = slice(*self._starts[index : index + 2])
        return torch.stack([self._covers[span], self._codes[span].byte()]).view(2, -1, *self._shapes[index])

    def batch(
        self, indices: Sequence[int], side: int | None, random: np.random.Generator, boost: float = 1.0
    ) -> Tensor:
        """uint8 (2n, planes, h, w): n covers, then their stegos, each pair cropped and turned alike.

        Crops are at most `side` square, and no larger than the batch's smallest image. `boost`
        multiplies the change probabilities.
        """
        shapes = self._shapes[list(indices)]
        rows, columns = crops(shapes, side, random, JPEG_GRID if self.are_jpeg else 1)
        planes = self._starts[list(indices), None] + shapes.prod(1, keepdims=True) * np.arange(self.planes)
        lines = np.hstack([(planes[..., None] + rows[:, None]).reshape(len(rows), -1), columns])
        sent, width = devices.send(torch.from_numpy(lines), self._covers.device), columns.shape[1]
        places = sent[:, :-width].view(len(rows), self.planes, -1, 1) + sent[:, None, None, -width:]
        covers, codes = (devices.send(t.take(places), self._device) for t in (self._covers, self._codes))

        chances = codes * (boost / _SCALE)
        if boost != 1:
            chances.clamp_max_(1 / 3)
        generator = torch.Generator(self._device).manual_seed(int(random.integers(2**63)))
        draws = torch.rand(covers.shape, generator=generator, device=self._device)
        flips = self._flipping[list(indices), None, None, None]
        flipping = devices.send(torch.from_numpy(flips), self._device) if flips.any() else None
        fresh = change(covers, chances, chances, draws, flipping)
        return torch.cat([covers, torch.where(codes < 0, codes.byte(), fresh)])


def _encode(source: Source, name: str, fresh: bool) -> tuple[np.ndarray, np.ndarray]:
    cover = source.cover(name)
    if source.stegos is not None or not fresh:
        return cover.numpy(), source.stego(name, cover).numpy().astype(np.int16) - 256
    return cover.numpy(), (source.probabilities(name, cover).numpy() * _SCALE + 0.5).astype(np.int16)
