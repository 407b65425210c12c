"""Writing files so that an interruption loses nothing."""

import contextlib
import hashlib
import os
import uuid
from collections.abc import Iterator
from pathlib import Path

StrPath = str | os.PathLike[str]


def sha256(path: StrPath) -> str:
    with Path(path).open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def check_absent(path: StrPath) -> None:
    if Path(path).exists():
        raise FileExistsError(f"{path} exists; choose another file, or pass --overwrite")


def check_parent(path: StrPath) -> None:
    if not Path(path).parent.is_dir():
        raise FileNotFoundError(f"cannot write {path}: there is no folder {Path(path).parent}")


@contextlib.contextmanager
def atomic(path: StrPath) -> Iterator[Path]:
    """Yields a hidden path to write to, which replaces `path` if the block succeeds."""
    path = Path(path)
    check_parent(path)
    partial = path.with_name(f".partial-{uuid.uuid4().hex[:12]}{path.suffix}")
    try:
        yield partial
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)


def write(path: StrPath, content: str | bytes) -> None:
    """Replaces a file's content in one step, once the new content is on disk."""
    with atomic(path) as partial, partial.open("wb") as file:
        file.write(content.encode() if isinstance(content, str) else content)
        file.flush()
        os.fsync(file.fileno())
