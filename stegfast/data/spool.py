"""Arrays that wait on disk, so that they may outgrow memory."""

import tempfile
from collections.abc import Iterable
from pathlib import Path

import numpy as np


class Spool:
    """A read-only list of arrays, in an unnamed, memory-mapped file in `folder`."""

    def __init__(self, arrays: Iterable[np.ndarray], folder: Path) -> None:
        self._places: list[tuple[int, np.dtype, tuple[int, ...]]] = []
        with tempfile.TemporaryFile(dir=folder) as file:
            for array in arrays:
                self._places.append((file.tell(), array.dtype, array.shape))
                file.write(array.tobytes())
            file.flush()
            self._bytes = np.memmap(file, mode="r")

    def __len__(self) -> int:
        return len(self._places)

    def __getitem__(self, index: int) -> np.ndarray:
        offset, dtype, shape = self._places[index]
        return np.ndarray(shape, dtype, self._bytes, offset)
