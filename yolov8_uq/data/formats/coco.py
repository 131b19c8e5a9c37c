"""COCO JSON, laid out as COCO itself or as Roboflow does it."""

import json
from collections.abc import Callable
from pathlib import Path
from typing import Any

from yolov8_uq.data.dataset import Dataset, Object, Record
from yolov8_uq.data.images import read_size
from yolov8_uq.errors import InputError, require

ONLY_SPLIT = "*"
"""A file given by name is the split, whichever split is asked for."""


def find_splits(path: Path) -> list[str]:
    if path.is_file():
        return [ONLY_SPLIT] if path.suffix.lower() == ".json" else []
    return list(_annotation_files(path))


def read(path: Path, split: str) -> Dataset:
    file = path if path.is_file() else _annotation_files(path)[split]
    document = _load(file, _without_masks)
    record: Any = "the top level"
    try:
        labels: dict[str, int] = {}
        for record in document["categories"]:
            require(_key(record["id"]) not in labels, f"category id {record['id']} occurs twice")
            labels[_key(record["id"])] = len(labels)
        classes = [str(category["name"]) for category in document["categories"]]
        objects: dict[str, list[Object]] = {}
        for record in document["images"]:
            require(_key(record["id"]) not in objects, f"image id {record['id']} occurs twice")
            objects[_key(record["id"])] = []
        for record in document.get("annotations", []):
            image, label = objects.get(_key(record["image_id"])), _key(record["category_id"])
            if image is None or label not in labels:
                raise InputError(f"{_brief(record)} names an image or category that is not listed")
            image.append(_object(record, labels[label]))
        require(objects, "no images are listed")
        folder = _image_folder(file, _file_name(record := document["images"][0]))
        records = []
        for record in document["images"]:
            image_path = folder / _file_name(record)
            size = int(float(record.get("width") or 0)), int(float(record.get("height") or 0))
            size = size if min(size) > 0 else read_size(image_path)
            records.append(Record(image_path, record["id"], size, objects[_key(record["id"])]))
    except InputError as error:
        raise InputError(f"{file}: {error}") from None
    except KeyError as error:
        raise InputError(f"{file}: {error} is missing at or after {_brief(record)}") from None
    except (TypeError, ValueError, AttributeError, OverflowError):
        raise InputError(f"{file}: not COCO's format at or after {_brief(record)}") from None
    category_ids = [category["id"] for category in document["categories"]]
    return Dataset.from_records(file, records, classes, category_ids)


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
    return [mask for image in masks.values() for mask in image]


def _annotation_files(root: Path) -> dict[str, Path]:
    files = {f.parent.name: f for f in sorted(root.glob("*/_annotations.coco.json"))}
    for file in sorted(root.glob("annotations/*.json")):
        files[file.stem.removeprefix("instances_")] = file
    return files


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
    return Object(x, y, x + width, y + height, label, crowd, area)


def _file_name(image: dict[str, Any]) -> str:
    name: str = image["file_name"].replace("\\", "/")
    return name


def _image_folder(file: Path, first_image: str) -> Path:
    """The folder that file names are relative to, which COCO files do not record."""
    split = file.stem.removeprefix("instances_")
    names = dict.fromkeys([split, split.partition("_")[0], ""])
    roots = (file.parent, file.absolute().parent.parent)
    folders = [root / sub / name for name in names for root in roots for sub in ("", "images")]
    for folder in folders:
        if (folder / first_image).is_file():
            return folder
    raise InputError(f"cannot find {first_image} in {', '.join(map(str, folders))}")


def _brief(record: object) -> str:
    return f"{record!s:.160}"
