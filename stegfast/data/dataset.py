"""Pairs for a training loop of your own."""

from collections.abc import Iterable, Sequence

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import Dataset

from ..files import StrPath
from .crops import JPEG_GRID, crops
from .sources import Source, known_names


class PairDataset(Dataset):
    """Each item is a cover with its stego, uint8 (2, planes, H, W), and their labels, 0 and 1.

    Give `collate` to the DataLoader, and pairs stay together in (2n, planes, H, W) batches.

    Args:
        stegos: a folder of them. Or give an `algorithm` and `payload`, and each draw is embedded afresh.
        names: the covers to use, such as one part of a run's split.json; by default, all.
        crop: the side of a random square to cut from both images.
        augment: flip and turn both at random. Without it an item is the same each time, and is not cropped.
        colour: give three planes, also for a photograph that happens to be gray.
    """

    def __init__(
        self,
        covers: StrPath,
        stegos: StrPath | None = None,
        *,
        algorithm: str | None = None,
        payload: float | None = None,
        names: Iterable[str] | None = None,
        crop: int | None = None,
        augment: bool = True,
        colour: bool = False,
    ) -> None:
        if crop is not None and (crop < JPEG_GRID or not augment):
            raise ValueError(f"crop must be at least {JPEG_GRID}, and needs augment; got {crop}")
        self.source, self.crop, self.augment = Source(covers, stegos, algorithm, payload), crop, augment
        self.source.colour = colour
        self.source.check_pairing()
        self.names = list(self.source.paths) if names is None else known_names(names, self.source.paths)

    def __len__(self) -> int:
        return len(self.names)

    def __getitem__(self, index: int) -> tuple[Tensor, Tensor]:
        name = self.names[index]
        seed = int(torch.randint(2**62, ())) if self.augment else 0  # torch seeds each worker on its own
        pair = self.source.pair(name, seed)
        if self.augment:
            height, width = pair.shape[2:]
            if self.crop and min(height, width) < self.crop:
                raise ValueError(
                    f"{self.source.paths[name]} is {height}x{width}, under the crop's {self.crop}"
                )
            grid = JPEG_GRID if self.source.is_jpeg_pair(name) else 1
            rows, columns = crops(np.array([(height, width)]), self.crop, np.random.default_rng(seed), grid)
            if rows.size != columns.size and (rows.size > columns.size) != (height > width):
                rows, columns = columns, rows  # an oblong keeps its shape, so that items can share a batch
            pair = pair.flatten(2)[..., torch.from_numpy(rows.T + columns)]
        return pair, torch.arange(2)

    @staticmethod
    def collate(items: Sequence[tuple[Tensor, Tensor]]) -> tuple[Tensor, Tensor]:
        pairs, labels = zip(*items, strict=True)
        if len(shapes := {tuple(pair.shape[1:]) for pair in pairs}) > 1:
            raise ValueError(
                f"a batch has the shapes {sorted(shapes)}; give the dataset a crop, or colour=True"
            )
        return torch.cat(pairs), torch.cat(labels)
