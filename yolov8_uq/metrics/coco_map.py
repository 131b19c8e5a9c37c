"""COCO's mAP, from hotcoco or from the reference, pycocotools."""

import contextlib
import io
import math
from importlib import import_module
from typing import Any, Literal, NamedTuple, Self

import numpy as np
import torch
from torch import Tensor

from yolov8_uq.ops.boxes import to_corner_and_size
from yolov8_uq.structures import Boxes, Truth

Backend = Literal["hotcoco", "pycocotools"]
_MODULES = {
    "hotcoco": ("hotcoco",) * 2,
    "pycocotools": ("pycocotools.coco", "pycocotools.cocoeval"),
}
_HEADROOM = 3


class Caps(NamedTuple):
    """How many of an image's boxes mAP takes: COCO's 300 and 100, or more for denser labels."""

    per_image: int
    per_class: int

    @classmethod
    def of(cls, truth: Truth) -> Self:
        def cap(group: Tensor, step: int) -> int:
            most = int(group.unique(return_counts=True)[1].max()) if len(group) else 1
            return step * math.ceil(_HEADROOM * most / step)

        return cls(cap(truth.image, 300), cap(truth.image << 20 | truth.labels, 100))


def coco_map(
    found: Boxes, truth: Truth, images: int, classes: int, backend: Backend = "hotcoco"
) -> dict[str, float]:
    """mAP over IoU 0.5 to 0.95 and its parts, from 0 to 1; NaN where there is nothing to find."""
    dataset_module, eval_module = map(import_module, _MODULES[backend])
    with contextlib.redirect_stdout(io.StringIO()):
        labels = dataset_module.COCO()
        labels.dataset = coco_document(truth, images, classes)
        labels.createIndex()
        evaluation = eval_module.COCOeval(labels, labels.loadRes(_results(found)), "bbox")
        evaluation.params.maxDets = [Caps.of(truth).per_class]
        evaluation.evaluate()
        evaluation.accumulate()
    # [IoU, recall, class, size]. The evaluator's own summary works only with a cap of 100.
    precision = np.asarray(evaluation.eval["precision"])[..., 0]
    parts = {"map": precision[..., 0], "map50": precision[0, ..., 0], "map75": precision[5, ..., 0]}
    for index, size in enumerate(("small", "medium", "large"), 1):
        parts[f"map_{size}"] = precision[..., index]
    return {n: float(p[p >= 0].mean()) if (p >= 0).any() else math.nan for n, p in parts.items()}


def coco_document(truth: Truth, images: int, classes: int) -> dict[str, Any]:
    """The truth with ids from 1, since pycocotools takes id 0 to mean "unmatched"."""
    boxes = to_corner_and_size(truth.boxes.double())
    columns = (truth.image + 1, truth.labels + 1, boxes, truth.area, truth.crowd)
    rows = zip(*(column.tolist() for column in columns), strict=True)
    return {
        "info": {},
        "images": [{"id": id, "width": 1, "height": 1} for id in range(1, images + 1)],
        "categories": [{"id": id, "name": str(id)} for id in range(1, classes + 1)],
        "annotations": [
            dict(id=id, image_id=image, category_id=label, bbox=box, area=size, iscrowd=int(crowd))
            for id, (image, label, box, size, crowd) in enumerate(rows, 1)
        ],
    }


def _results(found: Boxes) -> np.ndarray:
    if len(found) == 0:  # pycocotools cannot load an empty list; a box without area finds nothing.
        return np.array([[1.0, 0, 0, 0, 0, 0, 1]])
    boxes = to_corner_and_size(found.boxes.double())
    columns = [found.image + 1, boxes, found.scores, found.labels + 1]
    return torch.column_stack([column.double() for column in columns]).numpy()
