"""Arrays that wait on disk, so that they may outgrow memory."""

import tempfile
import weakref
from functools import cached_property
from pathlib import Path

import numpy as np


class Spool:
    """A list of arrays in an unnamed, memory-mapped file in `folder`. All are appended before any is read."""

    def __init__(self, folder: Path) -> None:
        self._places: list[tuple[int, np.dtype, tuple[int, ...]]] = []
        self._file = tempfile.TemporaryFile(dir=folder)  # noqa: SIM115
        weakref.finalize(self, self._file.close)

    def append(self, array: np.ndarray) -> None:
        self._places.append((self._file.tell(), array.dtype, array.shape))
        self._file.write(array.tobytes())
        self._file.flush()

    @cached_property
    def bytes(self) -> np.ndarray:
        """All the arrays, end to end."""
        return np.memmap(self._file)

    def __len__(self) -> int:
        return len(self._places)

    def __getitem__(self, index: int) -> np.ndarray:
        offset, dtype, shape = self._places[index]
        return np.ndarray(shape, dtype, self.bytes, offset)
