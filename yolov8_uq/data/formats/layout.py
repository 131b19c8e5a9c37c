"""Recognising a data set's files and splits by their names and contents."""

import os
import re
from collections.abc import Iterable
from functools import lru_cache
from pathlib import Path

from yolov8_uq.errors import InputError
from yolov8_uq.files import head

ONLY_SPLIT = "all"
"""The name of the split of a data set that names none."""
_SPLIT = re.compile(
    r"(?i)(obj_)?(?:(?P<train>train(ing)?)|(?P<val>val(id|idate|idation)?)|(?P<test>test(ing)?))"
    r"\d*(?:[ _-]?(?:data|set|images|labels|annotations))?"
)
_OTHER_FORMATS = {
    b'"shapes"': "LabelMe's JSON",
    b"<annotations>": "CVAT's own XML",
    b'"items"': "Datumaro's JSON",
    b'"regions"': "VoTT's or VIA's own JSON",
    b'"from_name"': "Label Studio's own JSON",
    b'"coordinates"': "CreateML's JSON",
}


@lru_cache
def split_kind(name: str) -> str | None:
    """Whether a name such as "Validation" or "train2017" means "train", "val" or "test"."""
    return match.lastgroup if (match := _SPLIT.fullmatch(name)) else None


def split_kinds(text: str, separators: str = r"[\W_]") -> set[str]:
    """The kinds of split that the words of `text` name."""
    return set(filter(None, map(split_kind, re.split(separators, text))))


def split_folders(root: Path, files: Iterable[str]) -> dict[str, list[str]]:
    """The folders of each split that hold `files`, relative to `root`."""
    splits: dict[str, set[str]] = {}
    for folder in {file.rpartition(os.sep)[0] for file in files}:
        parts = Path(folder).relative_to(root).parts
        if name := next(filter(split_kind, parts), None):
            splits.setdefault(name, set()).add("/".join(parts[: parts.index(name) + 1]))
    return {name: sorted(splits[name]) for name in sorted(splits)} or {ONLY_SPLIT: ["."]}


def nearby(root: Path, pattern: str, depth: int = 0) -> list[Path]:
    """The visible files that match `pattern`, at most `depth` folders below `root`."""
    found = (file for n in range(depth + 1) for file in root.glob("[!.]*/" * n + pattern))
    return sorted(file for file in found if not file.name.startswith(".") and file.is_file())


def other_format(file: Path) -> str | None:
    """The name of the file's format, if it is a known one that has no reader."""
    return next((name for sign, name in _OTHER_FORMATS.items() if sign in head(file)), None)


def read_lines(file: Path) -> dict[int, str]:
    """The lines that are not blank, numbered from 1."""
    try:
        lines = file.read_bytes().decode("utf-8-sig").splitlines()
    except UnicodeDecodeError:
        raise InputError(f"{file}: not UTF-8 text; save it again as UTF-8") from None
    return {number: line.strip() for number, line in enumerate(lines, 1) if line.strip()}
