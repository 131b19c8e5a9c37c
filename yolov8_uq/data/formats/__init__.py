"""Annotation formats. To add one, write a module like these and list it in `FORMATS`."""

import logging
from collections import Counter
from dataclasses import replace
from os import PathLike
from pathlib import Path
from typing import Any

from yolov8_uq.data.dataset import Dataset
from yolov8_uq.data.formats import coco, voc, yolo
from yolov8_uq.data.formats.layout import ONLY_SPLIT, nearby, other_format, split_kind, split_kinds
from yolov8_uq.data.images import check_white_level
from yolov8_uq.errors import InputError, require

log = logging.getLogger(__name__)

FORMATS: list[Any] = [coco, yolo, voc]
"""Each has `find_splits(path)`, empty for another format's data, and `read(path, split)`."""


def load_dataset(path: str | PathLike[str], split: str, white_level: int | None = None) -> Dataset:
    """One split of a COCO, YOLO or VOC data set. If it has only one, that is the split."""
    format, path, names = _recognise(Path(path))
    name = names[0] if len(names) == 1 else _choose(path, names, split)
    require(name, f"{path}: has no split named {split!r}, only {', '.join(names)}")
    dataset = _read(format, path, str(name), white_level)
    if name != ONLY_SPLIT and not _choose(path, names, split):
        return replace(dataset, notes=(f"used its only split, {name!r}", *dataset.notes))
    return dataset


def load_for_training(
    path: Path, train_split: str, val_split: str | None, white_level: int | None = None
) -> tuple[Dataset, Dataset | None]:
    """The data to train and to validate on. `val_split` may also name an annotation file."""
    training = load_dataset(path, train_split, white_level)
    usable, boxes = training.trainable_boxes(), len(training.truth)
    require(
        usable or not boxes,
        f"{training.source}: all {boxes} boxes are crowds or have no area in their image. "
        "A crowd has iscrowd 1, as CVAT writes for masks, or difficult 1; set that to 0",
    )
    require(usable, f"{training.source}: no boxes to learn from in split {train_split!r}")
    log.info("Training on %s", training.summary())
    if usable < boxes:
        log.info("Ignoring %d boxes that are crowds or have no area in their image", boxes - usable)

    format, root, names = _recognise(path)
    optional, validation = val_split == "val", None  # The default is never the only split.
    if val_split and (name := _choose(root, names, val_split)) and (len(names) > 1 or not optional):
        validation = _read(format, root, name, white_level)
    elif val_split and not optional:
        other = next(filter(Path.is_file, [Path(val_split), path.parent / val_split]), None)
        require(
            other,
            f"{path}: has no split named {val_split!r}, only {', '.join(names)}; "
            "val_split must name a split, or the path of another annotation file",
        )
        validation = load_dataset(str(other), "val", white_level)
    if validation:
        log.info("Validating on %s", validation.summary())
    elif val_split:
        log.info("Validating on nothing; set val_split to a held-out split or annotation file")
    if validation and (seen := len(_files(training) & _files(validation))):
        log.warning("%d validation images are training images too, so mAP will be too high", seen)
    return training, validation


def _files(dataset: Dataset) -> set[tuple[int, int]]:
    """The same for two paths or links that lead to one file."""
    return {(s.st_dev, s.st_ino) for s in (Path(path).stat() for path in dataset.paths.tolist())}


def _read(format: Any, path: Path, name: str, white_level: int | None) -> Dataset:
    check_white_level(white_level)
    dataset: Dataset = format.read(path, name)
    if format is not yolo:  # which states no sizes, and so has read every header already
        dataset.check_files()
    return replace(dataset, white_level=white_level)


def _recognise(path: Path) -> tuple[Any, Path, list[str]]:
    """The format of the data set at `path`, its root, and the names of its splits."""
    require(path.exists(), f"{path}: no such data set")
    # A format in its usual layout comes first, so that a stray file in another does not count.
    for format in [*(f for f in FORMATS if path.is_file() or _is_usual(f, path)), yolo, voc, coco]:
        if names := format.find_splits(path):
            return format, path, names
    near = [*sorted(path.glob("[!._]*/"))[:100], *path.resolve().parents[:2]]
    roots = [root for root in near if any(_is_usual(f, root) for f in (coco, yolo, voc))]
    if len(inside := [root for root in roots if root.parent == path]) == 1:  # as from a zip file
        return _recognise(inside[0])
    files = [path] if path.is_file() else nearby(path, "*", depth=2)
    for file in [file for file in files if file.suffix in (".json", ".xml")][:20]:
        require(not (name := other_format(file)), f"{file}: is {name}; convert it to COCO")
    counts = Counter(file.suffix.lower() for file in files if file.suffix).most_common(4)
    raise InputError(
        f"{path}: not a data.yaml, a COCO JSON file, or the root of a COCO, YOLO or VOC data set; "
        f"found {', '.join(f'{n} {suffix}' for suffix, n in counts) or 'no'} files. "
        "Add the images, and for YOLO labels a data.yaml or classes.txt, or convert to COCO"
        + (f"; did you mean {roots[0]}?" if roots else "")
    )


def _is_usual(format: Any, root: Path) -> bool:
    return not hasattr(format, "USUAL") or any(any(root.glob(p)) for p in format.USUAL)


def _choose(path: Path, names: list[str], split: str) -> str | None:
    """Let "val" find "Validation", "val2017" or "cats_val", unless that is ambiguous."""
    if split in names:
        return split
    kind = split_kind(split) if split.isalpha() else None
    matches = [n for n in names if n.lower() == split.lower() or (kind and split_kind(n) == kind)]
    matches = matches or [n for n in names if split_kinds(n) == {kind}]
    require(len(matches) < 2, f"{path}: {split!r} could mean {' or '.join(matches)}; name one")
    return matches[0] if matches else None
