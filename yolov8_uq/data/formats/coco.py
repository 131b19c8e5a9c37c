"""COCO JSON: one file for each split."""

import json
import mmap
import os
import re
from collections.abc import Callable
from pathlib import Path
from typing import Any

from yolov8_uq.data.dataset import Dataset, Object, Record
from yolov8_uq.data.formats.finder import Finder
from yolov8_uq.data.formats.layout import ONLY_SPLIT, nearby, other_format
from yolov8_uq.data.images import read_size
from yolov8_uq.errors import InputError, require

USUAL = ("*/_annotations.coco.json", "annotations/*.json")
_ANNOTATION_FOLDER = re.compile("(?i)(coco.?)?(annotations?|anns?|labels|jsons?)")


def find_splits(path: Path) -> list[str]:
    if path.is_file():
        is_json = path.suffix.lower() == ".json"
        return [ONLY_SPLIT] if is_json and (_is_coco(path) or not other_format(path)) else []
    return list(_annotation_files(path))


def read(path: Path, split: str) -> Dataset:
    files = _annotation_files(path) if path.is_dir() else {split: path}
    file, home = files[split], files[split].absolute().parent
    home = home.parent if _ANNOTATION_FOLDER.fullmatch(home.name) else home
    finder = Finder(path, split, files) if path.is_dir() else Finder(home, file.stem)
    document = _load(file, _without_masks)
    record: Any = "the top level"
    try:
        labels: dict[str, int] = {}
        for record in document["categories"]:
            require(_key(record["id"]) not in labels, f"category id {record['id']} occurs twice")
            labels[_key(record["id"])] = len(labels)
        classes = [str(c["name"]) if c["name"] is not None else "" for c in document["categories"]]
        objects: dict[str, tuple[list[Object], list[int | str]]] = {}
        for record in document["images"]:
            require(_key(record["id"]) not in objects, f"image id {record['id']} occurs twice")
            objects[_key(record["id"])] = [], []
        for number, record in enumerate(document.get("annotations", []), 1):
            image, label = objects.get(_key(record["image_id"])), _key(record["category_id"])
            if image is None or label not in labels:
                raise InputError(f"{_brief(record)} names an image or category that is not listed")
            image[0].append(_object(record, labels[label]))
            image[1].append(record["id"] if isinstance(record.get("id"), int | str) else number)
        require(objects, "no images are listed")
        folder = _image_folder(file, (record := document["images"][0])["file_name"])
        records = []
        for record in document["images"]:
            name = record["file_name"].replace("\\", "/")
            image_path = finder.find(name, [folder / name], file.parent)
            size = int(float(record.get("width") or 0)), int(float(record.get("height") or 0))
            size = size if min(size) > 0 else read_size(image_path)
            boxes, ids = objects[_key(record["id"])]
            records.append(Record(image_path, record["id"], size, boxes, str(file), ids))
    except InputError as error:
        raise InputError(f"{file}: {error}") from None
    except KeyError as error:
        raise InputError(f"{file}: {error} is missing at or after {_brief(record)}") from None
    except (TypeError, ValueError, AttributeError, OverflowError):
        raise InputError(f"{file}: not COCO's format at or after {_brief(record)}") from None
    category_ids = [category["id"] for category in document["categories"]]
    dummy = _starts_with_dummy(document["categories"])
    dataset = Dataset.from_records(file, records, classes, category_ids, dummy)
    return finder.report(dataset, {path} if path.is_dir() else {r.path.parent for r in records})


def read_segmentations(dataset: Dataset) -> list[Any]:
    """Each row of `dataset.truth`'s mask as COCO stores it, or None where there is none."""
    if dataset.source.suffix.lower() != ".json":
        return [None] * len(dataset.truth)
    masks: dict[str, list[Any]] = {_key(id): [] for id in dataset.ids.tolist()}
    for annotation in _load(dataset.source).get("annotations", []):
        mask = annotation.get("segmentation")
        if isinstance(mask, list):
            mask = [polygon for polygon in mask if isinstance(polygon, list) and len(polygon) >= 6]
        masks[_key(annotation["image_id"])].append(mask or None)
    written = [mask for image in masks.values() for mask in image]
    return [written[row] for row in dataset.written_rows().tolist()]


def _annotation_files(root: Path) -> dict[str, Path]:
    """Each split's file. A split is named after its file, or after a folder that has only one."""
    files = [file for pattern in USUAL for file in nearby(root, pattern) if _is_coco(file)]
    files = files or list(filter(_is_coco, nearby(root, "*.[jJ][sS][oO][nN]", depth=2)))
    splits = {}
    for file in files:
        folders = file.parent.relative_to(root).parts
        parts = [folder for folder in folders if not _ANNOTATION_FOLDER.fullmatch(folder)]
        if not parts or sum(other.parent == file.parent for other in files) > 1:
            parts.append(file.stem.removeprefix("instances_"))
        splits["/".join(parts)] = file
    return splits


def _is_coco(file: Path) -> bool:
    """Judged without parsing, which takes ten seconds for COCO itself."""
    if file.name.startswith(("instances_", "_annotations.coco")):
        return True
    if not file.stat().st_size:
        return False
    with file.open("rb") as stream, mmap.mmap(stream.fileno(), 0, access=mmap.ACCESS_READ) as text:
        return all(text.find(key) >= 0 for key in (b'"file_name"', b'"images"', b'"categories"'))


def _starts_with_dummy(categories: list[dict[str, Any]]) -> bool:
    """Roboflow lists the project as category 0, the supercategory of the classes."""
    if not categories or _key(categories[0]["id"]) != "0":
        return False
    first, *others = categories
    names = [name for other in others for name in (other["name"], other.get("supercategory"))]
    return first.get("supercategory", "none") == "none" and first["name"] in names


def _load(file: Path, hook: Callable[[dict[str, Any]], Any] | None = None) -> Any:
    try:
        return json.loads(file.read_bytes(), object_hook=hook)
    except (ValueError, RecursionError) as error:
        raise InputError(f"{file}: not valid JSON ({error})") from None


def _without_masks(record: dict[str, Any]) -> dict[str, Any]:
    """Polygons are nine tenths of COCO's annotations; drop each as soon as it is parsed."""
    record.pop("segmentation", None)
    return record


def _key(id: object) -> str:
    """Ids are opaque, but 27, 27.0 and "27" are one id."""
    return str(id).removesuffix(".0")


def _object(annotation: dict[str, Any], label: int) -> Object:
    x, y, width, height = map(float, annotation["bbox"])
    crowd = bool(int(annotation.get("iscrowd") or 0))
    area = float(annotation.get("area") or "nan")
    attributes = annotation.get("attributes")
    angle = float(attributes.get("rotation") or 0) if isinstance(attributes, dict) else 0
    return Object(x, y, x + width, y + height, label, crowd, area).rotated(angle)


def _image_folder(file: Path, first_image: str) -> Path:
    """The folder that file names are relative to, if it is one of the usual ones."""
    split = file.stem.removeprefix("instances_")
    names = dict.fromkeys([split, split.partition("_")[0], ""])
    roots = (file.parent, file.absolute().parent.parent)
    folders = [root / sub / name for name in names for root in roots for sub in ("", "images")]
    name = first_image.replace("\\", "/")
    return next((folder for folder in folders if os.path.isfile(folder / name)), file.parent)


def _brief(record: object) -> str:
    return f"{record!s:.160}"
