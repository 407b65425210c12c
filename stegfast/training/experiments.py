"""Each paper's grid of experiments, run on the user's covers and laid beside the published figures."""

import json
from collections.abc import Sequence
from fnmatch import fnmatchcase
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from .. import files
from ..backends import choose_device
from ..data.images import Picture
from ..data.sources import Source
from ..embedding import fingerprint
from ..models import create
from ..models.storage import load
from ..progress import console, in_threads
from ..spec import check_choice
from . import recipes
from .evaluation import evaluate_names
from .runs import Run
from .settings import Contents
from .workflow import train

SETTINGS = (("wow", 0.2), ("wow", 0.4), ("s-uniward", 0.2), ("s-uniward", 0.4))

# Percent on all of BOSSbase at 256x256, in the order of SETTINGS. docs/training.md has the sources.
PUBLISHED = {
    "wang-nonlinear": (69.7, 78.8, 60.9, 73.4),
    "wang-linear": (71.0, 81.9, 66.1, 76.6),
    "wang-all-kernel": (71.4, 84.4, 66.9, 79.2),
    "wang": (74.9, 86.0, 69.1, 81.9),
    "wang+transfer": (81.2, 92.0, 77.7, 88.8),
    "gbras": (80.3, 89.8, 73.6, 87.1),
    "croix": (90.2, 94.4, 79.3, 93.1),
}

# A row is a model, and after "+" what is done differently.
ROWS = {
    "wang": (
        "wang",
        "wang+transfer",
        "wang-linear",
        "wang-nonlinear",
        "wang-all-kernel",
        "ye",
        "xu",
        "yedroudj",
        "srm",
    ),
    "croix": (
        *(
            "croix",
            "croix-plain-conv",
            "croix-relu",
            "croix-global-pool",
            "ye",
            "xu",
            "yedroudj",
            "zhu",
            "gbras",
        ),
        *("croix+second-set", "croix+cross-source", "croix+pooled", "croix+arbitrary-sizes"),
        "siastegnet+arbitrary-sizes",
    ),
}
NEED_A_SECOND_SET = ("second-set", "cross-source", "pooled")
NO_SECOND_SET = "it needs a second set of covers (--second)"


class Cell(NamedTuple):
    row: str
    algorithm: str
    payload: float

    @property
    def name(self) -> str:
        return f"{self.row}_{self.algorithm}_{self.payload}"

    @property
    def model(self) -> str:
        return self.row.partition("+")[0]

    @property
    def variant(self) -> str:
        return self.row.partition("+")[2]

    def source(self, covers: files.StrPath) -> Source:
        kind = Rectangles if self.variant == "arbitrary-sizes" else Source
        return kind(covers, None, self.algorithm, self.payload)


