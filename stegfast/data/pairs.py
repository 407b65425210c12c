"""Training pairs: decoded once into a file on disk, then drawn as paired, augmented batches."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from .. import devices
from ..embedding import change
from ..progress import in_threads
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
        self._shapes: np.ndarray = np.array(shapes)
        self._starts = np.cumsum([0, *self._shapes.prod(1)])
        self._covers, self._codes = (
            torch.from_numpy(pixels.bytes),
            torch.from_numpy(codes.bytes.view(np.int16)),
        )
        self._flipping = np.array([source.algorithm == "lsb-replacement" for source, _ in covers])
        self._device = torch.device("cpu")

    def __len__(self) -> int:
        return len(self._shapes)

    def draw_on(self, device: torch.device) -> None:
        """Makes batches there. A GPU with room takes all the pixels; any other device gets only the crops."""
        self._device, size = device, self._covers.nbytes + self._codes.nbytes
        if devices.is_cuda(device) and size < DEVICE_SHARE * torch.cuda.mem_get_info(device)[0]:
            self._covers, self._codes = self._covers.to(device), self._codes.to(device)

    def whole(self, index: int) -> Tensor:
        """uint8 (2, 1, H, W): a cover and its stored stego."""
        span = slice(*self._starts[index : index + 2])
        return torch.stack([self._covers[span], self._codes[span].byte()]).view(2, 1, *self._shapes[index])

    def batch(
        self, indices: Sequence[int], side: int | None, random: np.random.Generator, boost: float = 1.0
    ) -> Tensor:
        """uint8 (2n, 1, h, w): n covers, then their stegos, each pair cropped and turned alike.

        Crops are at most `side` square, and no larger than the batch's smallest image. `boost`
        multiplies the change probabilities.
        """
        rows, columns = self._crops(np.asarray(indices), side, random)
        lines = devices.send(torch.from_numpy(np.hstack([rows, columns])), self._covers.device)
        places = lines[:, None, : rows.shape[1], None] + lines[:, None, None, rows.shape[1] :]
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

    def _crops(
        self, indices: np.ndarray, side: int | None, random: np.random.Generator
    ) -> tuple[np.ndarray, np.ndarray]:
        """(n, h) and (n, w). A row's number and a column's add up to a pixel's place among all the pixels."""
        shapes = self._shapes[indices]
        steps = np.stack([shapes[:, 1], np.ones_like(indices)], 1)
        tall = shapes[:, :1] > shapes[:, 1:]  # these lie on their side
        shapes, steps = (np.where(tall, each[:, ::-1], each) for each in (shapes, steps))
        sizes, draws = shapes.min(0).clip(max=side or 2**31), random.random((len(indices), 5))
        corners = (draws[:, :2] * (shapes - sizes + 1)).astype(np.int64)

        def line(axis: int) -> np.ndarray:
            along = np.arange(sizes[axis])
            along = np.where(draws[:, [2 + axis]] < 0.5, along, along[::-1])
            return (corners[:, [axis]] + along) * steps[:, [axis]]

        rows, columns = self._starts[indices, None] + line(0), line(1)
        if sizes[0] != sizes[1]:  # then all turn, or none
            return (columns, rows) if random.random() < 0.5 else (rows, columns)
        turned = draws[:, [4]] < 0.5
        return np.where(turned, columns, rows), np.where(turned, rows, columns)


def _encode(source: Source, name: str, fresh: bool) -> tuple[np.ndarray, np.ndarray]:
    cover = source.cover(name)
    if source.stegos is not None or not fresh:
        return cover.numpy(), source.stego(name, cover).numpy().astype(np.int16) - 256
    return cover.numpy(), (source.probabilities(name, cover).numpy() * _SCALE + 0.5).astype(np.int16)
