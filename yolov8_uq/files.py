"""Writing files so that a crash or a full disk leaves the previous version whole."""

import hashlib
import io
import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import BinaryIO, TextIO

from yolov8_uq.errors import require


@contextmanager
def atomic_write(path: Path) -> Iterator[BinaryIO]:
    """Open a temporary file that replaces `path` once it is complete and on disk."""
    path.parent.mkdir(parents=True, exist_ok=True)
    partial = path.with_name(f".{path.name}.partial")
    try:
        with partial.open("wb") as file:
            yield file
            file.flush()
            os.fsync(file.fileno())
        partial.replace(path)
    except OSError as error:
        if error.errno and not error.filename:  # A full disk names no file by itself.
            error.filename = str(path)
        raise
    finally:
        partial.unlink(missing_ok=True)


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
