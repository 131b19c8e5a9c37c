"""Writing files so that a crash or a full disk leaves the previous version whole."""

import hashlib
import io
import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import BinaryIO, TextIO

from yolov8_uq.errors import require

guards: dict[Path, Callable[[str, Path], None]] = {}
"""For each folder that `folders.claim` holds, the check of a new file's name and contents."""


@contextmanager
def atomic_path(path: Path, suffix: str = "") -> Iterator[Path]:
    """Name a temporary file that replaces `path` once it is complete and on disk."""
    path.parent.mkdir(parents=True, exist_ok=True)
    partial = path.with_name(f".{short_name(path.name)}.partial{suffix}")
    try:
        yield partial
        with partial.open("r+b") as file:
            os.fsync(file.fileno())
        _guard(path, partial)
        partial.replace(path)
    except OSError as error:
        if error.errno and not error.filename:  # A full disk names no file by itself.
            error.filename = str(path)
        raise
    finally:
        partial.unlink(missing_ok=True)


def _guard(path: Path, contents: Path) -> None:
    for folder in path.parents if guards else ():
        if guard := guards.get(folder.resolve()):
            return guard(path.relative_to(folder).as_posix(), contents)
    return None


@contextmanager
def atomic_write(path: Path) -> Iterator[BinaryIO]:
    """`atomic_path`, opened."""
    with atomic_path(path) as partial, partial.open("wb") as file:
        yield file


@contextmanager
def atomic_text(path: Path) -> Iterator[TextIO]:
    """`atomic_write` for UTF-8 text."""
    with atomic_write(path) as file:
        text = io.TextIOWrapper(file, "utf-8", "backslashreplace", newline="", write_through=True)
        try:
            yield text
        finally:
            text.detach()


def check_folder(path: Path) -> None:
    require(path.is_dir() or not path.exists(), f"{path}: is a file, but out must name a folder")


def write_text(path: Path, text: str) -> None:
    with atomic_text(path) as file:
        file.write(text)


def file_digest(path: Path) -> str:
    """A short name for the contents of a file."""
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()[:16]


def head(path: Path) -> bytes:
    """The start of a file, which tells its kind; nothing if there is no such file."""
    if not path.is_file():
        return b""
    with path.open("rb") as file:
        return file.read(1 << 17)


def short_name(name: str) -> str:
    """`name`, cut if need be so that a suffix still fits into a file name's 255 bytes."""
    encoded = os.fsencode(name)
    if len(encoded) <= 220:
        return name
    return f"{encoded[:200].decode(errors='ignore')}-{hashlib.sha256(encoded).hexdigest()[:8]}"
