"""A run's folder. Every file is replaced in one step, so a run may be killed at any moment."""

import csv
import io
import json
import pickle
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import torch

from .. import files
from .plots import plot_curve

FORMAT_VERSION = 1


class Run:
    def __init__(self, folder: files.StrPath) -> None:
        self.folder = Path(folder)
        self.weights = self.folder / "model.safetensors"  # written last: the mark of a finished run
        self._settings, self._split = self.folder / "run.json", self.folder / "split.json"
        self._checkpoint = self.folder / "checkpoint.pt"

    def check(self, settings: Mapping[str, Any]) -> None:
        """Raises unless the folder is free, or holds a run that agrees with these settings."""
        if not self._settings.exists():
            if self.folder.exists() and any(not p.name.startswith(".") for p in self.folder.iterdir()):
                raise FileExistsError(f"{self.folder} is not empty and holds no run; choose another folder")
            return
        saved = json.loads(self._settings.read_bytes())
        if saved.get("version") != FORMAT_VERSION:
            raise ValueError(f"{self._settings} is not a run of format version {FORMAT_VERSION}")
        for key, value in json.loads(json.dumps(settings)).items():
            if saved.get(key) != value:
                raise FileExistsError(
                    f"{self.folder} holds a run with {key} {saved.get(key)}, not {value}; "
                    "repeat its command to resume it, or choose another folder"
                )

    def start(self, settings: Mapping[str, Any], split: Mapping[str, Sequence[str]]) -> None:
        self.folder.mkdir(parents=True, exist_ok=True)
        files.write(self._settings, json.dumps({"version": FORMAT_VERSION, **settings}, indent=1))
        files.write(self._split, json.dumps(split, indent=1))

    def split(self) -> dict[str, list[str]]:
        return json.loads(self._split.read_bytes())

    def checkpoint(self) -> dict[str, Any] | None:
        if not self._checkpoint.exists():
            return None
        try:
            return torch.load(self._checkpoint, "cpu", weights_only=True)
        except (RuntimeError, OSError, EOFError, pickle.UnpicklingError) as error:
            raise ValueError(f"{self._checkpoint} is damaged; delete it to start the run again") from error

    def save_checkpoint(self, state: Mapping[str, Any]) -> None:
        torch.save(state, content := io.BytesIO())
        files.write(self._checkpoint, content.getvalue())

    def drop_checkpoint(self) -> None:
        self._checkpoint.unlink(missing_ok=True)

    def save_log(self, log: Sequence[Mapping[str, float]]) -> None:
        writer = csv.DictWriter(text := io.StringIO(), log[0])
        writer.writeheader()
        writer.writerows(log)
        files.write(self.folder / "log.csv", text.getvalue())
        plot_curve(log, self.folder / "curve.png")
