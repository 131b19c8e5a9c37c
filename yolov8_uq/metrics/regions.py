"""The pixels of each true object, as vertical runs: what PDQ compares detections with."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from pycocotools import mask as coco_mask

from yolov8_uq.data.dataset import Dataset


class Region(NamedTuple):
    runs: np.ndarray  # [runs, 3] column, first row, row after the last
    box: tuple[int, int, int, int]  # the tight box, with exclusive ends

    @property
    def pixels(self) -> int:
        return int((self.runs[:, 2] - self.runs[:, 1]).sum())


def true_regions(dataset: Dataset, segmentations: Sequence[Any]) -> list[Region]:
    """Each row of the truth's mask where it has one, and else its box."""
    truth = dataset.truth
    rows = zip(segmentations, truth.boxes.numpy(), truth.image.tolist(), strict=True)
    return [
        mask_region(mask, dataset.size(image)) if mask else box_region(box, dataset.size(image))
        for mask, box, image in rows
    ]


def box_region(box: np.ndarray, size: tuple[int, int]) -> Region:
    """Every pixel that holds a corner of `box` or lies between them, as PDQ's authors fill it."""
    last = np.tile(size, 2) - 1
    x1, y1, x2, y2 = (np.floor(box).clip(0, last).astype(int) + [0, 0, 1, 1]).tolist()
    runs = np.empty((x2 - x1, 3), np.int32)
    runs[:, 0], runs[:, 1:] = np.arange(x1, x2), (y1, y2)
    return Region(runs, (x1, y1, x2, y2))


def mask_region(segmentation: Any, size: tuple[int, int]) -> Region:
    """From a COCO annotation's polygons or run-length code."""
    width, height = size
    if isinstance(segmentation, list):
        code = coco_mask.merge(coco_mask.frPyObjects(segmentation, height, width))
    elif isinstance(segmentation["counts"], list):
        code = coco_mask.frPyObjects(segmentation, height, width)
    else:
        code = segmentation
    x, y, box_width, box_height = map(int, coco_mask.toBbox(code))
    columns = np.zeros((box_width, box_height + 2), bool)
    columns[:, 1:-1] = coco_mask.decode(code).T[x : x + box_width, y : y + box_height]
    column, row = np.divmod(np.flatnonzero(columns[:, 1:] != columns[:, :-1]), box_height + 1)
    runs = np.column_stack([column[::2] + x, row[::2] + y, row[1::2] + y]).astype(np.int32)
    return Region(runs, (x, y, x + box_width, y + box_height))
