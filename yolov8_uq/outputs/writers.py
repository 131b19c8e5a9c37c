"""Detection files, written image by image. To add a format, subclass `Writer` and list it.

A writer sees every image in order, also those that an interrupted run had finished.
"""

import csv
import json
import math
import os
import shutil
import tempfile
from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Mapping
from contextlib import ExitStack
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor

from yolov8_uq.data.video import is_video
from yolov8_uq.errors import require
from yolov8_uq.files import atomic_text, write_text
from yolov8_uq.metrics.corners import gaussian_corners
from yolov8_uq.ops.boxes import area, to_corner_and_size, to_xywh, variances
from yolov8_uq.ops.nms import nms
from yolov8_uq.structures import CalibratedDetections, Detections
from yolov8_uq.text import csv_text
from yolov8_uq.uncertainty.measures import MEASURES

_EDGES = ("x1", "y1", "x2", "y2")
_SAME_OBJECT_IOU = 0.7

Id = int | str
_Columns = Mapping[str, Tensor | None]


@dataclass(frozen=True)
class Job:
    """What is known before the first image."""

    out: Path
    pictures: dict[Path, str]
    """Every input file, with the name of its picture, which is empty if none is drawn."""
    classes: tuple[str, ...]
    category_ids: list[Id | None]
    """None for a class that the data set lacks."""
    image_ids: dict[Path, Id]
    """Those of the data set, if there is one."""
    rank_by: str

    @cached_property
    def has_video(self) -> bool:
        return any(map(is_video, self.pictures))

    @cached_property
    def relative_names(self) -> dict[Path, Path]:
        """For pre-labels: each image's path from the deepest folder that holds them all."""
        require(not self.has_video, "pre-labels need images; save the video's frames as images")
        paths = {file: Path(os.path.normpath(file.absolute())) for file in self.pictures}
        root = os.path.commonpath([path.parent for path in paths.values()])
        return {file: path.relative_to(root) for file, path in paths.items()}


class Result(NamedTuple):
    file: Path
    frame: int | None
    """In a video, counted from 0."""
    size: tuple[int, int]
    found: Detections


class Writer(ABC):
    file_name: str

    def __init__(self, job: Job) -> None:
        self.job, self.rows = job, 0

    def file_names(self) -> list[str]:
        return [self.file_name]

    def start(self, stack: ExitStack) -> None:
        """Write whatever precedes the first image. The file appears when `stack` closes."""
        self.file = stack.enter_context(atomic_text(self.job.out / self.file_name))

    @abstractmethod
    def add(self, result: Result) -> None: ...

    def finish(self) -> None:
        """Write whatever follows the last image."""
        return

    def _list_item(self, item: object) -> None:
        self.file.write(("," if self.rows else "") + "\n" + json.dumps(item))
        self.rows += 1


class TableWriter(Writer):
    """A CSV file whose rows start with the image's file and, if there is a video, the frame."""

    def write(self, file: Path, frame: int | None, columns: dict[str, list[Any]]) -> None:
        """Every call has the same columns. NaN and None become empty cells."""
        start = {"file": str(file)} | ({"frame": frame} if self.job.has_video else {})
        table = csv.writer(self.file, lineterminator="\n")
        if not self.rows:
            table.writerow([*start, *columns])
        self.rows += 1
        for row in zip(*columns.values(), strict=True):
            table.writerow("" if _is_nan(x) else csv_text(x) for x in (*start.values(), *row))


class CsvWriter(TableWriter):
    """One row for each detection."""

    file_name = "detections.csv"

    def add(self, result: Result) -> None:
        found, columns = result.found, box_columns(result.found)
        numbers = _plain(torch.stack(list(columns.values())))
        names = [self.job.classes[label] for label in found.labels.tolist()]
        table = {"class": names} | dict(zip(columns, numbers, strict=True))
        self.write(result.file, result.frame, table)


