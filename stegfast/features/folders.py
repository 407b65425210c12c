"""Writes the features of a folder of images as one matrix."""

import io
from pathlib import Path

import numpy as np
import scipy.io
from torch import Tensor

from .. import failures, files
from ..data.images import list_images
from ..progress import in_threads
from .extractor import Extractor

MAT_LIMIT = 2**31 - 1024  # bytes in one variable of MATLAB's version 5 format


def extract_folder(folder: Path, out: Path, extractor: Extractor, overwrite: bool = False) -> tuple[int, int]:
    """Writes `features`, with a row for each image, and the files' `names`. Gives the matrix's shape.

    A bad file does not stop the others: their faults are raised together at the end.
    """
    if (kind := out.suffix.lower()) not in (".mat", ".npz"):
        raise ValueError(f"the output must end in .mat or .npz; got {out}")
    paths = list(list_images(folder).values())
    files.check_apart([out], [folder, *paths])
    files.check_writable(out, overwrite)
    matrix = np.empty((len(paths), extractor.width), np.float32)
    if kind == ".mat" and matrix.nbytes > MAT_LIMIT:
        raise ValueError(
            f"a .mat file holds at most {MAT_LIMIT // matrix[0].nbytes:,} rows of {extractor.name}, "
            f"and there are {len(paths):,} images; write a .npz file, or divide the folder"
        )

    def extract(path: Path) -> Tensor | str:
        try:
            return extractor.of_file(path)
        except ValueError as error:
            return str(error)
        except Exception as error:
            if not failures.out_of_memory(error):
                raise
            return f"{path}: {failures.cause(error)}"

    names: list[str] = []
    faults = []
    for path, found in zip(paths, in_threads(extract, paths, extractor.name), strict=True):
        if isinstance(found, str):
            faults.append(found)
        else:
            matrix[len(names)] = found[0].numpy()
            names.append(path.relative_to(folder).as_posix())
    if names:
        _save(out, matrix[: len(names)], names)
    if faults:
        rest = f", and the rest were written to {out}" if names else ""
        raise ValueError("\n".join([f"{len(faults)} of {len(paths)} images failed{rest}:", *faults]))
    return len(names), extractor.width


def _save(out: Path, matrix: np.ndarray, names: list[str]) -> None:
    content = io.BytesIO()
    if out.suffix.lower() == ".mat":
        scipy.io.savemat(content, {"features": matrix, "names": np.array(names, object)}, oned_as="column")
    else:
        np.savez(content, features=matrix, names=names)
    files.write(out, content.getbuffer())
