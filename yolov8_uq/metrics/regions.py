"""The pixels of each true object, as rectangles: what PDQ compares detections with."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from pycocotools import mask as coco_mask
from torch import Tensor

from yolov8_uq.data.dataset import Dataset
from yolov8_uq.ops.boxes import area, clip


class Regions(NamedTuple):
    """For the M rows of the truth. Boxes are in whole pixels, with exclusive ends."""

    boxes: Tensor  # [M, 4] the tight boxes
    pixels: Tensor  # [M]
    starts: Tensor  # [M + 1] each region's first rectangle
    rectangles: Tensor  # [rectangles, 4]


def true_regions(dataset: Dataset, segmentations: Sequence[Any] = ()) -> Regions:
    """Each row of the truth's mask where it has one, and else its box.

    A box has every pixel that holds a corner or lies between them, as PDQ's authors fill it.
    """
    truth, sizes = dataset.truth, dataset.sizes.long()[dataset.truth.image]
    boxes = clip(truth.boxes.long(), sizes - 1) + torch.tensor([0, 0, 1, 1])
    parts = list(boxes.int().numpy()[:, None])
    pixels = area(boxes)
    for row, segmentation in enumerate(segmentations):
        if segmentation:
            parts[row], boxes[row] = _mask_runs(segmentation, *sizes[row].tolist())
            pixels[row] = int((parts[row][:, 3] - parts[row][:, 1]).sum())
    rectangles = torch.from_numpy(np.concatenate([np.zeros((0, 4), np.int32), *parts]))
    return Regions(boxes, pixels, torch.tensor([0, *map(len, parts)]).cumsum(0), rectangles)


def _mask_runs(segmentation: Any, width: int, height: int) -> tuple[np.ndarray, Tensor]:
    """The vertical runs and the tight box of a COCO annotation's polygons or run-length code."""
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
    runs = np.column_stack([column[::2], row[::2], column[::2] + 1, row[1::2]]) + [x, y, x, y]
    return runs.astype(np.int32), torch.tensor([x, y, x + box_width, y + box_height])
