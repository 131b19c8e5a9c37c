"""The kinds of label error, and copies of the labels with such errors in known places."""

from dataclasses import replace

import torch
from torch import Tensor

from yolov8_uq.data.dataset import Dataset
from yolov8_uq.ops.boxes import clip, edge_sides, iou, sides
from yolov8_uq.structures import Truth

KINDS = ("none", "wrong_class", "misplaced", "spurious", "missing")
NONE, WRONG_CLASS, MISPLACED, SPURIOUS, MISSING = range(len(KINDS))
_FRACTION_OF_EACH, _SUBTLE_FRACTION, _EDGE_SIGMA, _MISPLACED_IOU = 0.05, 0.15, 0.2, (0.35, 0.72)


def plant(data: Dataset, rival: Tensor) -> tuple[Truth, Tensor, Truth]:
    """The spoiled labels, the kind of error of each, and the labels that were taken out."""
    truth, count, classes = data.truth, len(data.truth), data.labelled_classes().nonzero()[:, 0]
    kind, size = (torch.rand(count) / _FRACTION_OF_EACH).long() + 1, data.sizes[truth.image]
    kind = kind.where((kind < len(KINDS)) & ~truth.crowd, NONE)
    # A subtle error takes the `rival` class that the detector sees there, or moves only one edge.
    subtle, one_edge = torch.rand(count) < _SUBTLE_FRACTION, torch.eye(4)[torch.randint(4, [count])]
    other = rival.where(subtle & (rival >= 0), classes[torch.randint(len(classes), [count])])
    sigma = _EDGE_SIGMA * edge_sides(truth.boxes) * (3 * one_edge).where(subtle[:, None], 1)
    moved = clip(torch.normal(truth.boxes, sigma), size)
    fits = (overlap := iou(moved, truth.boxes)) == overlap.clamp(*_MISPLACED_IOU)
    kind[(kind == WRONG_CLASS) & (other == truth.labels) | (kind == MISPLACED) & ~fits] = NONE
    boxes = moved.where((kind == MISPLACED)[:, None], truth.boxes)
    spoiled = replace(truth, boxes=boxes, labels=other.where(kind == WRONG_CLASS, truth.labels))
    # A spurious box has the class and size of an object of its own image, or of any image.
    own, kept = (kind == SPURIOUS).nonzero()[:, 0], kind != MISSING
    like = own.where(torch.rand(len(own)) < 0.5, own[torch.randperm(len(own))])
    shape = sides(boxes[like]).minimum(size[own])
    start = torch.rand(len(own), 2) * (size[own] - shape)
    added = replace(truth[like], image=truth.image[own], boxes=torch.hstack([start, start + shape]))
    kinds = torch.cat([kind.where(kind != SPURIOUS, NONE)[kept], kind[own]])
    return Truth.cat([spoiled[kept], added]), kinds, truth[~kept]
