"""Detection files, written image by image. To add a format, subclass `Writer` and list it."""

import csv
import json
from abc import ABC, abstractmethod
from typing import Any, NamedTuple, TextIO

import torch
from torch import Tensor

from yolov8_uq.metrics.corners import gaussian_corners
from yolov8_uq.model.spec import ModelSpec
from yolov8_uq.ops.boxes import area, to_corner_and_size, variances
from yolov8_uq.structures import CalibratedDetections, Detections
from yolov8_uq.text import csv_text
from yolov8_uq.uncertainty.measures import MEASURES

_EDGES = ("x1", "y1", "x2", "y2")


class Result(NamedTuple):
    number: int
    file: str
    size: tuple[int, int]
    found: Detections


class Writer(ABC):
    file_name: str

    def __init__(self, file: TextIO, spec: ModelSpec) -> None:
        self.file, self.spec, self.rows = file, spec, 0

    @abstractmethod
    def add(self, result: Result) -> None: ...

    def finish(self) -> None:
        """Write whatever follows the last image."""
        return

    def _list_item(self, item: object) -> None:
        self.file.write(("," if self.rows else "") + "\n" + json.dumps(item))
        self.rows += 1


class CocoWriter(Writer):
    """A COCO annotation file, whose `annotations` also serve as a COCO results list."""

    file_name = "detections.json"

    def __init__(self, file: TextIO, spec: ModelSpec) -> None:
        super().__init__(file, spec)
        self.ids = spec.category_ids or range(len(spec.classes))
        self.images: list[dict[str, Any]] = []
        categories = [
            {"id": id, "name": name} for id, name in zip(self.ids, spec.classes, strict=True)
        ]
        file.write(f'{{"categories": {json.dumps(categories)},\n"annotations": [')

    def add(self, result: Result) -> None:
        found, (width, height) = result.found, result.size
        self.images.append(
            dict(id=result.number, file_name=result.file, width=width, height=height)
        )
        columns = {
            "bbox": to_corner_and_size(found.boxes),
            "area": area(found.boxes),
            **_summary(found),
            "all_scores": found.class_probs,
            "aleatoric_cov": found.aleatoric_cov,
            "epistemic_cov": found.epistemic_cov,
        }
        if isinstance(found, CalibratedDetections):
            columns["margin"] = found.margin
        for label, row in zip(found.labels.tolist(), _rows(columns), strict=True):
            ids = dict(id=self.rows + 1, image_id=result.number, category_id=self.ids[label])
            self._list_item(ids | {"iscrowd": 0} | row)

    def finish(self) -> None:
        self.file.write(f'\n],\n"images": {json.dumps(self.images)}}}\n')


class Rvc1Writer(Writer):
    """What PDQ's evaluator reads: one list per image, with inclusive pixel corners."""

    file_name = "rvc1.json"

    def __init__(self, file: TextIO, spec: ModelSpec) -> None:
        super().__init__(file, spec)
        self.names: list[str] = []
        file.write(f'{{"classes": {json.dumps(spec.classes)},\n"detections": [')

    def add(self, result: Result) -> None:
        self.names.append(result.file)
        boxes, sigmas = gaussian_corners(result.found, torch.tensor(result.size))
        probs = result.found.class_probs
        columns = {
            "bbox": boxes - torch.tensor([0, 0, 1, 1]),
            "covars": torch.diag_embed(sigmas.square().unflatten(1, (2, 2))),
            "label_probs": probs / probs.sum(1, keepdim=True).clamp(min=1),
        }
        self._list_item(_rows(columns))

    def finish(self) -> None:
        self.file.write(f'\n],\n"img_names": {json.dumps(self.names)}}}\n')


class CsvWriter(Writer):
    """One row per detection."""

    file_name = "detections.csv"

    def add(self, result: Result) -> None:
        found, table = result.found, csv.writer(self.file, lineterminator="\n")
        by_edge = {
            "": found.boxes,
            "aleatoric_sigma_": variances(found.aleatoric_cov).sqrt(),
            "epistemic_sigma_": variances(found.epistemic_cov).sqrt(),
        }
        if isinstance(found, CalibratedDetections):
            by_edge["margin_"] = found.margin
        columns = _summary(found)
        for prefix, values in by_edge.items():
            columns |= {prefix + edge: values[:, index] for index, edge in enumerate(_EDGES)}
        if not self.rows:
            table.writerow(["file", "class", *columns])
        self.rows += 1
        for label, row in zip(found.labels.tolist(), _rows(columns), strict=True):
            table.writerow(
                [csv_text(result.file), csv_text(self.spec.classes[label]), *row.values()]
            )


WRITERS: dict[str, type[Writer]] = {"coco": CocoWriter, "rvc1": Rvc1Writer, "csv": CsvWriter}


def _summary(found: Detections) -> dict[str, Tensor]:
    measures = {name: getattr(found, name) for name in MEASURES}
    return {"score": found.scores, "support": found.support, **measures}


def _rows(columns: dict[str, Tensor]) -> list[dict[str, Any]]:
    """Plain numbers, with just the digits that identify each float32."""
    lists = (column.numpy().astype(str).astype(float).tolist() for column in columns.values())
    return [dict(zip(columns, row, strict=True)) for row in zip(*lists, strict=True)]
