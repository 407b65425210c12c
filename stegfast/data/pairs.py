"""Training pairs: decoded once into a file on disk, then drawn as paired, augmented batches."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from ..progress import in_threads
from .embedding import change
from .sources import Source
from .spool import Spool

_SCALE = 2**16 - 1  # probabilities are kept in 16 bits


class Pairs:
    """Holds each cover with its stego, or for a `fresh` stego at each draw, its change probabilities.

    The pixels wait on disk, in `folder`.
    """

    def __init__(
        self, covers: Sequence[tuple[Source, str]], folder: Path, fresh: bool = True, progress: bool = True
    ) -> None:
        records = in_threads(lambda item: _record(*item, fresh), covers, "preparing pairs", progress)
        self._records = Spool(records, folder)

    def __len__(self) -> int:
        return len(self._records)

    def whole(self, index: int) -> Tensor:
        """uint8 (2, 1, H, W): a cover and its stored stego."""
        record = self._records[index]
        return torch.from_numpy(np.stack([record["cover"], record["stego"]]))[:, None]

    def batch(
        self, indices: Sequence[int], side: int | None, random: np.random.Generator, boost: float = 1.0
    ) -> Tensor:
        """uint8 (2n, 1, h, w): n covers, then their stegos, each pair cropped and turned alike.

        Crops are at most `side` square, and no larger than the batch's smallest image. `boost`
        multiplies the change probabilities.
        """
        records = [r.T if r.shape[0] > r.shape[1] else r for r in (self._records[i] for i in indices)]
        height, width = (min(side or 2**31, *(r.shape[axis] for r in records)) for axis in (0, 1))
        out = np.empty((2, len(records), height, width), np.uint8)
        for i, (record, (top, left, *flips)) in enumerate(
            zip(records, random.random((len(records), 5)), strict=True)
        ):
            top, left = int(top * (record.shape[0] - height + 1)), int(left * (record.shape[1] - width + 1))
            crop = record[top : top + height, left : left + width]
            crop = crop[:: 1 if flips[0] < 0.5 else -1, :: 1 if flips[1] < 0.5 else -1]
            crop = crop.T if height == width and flips[2] < 0.5 else crop
            out[0, i] = crop["cover"]
            out[1, i] = _stego(crop, out[0, i], random, boost)
        images = torch.from_numpy(out).view(-1, 1, height, width)
        return images.mT.contiguous() if height != width and random.random() < 0.5 else images


def _record(source: Source, name: str, fresh: bool) -> np.ndarray:
    cover = source.cover(name)
    if source.stegos is not None or not fresh:
        return np.rec.fromarrays(
            [cover.numpy(), source.stego(name, cover).numpy()], [("cover", "u1"), ("stego", "u1")]
        )
    fixed = (source.probabilities(name, cover).numpy() * _SCALE + 0.5).astype(np.uint16)
    return np.rec.fromarrays([cover.numpy(), fixed], [("cover", "u1"), ("probability", "u2")])


def _stego(crop: np.ndarray, cover: np.ndarray, random: np.random.Generator, boost: float) -> np.ndarray:
    if "stego" in (crop.dtype.names or ()):
        return crop["stego"]
    probability = crop["probability"].copy()
    if boost != 1:
        probability = np.minimum(probability * np.float32(boost), _SCALE // 3)
    return change(cover, probability, random.integers(_SCALE, size=cover.shape, dtype=np.uint16), _SCALE)
