"""The command that extracts rich models' features."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from ..features.extractor import NAMES, Extractor
from .options import Algorithm, Overwrite, Payload


def features(
    folder: Annotated[Path, Argument(help="A folder of gray images, or of JPEG files.")],
    out: Annotated[Path, Argument(help="A .mat file, for MATLAB and SciPy, or a .npz file, for NumPy.")],
    model: Annotated[
        str, Option(help=f"{', '.join(NAMES)}. maxsrm needs --algorithm and --payload.")
    ] = "srm",
    algorithm: Algorithm = None,
    payload: Payload = None,
    quality: Annotated[float | None, Option(help="For dctr. By default, each JPEG file's own.")] = None,
    overwrite: Overwrite = False,
) -> None:
    """Write a matrix of rich-model features, with a row for each image, and the files' names."""
    from ..features.folders import extract_folder

    rows, columns = extract_folder(folder, out, Extractor(model, algorithm, payload, quality), overwrite)
    print(f"wrote {columns} {model} features of {rows} images to {out}")