class Rectangles(Source):
    """A random rectangle of each cover, with sides from three quarters of the cover's to all of them."""

    def read(self, path: Path) -> Picture:
        cover, jpeg, others = whole = super().read(path)
        random = np.random.default_rng(int(fingerprint(cover), 16))
        for axis, side in zip((-2, -1), cover.shape[-2:], strict=True):
            length = int(random.integers(side * 3 // 4, side + 1))
            cover = cover.narrow(axis, int(random.integers(side - length + 1)), length)
        return Picture(cover.contiguous(), jpeg, (whole.pixels, *others))


def grid(paper: str, patterns: Sequence[str] = ()) -> list[Cell]:
    """The paper's cells whose row or whole name matches one of the shell-style `patterns`, or all."""
    check_choice("the paper", paper, tuple(ROWS))
    cells = [Cell(row, *setting) for row in ROWS[paper] for setting in SETTINGS]
    cells = [cell for cell in cells if cell.variant != "arbitrary-sizes" or cell[1:] == SETTINGS[0]]
    matches = [[c for c in cells if fnmatchcase(c.name, p) or fnmatchcase(c.row, p)] for p in patterns]
    for pattern, found in zip(patterns, matches, strict=True):
        if not found:
            raise ValueError(
                f"{pattern!r} matches no cell; they are named like {cells[0].name}, in rows {ROWS[paper]}"
            )
    return [cell for cell in cells if not patterns or any(cell in found for found in matches)]


def reproduce(
    paper: str,
    covers: files.StrPath,
    out: files.StrPath,
    *,
    rows: Sequence[str] = (),
    second: files.StrPath | None = None,
    recipe: str = "paper",
    minutes: float | None = None,
    steps: int | None = None,
    seed: int = 0,
    device: str | None = None,
) -> str:
    """Trains and tests each cell of `grid(paper, rows)`, and returns the table that it writes to `out`.

    Each cell is a run of its own under `out`, with the budget `minutes` or `steps`, so the same call
    resumes. `second` is another folder of covers, for the rows of "croix" that need one.
    """
    cells, out, source = grid(paper, rows), Path(out), Source(covers, None, *SETTINGS[0])
    common: dict[str, Any] = {"minutes": minutes, "steps": steps, "seed": seed, "device": device}
    common |= {"recipe": paper if recipe == "paper" else recipe, "split": recipes.find(paper, paper).split}
    size, chosen = source.cover(next(iter(source.paths))).shape[-2:], choose_device(device)
    sources = [source] if second is None else [source, Source(second, None, *SETTINGS[0])]
    files.check_apart([out], [path for each in sources for path in each.inputs()])
    notes = _check_earlier(paper, out, covers, second)

    def run(cell: Cell) -> Run:
        options: dict[str, Any] = {}
        if cell.variant == "transfer":
            options["init"] = run(Cell(cell.model, cell.algorithm, cell.payload / 2)).weights
        if cell.variant in NEED_A_SECOND_SET:
            options |= {"extra": [second], "extra_only": cell.variant == "cross-source"}
        if cell.variant in ("cross-source", "pooled"):
            options["init"] = run(cell._replace(row=cell.model)).weights
        console.print(cell.name)
        train(cell.source(covers), out / cell.name, cell.model, **common, **options)
        return Run(out / cell.name)

    for cell in cells:
        if cell.variant in NEED_A_SECOND_SET and second is None:
            notes[cell.row] = NO_SECOND_SET
        elif (side := create(cell.model).fixed_size) and size != (side, side):
            notes[cell.row] = f"it takes only {side}x{side} covers"
        else:
            done, used = run(cell), cell.source(covers)
            model, record = load(done.weights).to(chosen), done.folder / "test.json"
            if not record.exists() or record.stat().st_mtime_ns < done.weights.stat().st_mtime_ns:  # extended
                parts = done.split(used.paths)
                if parts is None:
                    raise FileNotFoundError(f"{done.folder} has lost its split.json")
                test = evaluate_names(model, used, parts["test"])
                result = {"pairs": len(test.names), "minutes": model.card["minutes"], **test.metrics}
                files.write(record, json.dumps(result))
            files.write(out / "table.md", _table(paper, out, notes))
    out.mkdir(parents=True, exist_ok=True)
    files.write(out / "table.md", table := _table(paper, out, notes))
    return table


def _check_earlier(
    paper: str, out: Path, covers: files.StrPath, second: files.StrPath | None
) -> dict[str, str]:
    """Raises if any cell in `out` read other covers. Gives notes on the rows that it cannot check."""

    @cache
    def hashes(folder: Path, rectangles: bool = False) -> dict[str, str]:
        source = (Rectangles if rectangles else Source)(folder, None, *SETTINGS[0])
        found = in_threads(lambda name: fingerprint(source.cover(name)), list(source.paths), "reading covers")
        return dict(zip(source.paths, found, strict=True))

    notes = {}
    for cell in grid(paper):
        if (run := Run(out / cell.name)).record():
            read = [hashes(Path(covers), isinstance(cell.source(covers), Rectangles))]
            if cell.variant not in NEED_A_SECOND_SET:
                run.check(Contents.of(read))
            elif second is not None:
                run.check(Contents.of([*read, hashes(Path(second))]))
            else:
                notes[cell.row] = NO_SECOND_SET
    return notes


def _table(paper: str, out: Path, notes: dict[str, str]) -> str:
    """Every cell that has finished so far, in this call or an earlier one."""
    lines = [
        "| network | embedding | published | accuracy | 95% interval | TPR | FPR | test pairs | minutes |",
        "| --- | --- | ---: | ---: | ---: | ---: | ---: | ---: | ---: |",
    ]
    for cell in grid(paper):
        if (path := out / cell.name / "test.json").exists() and cell.row not in notes:
            result = files.read_record(path, ("accuracy", "pairs"), "delete it to test that cell again")
            published = PUBLISHED.get(cell.row, ("",) * 4)[SETTINGS.index(cell[1:])]
            accuracy, low, high, tpr, fpr = (
                f"{100 * v:.1f}" for v in (*result["accuracy"], result["tpr"][0], result["fpr"][0])
            )
            columns = (
                cell.row,
                f"{cell.algorithm} {cell.payload}",
                published,
                accuracy,
                f"{low} to {high}",
                tpr,
                fpr,
            )
            lines.append(f"| {' | '.join(map(str, (*columns, result['pairs'], result['minutes'])))} |")
    lines += ["", "Percent. The published figures are for all 10,000 BOSSbase covers at 256x256."]
    return "\n".join([*lines, *(f"{row} was left out: {why}." for row, why in notes.items()), ""])