class CocoWriter(Writer):
    """A COCO annotation file, with all that is known of each box."""

    file_name = "detections.json"

    def start(self, stack: ExitStack) -> None:
        super().start(stack)
        self.ids, self.number = self.category_ids(), 0
        # On disk, since a video can have any number of frames.
        self.images = stack.enter_context(tempfile.TemporaryFile("w+"))  # noqa: SIM115
        categories = [dict(id=i, name=n) for i, n in zip(self.ids, self.job.classes, strict=True)]
        self.file.write(f'{{"categories": {json.dumps(categories)},\n"annotations": [')

    def category_ids(self) -> list[Id]:
        ids = self.job.category_ids
        unused = 1 + max((id for id in ids if isinstance(id, int)), default=0)
        return [unused + label if id is None else id for label, id in enumerate(ids)]

    def add(self, result: Result) -> None:
        found = result.found
        more = {"all_scores": found.get("class_probs")}
        more |= {name: found.get(name) for name in ("aleatoric_cov", "epistemic_cov")}
        if isinstance(found, CalibratedDetections):
            more["margin"] = found.margin
        image = {"file_name": str(result.file), "frame": result.frame}
        self.write(result, self.job.image_ids.get(result.file), image, _summary(found) | more)

    def write(self, result: Result, id: Id | None, image: dict[str, Any], more: _Columns) -> None:
        found, (width, height) = result.found, result.size
        self.number += 1
        id = self.number if id is None else id
        image = _known(dict(id=id, **image, width=width, height=height))
        self.images.write((", " if self.number > 1 else "") + json.dumps(image))
        rows = _rows({"bbox": to_corner_and_size(found.boxes), "area": area(found.boxes), **more})
        for label, row in zip(found.labels.tolist(), rows, strict=True):
            ids = dict(id=self.rows + 1, image_id=id, category_id=self.ids[label], iscrowd=0)
            self._list_item(ids | row)

    def finish(self) -> None:
        self.file.write('\n],\n"images": [')
        self.images.seek(0)
        shutil.copyfileobj(self.images, self.file)
        self.file.write("]}\n")


class CocoResultsWriter(Writer):
    """What pycocotools' `loadRes` reads, for the classes that the data set has."""

    file_name = "results.json"

    def start(self, stack: ExitStack) -> None:
        super().start(stack)
        self.file.write("[")

    def add(self, result: Result) -> None:
        found, image_id = result.found, self.job.image_ids[result.file]
        rows = _rows({"bbox": to_corner_and_size(found.boxes), "score": found.scores})
        for label, row in zip(found.labels.tolist(), rows, strict=True):
            if (category_id := self.job.category_ids[label]) is not None:
                self._list_item(dict(image_id=image_id, category_id=category_id) | row)

    def finish(self) -> None:
        self.file.write("\n]\n")


class Rvc1Writer(Writer):
    """What PDQ's evaluator reads: one list for each image, with inclusive pixel corners."""

    file_name = "rvc1.json"

    def start(self, stack: ExitStack) -> None:
        super().start(stack)
        self.counts: Counter[Path] = Counter()
        self.file.write(f'{{"classes": {json.dumps(self.job.classes)},\n"detections": [')

    def add(self, result: Result) -> None:
        self.counts[result.file] += 1
        boxes, sigmas = gaussian_corners(result.found, torch.tensor(result.size))
        probs = result.found.class_vectors(len(self.job.classes))
        columns = {
            "bbox": boxes - torch.tensor([0, 0, 1, 1]),
            "covars": torch.diag_embed(sigmas.square().unflatten(1, (2, 2))),
            "label_probs": probs / probs.sum(1, keepdim=True).clamp(min=1),
        }
        self._list_item(_rows(columns))

    def finish(self) -> None:
        self.file.write('\n],\n"img_names": [')
        self.rows = 0
        for file, count in self.counts.items():
            for frame in range(count):
                self._list_item(f"{file}#{frame}" if is_video(file) else str(file))
        self.file.write("]}\n")


