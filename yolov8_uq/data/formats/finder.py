"""Finding a split's files by paths from another machine, and counting those that it leaves out."""

import os
import re
import unicodedata
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import replace
from functools import cached_property
from os.path import abspath, commonpath
from pathlib import Path
from urllib.parse import unquote

from yolov8_uq.data.dataset import Dataset
from yolov8_uq.data.formats.layout import split_kind, split_kinds
from yolov8_uq.data.images import is_image, list_files
from yolov8_uq.errors import require

_SLASH = r"[\\/]"
_OTHER_IMAGES = (".cr2", ".dcm", ".dng", ".exr", ".gif", ".jxl", ".nef", ".pfm")
_NOT_LABELS = re.compile(r"(?i)ImageSets|[\\/](readme[\w.]*|license|classes|labelmap|images)\.txt$")


class Finder:
    """Looks below a data set's `root` for the files of one of its `splits`."""

    def __init__(self, root: Path, split: str, splits: Iterable[str] = ()) -> None:
        self.root, self.kinds = root, split_kinds(split)
        self.other_splits = {*splits, *split_kinds(" ".join(splits))} - {split, *self.kinds}
        self.names: dict[str, str] = {}  # by which each file was first found
        self.moved: dict[str, str] = {}

    def find(self, name: str, places: Iterable[Path], near: Path | None = None) -> Path:
        """The first of the `places` of `name` that exists, or else its one match."""
        if path := next(filter(os.path.exists, places), None):
            return self.only(name, [str(path)], exact=True)
        path = self.only(name, self.matches(name, near))
        self.moved[abspath(path)] = name
        return path

    def only(self, name: str, matches: list[str], exact: bool = False) -> Path:
        """The one match of `name`, unless it is already known to be another file."""
        require(matches, f"cannot find {name}, nor its last part for this split in {self.root}")
        more = f" and {len(matches) - 4} more" * (len(matches) > 4)
        require(len(matches) == 1, f"{name} could be any of {', '.join(matches[:4])}{more}")
        other = self.names.setdefault(path := abspath(matches[0]), name)
        require(
            other == name or (exact and path not in self.moved),
            f"{matches[0]} cannot be both {other} and {name}; one of them is missing",
        )
        return Path(matches[0])

    def as_written(self, name: str) -> list[str]:
        return [path] if os.path.isfile(path := str(self.root / name)) else []

    def matches(self, name: str, near: Path | None = None, any_image: bool = False) -> list[str]:
        """The paths that share the longest tail with `name`, and of those the closest to `near`.

        A missing validation image must not become the training image of the same name, so the
        folders of other splits are left out.
        """
        parts, suffix = _comparable(name)
        kinds = self.kinds | split_kinds(name, _SLASH)
        for start in range(len(parts)):
            found = {
                path: (near and len(commonpath([abspath(path), abspath(near)])), its == suffix)
                for path, its, its_kinds in self._tails.get(parts[start:], ())
                if its == suffix or (any_image and is_image(path))
                if kinds & its_kinds or not (kinds and its_kinds)
            }
            if found:
                best = max(found.values())
                return [path for path, rank in found.items() if rank == best]
        return []

    @cached_property
    def files(self) -> list[str]:
        return list_files(self.root)

    @cached_property
    def _tails(self) -> dict[tuple[str, ...], list[tuple[str, str, set[str]]]]:
        """Each file, and each folder with images, under every tail of its path."""
        start, root_name = len(str(self.root / "a")) - 1, self.root.absolute().name
        parents = map(Path, {file.rpartition(os.sep)[0] for file in filter(is_image, self.files)})
        folders = {f for p in parents for f in (p, *p.parents) if f.is_relative_to(self.root)}
        tails = defaultdict(list)
        for path in [*self.files, *sorted(map(str, folders))]:
            parts, suffix = _comparable(f"{root_name}/{path[start:]}")
            entry = path, suffix, split_kinds(path[start:], _SLASH)
            for length in range(len(parts)):
                tails[parts[length:]].append(entry)
        return tails

    def report(self, dataset: Dataset, folders: set[Path], known: Iterable[str] = ()) -> Dataset:
        """Note the paths that were mended, and the files in `folders` that no split has."""
        notes = [
            f"found {len(self.moved)} paths by their last parts, such as {name} at {path}"
            for path, name in list(self.moved.items())[:1]
        ]
        label_files = set(dataset.label_files.tolist()) - {""}
        used = {*map(abspath, [*dataset.paths.tolist(), *label_files, *known]), *self.names}
        left = {
            abspath(file)
            for folder in folders
            if folder.is_dir() and folders.isdisjoint(folder.parents)
            for file in (self.files if folder == self.root else list_files(folder))
            if abspath(file) not in used and not self._in_other_split(file, folder)
        }
        suffixes = tuple({file[-4:].lower() for file in label_files} & {".txt", ".xml"})
        labels = [f for f in left if f.lower().endswith(suffixes) and not _NOT_LABELS.search(f)]
        labels = [file for file in labels if not split_kind(Path(file).stem)]
        for what, files in {
            "images that are not in this split": list(filter(is_image, left)),
            "images of other file types": [f for f in left if f.lower().endswith(_OTHER_IMAGES)],
            "label files that are not in this split": labels,
        }.items():
            notes += [f"left out {len(files)} {what}, such as {min(files)}"] if files else []
        return replace(dataset, notes=(*dataset.notes, *notes))

    def _in_other_split(self, file: str, folder: Path) -> bool:
        names = re.split(_SLASH, file.removeprefix(str(folder)))
        return not self.other_splits.isdisjoint([*names, *map(split_kind, names)])


def _comparable(path: str) -> tuple[tuple[str, ...], str]:
    """A path's parts and suffix, however Windows, macOS or Label Studio's URLs spell them."""
    stem, suffix = os.path.splitext(unicodedata.normalize("NFC", unquote(path)).casefold())
    return tuple(part for part in re.split(r"[\\/]|\?d=", stem) if part not in ("", ".")), suffix
