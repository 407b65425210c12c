"""A run's folder. Every file is replaced in one step, so a run may be killed at any moment."""

import contextlib
import csv
import io
import json
import zipfile
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import asdict
from pathlib import Path
from typing import Any

import filelock
import numpy as np
import torch
from torch.utils._pytree import tree_map_only

from .. import failures, files
from ..data.splits import PARTS
from ..progress import console
from .plots import plot_curve
from .settings import BUDGETS, Contents, Settings

FORMAT_VERSION = 2
# Version 1 knew `init` by its file's hash. These are shipped files whose cards have changed since.
_SHIPPED_DIGESTS = {"6d189299b8a28193": "22aa5d4d6ecb5c07", "7d53d83081d0e661": "f7d7c93bad603068"}


class Run:
    def __init__(self, folder: files.StrPath) -> None:
        self.folder = Path(folder)
        self.weights = self.folder / "model.safetensors"
        self._record, self._split = self.folder / "run.json", self.folder / "split.json"
        self._checkpoint = self.folder / "checkpoint.pt"

    @contextlib.contextmanager
    def claimed(self) -> Iterator[None]:
        """Makes the folder, and keeps other commands out. The system drops the lock of a killed process."""
        made = [folder for folder in (self.folder, *self.folder.parents) if not folder.exists()]
        self.folder.mkdir(parents=True, exist_ok=True)
        try:
            held = filelock.FileLock(lock := self.folder / ".lock").acquire(blocking=False)
        except filelock.Timeout:
            raise FileExistsError(f"another command is training in {self.folder}") from None
        with held:
            try:
                yield
            finally:
                with contextlib.suppress(OSError):
                    lock.unlink()
                    for folder in made:  # only if the run never began
                        folder.rmdir()

    def record(self) -> dict[str, Any]:
        """What `run.json` holds; nothing if the folder is free."""
        if not self._record.exists():
            if any(not path.name.startswith(".") for path in self.folder.glob("*")):
                raise FileExistsError(f"{self.folder} is not empty and holds no run; choose another folder")
            return {}
        remedy = "restore it, or train in another folder"
        record = files.read_record(self._record, ("version", "model", "covers"), remedy)
        if record["version"] not in (1, FORMAT_VERSION):
            raise ValueError(
                f"{self._record} has format version {record['version']}: it needs a newer stegfast"
            )
        if "epochs" not in record:  # then there was no other number of them
            record["epochs"] = None if record.get("minutes") or record.get("steps") else 100
        return record

    def budget(self) -> float | None:
        """The one that it was last given."""
        return next(filter(None, map(self.record().get, BUDGETS)), None)

    def has_spent(self, budget: float) -> bool:
        """The weights are written last, and a checkpoint beside them means that the run was extended."""
        return self.weights.exists() and not self._checkpoint.exists() and budget <= (self.budget() or 0)

    def check(self, facts: Settings | Contents, init_file: files.StrPath | None = None) -> None:
        """Raises unless the folder is free, or holds a run with these facts or a smaller budget."""
        if not (saved := self.record()):
            return
        given = json.loads(files.as_json(asdict(facts)))
        if saved["version"] == 1:  # it did not record all, and what it lacks is taken on trust
            digests = _SHIPPED_DIGESTS | ({files.sha256(init_file)[:16]: given["init"]} if init_file else {})
            saved = given | saved | {"init": digests.get(saved.get("init", ""), saved.get("init"))}
        for key, value in given.items():
            larger = key in BUDGETS and None not in (value, saved.get(key)) and value > saved[key]
            if saved.get(key) != value and not larger:
                setting = f"with {key} {saved.get(key)}, not {value}"
                raise FileExistsError(
                    f"{self.folder} holds a run "
                    f"{f'on other {key}'.replace('_', ' ') if isinstance(facts, Contents) else setting}; "
                    "repeat its command to resume it, or choose another folder"
                )

    def describe(self, settings: Settings, contents: Contents) -> None:
        """Writes `run.json`. An existing run keeps its version, which says how it tells photographs apart."""
        saved = self.record()
        if saved and contents.given_stegos and "given_stegos" not in saved:
            console.print(
                f"{self._record} did not say which stegos it had; these are now recorded as its own."
            )
        record = {"version": saved.get("version", FORMAT_VERSION), **asdict(settings), **asdict(contents)}
        if not saved.keys() >= record.keys() or settings.budget != self.budget():
            files.write(self._record, files.as_json(record, indent=1))

    def split(self, names: Collection[str]) -> dict[str, list[str]] | None:
        """The saved split, if there is one, which must list each of these names once."""
        if not self._split.exists():
            return None
        parts = files.read_record(self._split, PARTS, remedy := "delete it to split the covers again")
        if sorted(str(name) for part in PARTS for name in parts[part] or ()) != sorted(names):
            raise ValueError(f"{self._split} does not list each cover once; {remedy}")
        return parts

    def save_split(self, parts: Mapping[str, Sequence[str]]) -> None:
        files.write(self._split, json.dumps(parts, indent=1))

    def checkpoint(self) -> dict[str, Any] | None:
        if not self._checkpoint.exists():
            return None
        content = self._checkpoint.read_bytes()
        try:
            with zipfile.ZipFile(
                io.BytesIO(content)
            ) as archive:  # torch writes checksums, but never tests them
                if member := archive.testzip():
                    raise zipfile.BadZipFile(member)
            return torch.load(io.BytesIO(content), "cpu", weights_only=True)
        except Exception as error:  # damage makes either reader raise nearly anything
            if failures.out_of_memory(error):
                raise
            raise ValueError(f"{self._checkpoint} is damaged; delete it to start the run again") from error

    def save_checkpoint(self, state: Mapping[str, Any]) -> None:
        plain = tree_map_only(np.generic, np.generic.item, state)  # or it could be read only as a pickle
        torch.save(plain, content := io.BytesIO())
        files.write(self._checkpoint, content.getvalue())

    def drop_checkpoint(self) -> None:
        self._checkpoint.unlink(missing_ok=True)

    def log(self) -> list[dict[str, float]]:
        if not (path := self.folder / "log.csv").exists():
            return []
        with path.open(newline="") as file:
            rows = [{key: float(cell) for key, cell in row.items() if cell} for row in csv.DictReader(file)]
        return [row | {"step": int(row["step"])} for row in rows]

    def save_log(self, log: Sequence[Mapping[str, float]]) -> None:
        writer = csv.DictWriter(text := io.StringIO(), log[-1])
        writer.writeheader()
        writer.writerows(log)
        files.write(self.folder / "log.csv", text.getvalue())
        plot_curve(log, self.folder / "curve.png")
