"""The thesis's clustering (4.3): union-find over all pairs of boxes that overlap enough."""

import torch
from torch import Tensor

from yolov8_uq.errors import require
from yolov8_uq.uncertainty.overlaps import overlapping_pairs, sweep_order


@torch.no_grad()
def cluster_boxes(boxes: Tensor, image_index: Tensor, iou_threshold: float = 0.5) -> Tensor:
    """Join boxes of one image whose IoU is at least the threshold, and all that they are joined to.

    Args:
        boxes: [N, 4] xyxy, of any number of images, in any order, on any device.
        image_index: [N] integers that say which image each box belongs to.
        iou_threshold: above 0 and at most 1. A box without area joins nothing.

    Returns:
        [N] cluster ids, from 0 without gaps. No id is shared between images.
    """
    _check(boxes, image_index, iou_threshold)
    boxes = boxes if boxes.dtype == torch.float64 else boxes.float()
    order, stop = sweep_order(boxes, image_index, iou_threshold)
    row = torch.arange(len(boxes), device=boxes.device)
    parent = row.clone()
    for i, j, _ in overlapping_pairs(boxes[order], row + 1, stop, iou_threshold):
        _unite(parent, i, j)
    _compress(parent, slice(None))
    ids = (parent == row).cumsum(0)[parent] - 1
    return torch.empty_like(ids).scatter_(0, order, ids)


def _unite(parent: Tensor, i: Tensor, j: Tensor) -> None:
    """Join the trees of all pairs i < j at once, by hanging higher roots on lower ones."""
    while len(i):
        _compress(parent, slice(int(i.min()), int(j.max()) + 1))
        i, j = parent.index_select(0, i), parent.index_select(0, j)
        apart = (i != j).nonzero()[:, 0]
        i, j = i.index_select(0, apart), j.index_select(0, apart)
        i, j = torch.minimum(i, j), torch.maximum(i, j)
        parent.scatter_reduce_(0, j, i, "amin")


def _compress(parent: Tensor, rows: slice) -> None:
    """Point `rows` straight at their roots. Each jump halves the paths that lie within `rows`."""
    while not torch.equal(jumped := parent.index_select(0, parent[rows]), parent[rows]):
        parent[rows] = jumped


def _check(boxes: Tensor, image_index: Tensor, iou_threshold: float) -> None:
    require(0 < iou_threshold <= 1, f"iou_threshold must be above 0 and at most 1: {iou_threshold}")
    require(
        boxes.ndim == 2 and boxes.shape[1] == 4 and image_index.shape == boxes.shape[:1],
        f"expected boxes [N, 4] and image_index [N]: {boxes.shape} and {image_index.shape}",
    )
    if len(boxes):
        require(torch.stack(boxes.aminmax()).isfinite().all(), "boxes must be finite")
        require(
            not image_index.is_floating_point() and image_index.long().abs().max() < 2**31,
            "image_index must hold integers below 2**31",
        )
