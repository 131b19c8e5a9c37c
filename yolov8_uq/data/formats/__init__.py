"""Annotation formats. To add one, write a module like these and list it in `FORMATS`."""

from dataclasses import replace
from os import PathLike
from pathlib import Path
from typing import Any

from yolov8_uq.data.dataset import Dataset
from yolov8_uq.data.formats import coco, voc, yolo
from yolov8_uq.data.images import check_white_level
from yolov8_uq.errors import InputError, require

FORMATS: list[Any] = [coco, yolo, voc]
"""Each has `find_splits(path)`, empty for another format's data, and `read(path, split)`."""

_VALIDATION = ("val", "valid", "validation")


def find_split(
    path: str | PathLike[str], split: str, white_level: int | None = None
) -> Dataset | None:
    """One split of the data set at `path`, or None if the data set has no such split."""
    check_white_level(white_level)
    path = Path(path)
    require(path.exists(), f"{path}: no such data set")
    for format in FORMATS:
        if names := format.find_splits(path):
            name = _choose(path, names, split)
            if name is None:
                return None
            dataset: Dataset = format.read(path, name)
            dataset.check_files()
            return replace(dataset, white_level=white_level)
    near = [*path.resolve().parents[:2], *sorted(path.glob("*/"))[:100]]
    roots = [root for root in near if any(format.find_splits(root) for format in (coco, yolo))]
    raise InputError(
        f"{path}: not a data.yaml, a COCO JSON file, or the root of a COCO, YOLO or VOC data set"
        + (f"; did you mean {roots[0]}?" if roots else "")
    )


def load_dataset(path: str | PathLike[str], split: str, white_level: int | None = None) -> Dataset:
    """One split of a `data.yaml`, a COCO JSON file, or the root of a COCO, YOLO or VOC data set."""
    dataset = find_split(path, split, white_level)
    if dataset is None:
        names = next(filter(None, (format.find_splits(Path(path)) for format in FORMATS)))
        raise InputError(f"{path}: has no split named {split!r}, only {', '.join(names)}")
    return dataset


def _choose(path: Path, names: list[str], split: str) -> str | None:
    """Let "val" find "valid" and "val2017", as long as that leaves no doubt."""
    if split in names or names == [coco.ONLY_SPLIT]:
        return split
    wanted = _VALIDATION if split in _VALIDATION else (split,)
    matches = [name for name in names if name.lower().rstrip("0123456789") in wanted]
    require(len(matches) < 2, f"{path}: {split!r} could mean {' or '.join(matches)}; name one")
    return matches[0] if matches else None