class CocoLabelsWriter(CocoWriter):
    """Pre-labels for CVAT and Label Studio. CVAT needs `segmentation`, and category ids from 1."""

    file_name = "prelabels/annotations/instances_default.json"

    def __init__(self, job: Job) -> None:
        super().__init__(job)
        self.names = job.relative_names

    def category_ids(self) -> list[Id]:
        return list(range(1, len(self.job.classes) + 1))

    def add(self, result: Result) -> None:
        image = {"file_name": self.names[result.file].as_posix()}
        found = _one_box_each(result.found)
        no_masks = {"segmentation": torch.empty(len(found), 0)}
        self.write(result._replace(found=found), None, image, no_masks)


class YoloLabelsWriter(Writer):
    """Pre-labels as text. Label Studio needs classes.txt, and CVAT obj.data and the list."""

    file_name = "prelabels/train.txt"

    def file_names(self) -> list[str]:
        labels = [self._labels(file) for file in self.job.pictures]
        ((name, count),) = Counter(map(str.casefold, labels)).most_common(1)
        require(count == 1, f"two images would share the label file {name}; rename one of them")
        return [self.file_name, "prelabels/classes.txt", "prelabels/obj.data", *labels]

    def add(self, result: Result) -> None:
        found = _one_box_each(result.found)
        boxes = to_xywh(found.boxes.double()) / torch.tensor(result.size).tile(2)
        rows = zip(found.labels.tolist(), boxes.tolist(), strict=True)
        lines = ("{} {:.7f} {:.7f} {:.7f} {:.7f}\n".format(label, *box) for label, box in rows)
        write_text(self.job.out / self._labels(result.file), "".join(lines))
        self.file.write(f"labels/{self.job.relative_names[result.file].as_posix()}\n")

    def finish(self) -> None:
        folder, names = self.job.out / "prelabels", self.job.classes
        write_text(folder / "classes.txt", "".join(f"{' '.join(n.split())}\n" for n in names))
        settings = f"classes = {len(names)}\nnames = classes.txt\ntrain = train.txt\n"
        write_text(folder / "obj.data", settings)

    def _labels(self, file: Path) -> str:
        return f"prelabels/labels/{self.job.relative_names[file].with_suffix('.txt').as_posix()}"


WRITERS: dict[str, type[Writer]] = {
    "coco": CocoWriter,
    "rvc1": Rvc1Writer,
    "csv": CsvWriter,
    "coco_labels": CocoLabelsWriter,
    "yolo_labels": YoloLabelsWriter,
}


def _one_box_each(found: Detections) -> Detections:
    """A detector may report one object as a car and as a truck; the stronger box stays."""
    return found[nms(found.boxes, torch.zeros_like(found.labels), _SAME_OBJECT_IOU).keep]


def box_columns(found: Detections) -> dict[str, Tensor]:
    """The numbers in a table of detections."""
    by_edge = {"": found.boxes}
    for kind in ("aleatoric", "epistemic"):
        covariance = found.optional.get(f"{kind}_cov", torch.full((len(found), 4, 4), math.nan))
        by_edge[f"{kind}_sigma_"] = variances(covariance).sqrt()
    if isinstance(found, CalibratedDetections):
        by_edge["margin_"] = found.margin
    columns = _summary(found)
    for prefix, values in by_edge.items():
        columns |= {prefix + edge: values[:, index] for index, edge in enumerate(_EDGES)}
    return columns


def _summary(found: Detections) -> dict[str, Tensor]:
    measures = {name: getattr(found, name) for name in MEASURES}
    measures |= {name: v for name, v in found.optional.items() if name == "feature_distance"}
    raw = {"confidence": found.confidence} if isinstance(found, CalibratedDetections) else {}
    return {"score": found.scores, **raw, "support": found.support, **measures}


def _rows(columns: _Columns) -> list[dict[str, Any]]:
    lists = {name: _plain(column) for name, column in columns.items() if column is not None}
    return [_known(dict(zip(lists, row, strict=True))) for row in zip(*lists.values(), strict=True)]


def _plain(values: Tensor) -> list[Any]:
    """Python numbers, with just the digits that identify each float32."""
    return values.numpy().astype(str).astype(float).tolist()


def _known(row: dict[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in row.items() if value is not None and not _is_nan(value)}


def _is_nan(value: object) -> bool:
    return isinstance(value, float) and math.isnan(value)
