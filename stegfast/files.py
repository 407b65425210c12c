"""Finding files, and writing them so that no input is touched and an interruption loses nothing."""

import hashlib
import json
import os
import uuid
from collections.abc import Hashable, Iterable
from functools import cache
from pathlib import Path
from typing import Any

StrPath = str | os.PathLike[str]


def sha256(path: StrPath) -> str:
    with Path(path).open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def walk(top: Path) -> list[Path]:
    """All that lies under a folder, sorted. Linked and forbidden folders are listed, and not entered."""
    found: list[Path] = []
    errors: list[OSError] = []
    for folder, inner, names in os.walk(top, onerror=errors.append):
        links = [name for name in inner if Path(folder, name).is_symlink()]
        found += [Path(folder, name) for name in names + links]
    return sorted(found + [Path(error.filename) for error in errors])


def is_hidden(path: Path, top: StrPath) -> bool:
    return any(part[0] == "." for part in path.relative_to(top).parts)


def check_apart(outputs: Iterable[StrPath], inputs: Iterable[StrPath]) -> None:
    """The rule of every command: no output is an input, lies inside one, or holds one.

    Places are compared as the file system knows them, so links and other spellings change nothing.
    """

    @cache
    def place(path: Path) -> Hashable:
        return ((facts := path.stat()).st_dev, facts.st_ino) if os.path.exists(path) else path

    def lineage(path: StrPath) -> list[Hashable]:
        real = Path(os.path.realpath(path))
        return [place(each) for each in (real, *real.parents)]

    written, read = ({path: lineage(path) for path in paths} for paths in (outputs, inputs))
    for inner, outer, fault in (
        (read, written, "the output {outer} holds the input {inner}"),
        (written, read, "the output {inner} lies inside the input {outer}"),
    ):
        by_place = {places[0]: path for path, places in outer.items()}
        for path, places in inner.items():
            for shared in filter(by_place.__contains__, places):
                fault = fault.format(inner=path, outer=by_place[shared])
                raise ValueError(f"{fault}; write to a place beside it")


def check_writable(path: StrPath, overwrite: bool) -> None:
    """For a file that is written after long work."""
    path = Path(path)
    if path.is_dir():
        raise IsADirectoryError(f"cannot write {path}: it is a folder")
    if path.exists() and not overwrite:
        raise FileExistsError(f"{path} exists; choose another file, or pass --overwrite")
    if not path.parent.is_dir():
        raise FileNotFoundError(f"cannot write {path}: there is no folder {path.parent}")
    if not os.access(path.parent, os.W_OK):
        raise PermissionError(f"cannot write {path}: its folder is read-only")


def write(path: StrPath, content: str | bytes | memoryview) -> None:
    """Replaces a file's content in one step, once all of the new content is on disk.

    Encode in memory and write here: given a file, Pillow's raw encoder overlooks a full disk.
    """
    path = Path(path)
    check_writable(path, overwrite=True)
    partial = path.with_name(f".partial-{uuid.uuid4().hex[:12]}")
    try:
        with partial.open("wb") as file:
            file.write(content.encode() if isinstance(content, str) else content)
            file.flush()
            os.fsync(file.fileno())
        partial.replace(path)
    except OSError as error:
        raise type(error)(error.errno, error.strerror, str(path)) from error
    finally:
        partial.unlink(missing_ok=True)


def as_json(value: Any, indent: int | None = None) -> str:
    """NumPy's numbers count as plain ones."""
    return json.dumps(value, indent=indent, default=lambda number: number.tolist())


def read_record(path: Path, keys: Iterable[str], remedy: str) -> dict[str, Any]:
    """A JSON object that has at least these keys."""
    try:
        record = json.loads(path.read_bytes())
    except ValueError:
        record = None
    if not isinstance(record, dict) or not record.keys() >= set(keys):
        raise ValueError(f"{path} is damaged; {remedy}")
    return record
