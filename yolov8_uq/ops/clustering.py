"""The thesis's clustering (4.3): union-find over all pairs of boxes that overlap enough.

Samples of one object overlap each other nearly all, so a few of the pairs already join most of
them. What is left is to prove, from their hulls, that most of those pieces cannot touch, and to
search for pairs only in the others. The result is exact.
"""

from itertools import pairwise

import torch
from torch import Tensor

from yolov8_uq.errors import require
from yolov8_uq.ops.boxes import area, intersection, iou
from yolov8_uq.ops.groups import pack
from yolov8_uq.ops.overlaps import join_pairs, overlaps_within
from yolov8_uq.tuning import tuning

_LOOK_BACK = 4
_MOST_HULLS = 256  # of one image are compared, since all of them may overlap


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
    order = pack(image_index, boxes[:, 0]).argsort(stable=True)
    image = image_index.index_select(0, order)
    # Whole images, in blocks that bound the memory.
    block = tuning(boxes.device).clustered_boxes
    cuts = torch.searchsorted(image, image[::block].contiguous()).unique()
    ids, count = torch.empty_like(order), 0
    for start, stop in pairwise([*cuts.tolist(), len(order)]):
        rows = order[start:stop]
        own, found = _components(boxes.index_select(0, rows), image[start:stop], iou_threshold)
        ids.scatter_(0, rows, own + count)
        count += found
    return ids


def _components(boxes: Tensor, image: Tensor, iou_threshold: float) -> tuple[Tensor, int]:
    """The cluster of each box, and how many there are. Boxes are sorted by image and left edge."""
    piece, roots = _number(_join_neighbours(boxes, image, iou_threshold))
    image = image[roots]
    first = torch.searchsorted(image, image)
    crowded = torch.searchsorted(image, image, right=True) - first > _MOST_HULLS
    alone = torch.arange(len(roots), device=boxes.device)
    a, b = _may_touch(boxes, piece, alone.where(crowded, first), iou_threshold)

    parent = alone.clone()
    touch = iou(boxes[roots[a]], boxes[roots[b]]) >= iou_threshold
    _unite(parent, a[touch], b[touch])
    open_pairs = parent[a] != parent[b]
    a, b = a[open_pairs], b[open_pairs]

    dispute = first.where(crowded, alone)
    _unite(dispute, a, b)
    disputed = crowded.index_fill(0, torch.cat([a, b]), True)
    rows = disputed.index_select(0, piece).nonzero()[:, 0]
    own = piece[rows]
    for i, j, _ in overlaps_within(boxes[rows], dispute[own], iou_threshold, lambda: parent[own]):
        _unite(parent, own.index_select(0, i), own.index_select(0, j))
    cluster, leaders = _number(parent)
    return cluster.index_select(0, piece), len(leaders)


def _join_neighbours(boxes: Tensor, image: Tensor, threshold: float) -> Tensor:
    """Each box's root, if it joins one of the few boxes just before it."""
    boxes, image = boxes.T.contiguous().T, image.int()
    back = torch.zeros_like(image, dtype=torch.uint8)
    for gap in range(1, _LOOK_BACK + 1):
        joined = (iou(boxes[gap:], boxes[:-gap]) >= threshold) & (image[gap:] == image[:-gap])
        back[gap:] = torch.maximum(back[gap:], joined.view(torch.uint8) * gap)
    return _compress(torch.arange(len(boxes), device=boxes.device) - back)


def _may_touch(
    boxes: Tensor, piece: Tensor, group: Tensor, threshold: float
) -> tuple[Tensor, Tensor]:
    """The pairs of pieces in a group whose hulls share enough of the smallest box of each."""
    flip = boxes.new_tensor([1, 1, -1, -1])
    least = [
        column.new_full(group.shape, torch.inf).scatter_reduce_(0, piece, column, "amin")
        for column in (*(boxes * flip).T, area(boxes))
    ]
    hulls, smallest = torch.stack(least[:4], dim=1) * flip, least[4]
    pairs = []
    for a, b, overlap in overlaps_within(hulls, group, torch.finfo(boxes.dtype).tiny):
        needed = torch.maximum(smallest[a], smallest[b]) * (threshold * 0.999)  # for rounding
        keep = intersection(hulls[a], hulls[b]) >= needed
        pairs.append((a[keep], b[keep], overlap[keep]))
    a, b, _ = join_pairs(pairs, boxes)
    return a, b


def _number(parent: Tensor) -> tuple[Tensor, Tensor]:
    """Each row's tree, numbered from 0, and each tree's root. Rows point straight at roots."""
    is_root = parent == torch.arange(len(parent), device=parent.device)
    return is_root.cumsum(0).index_select(0, parent) - 1, is_root.nonzero()[:, 0]


def _unite(parent: Tensor, i: Tensor, j: Tensor) -> None:
    """Join the trees of all pairs at once, by hanging higher roots on lower ones."""
    while True:
        i, j = parent.index_select(0, i), parent.index_select(0, j)
        apart = (i != j).nonzero()[:, 0]
        if len(apart) == 0:
            return
        i, j = i.index_select(0, apart), j.index_select(0, apart)
        parent.scatter_reduce_(0, torch.maximum(i, j), torch.minimum(i, j), "amin")
        _compress(parent)


def _compress(parent: Tensor) -> Tensor:
    """Point every row straight at its root, in place. Each jump halves the paths."""
    while not torch.equal(jumped := parent.index_select(0, parent), parent):
        parent.copy_(jumped)
    return parent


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
