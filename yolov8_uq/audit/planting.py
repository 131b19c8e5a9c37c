"""The kinds of label error, and copies of the labels with such errors in known places."""

from dataclasses import replace

import torch
from torch import Tensor

from yolov8_uq.ops.boxes import clip, edge_sides, iou, sides
from yolov8_uq.structures import Truth

KINDS = ("none", "wrong_class", "misplaced", "spurious", "missing")
NONE, WRONG_CLASS, MISPLACED, SPURIOUS, MISSING = range(len(KINDS))
_FRACTION_OF_EACH, _EDGE_SIGMA, _MISPLACED_IOU, _TRIES = 0.05, 0.2, (0.35, 0.72), 8


def plant(truth: Truth, sizes: Tensor, classes: Tensor) -> tuple[Truth, Tensor, Truth]:
    """The spoiled labels, the kind of error of each, and the labels that were taken out."""
    kind = (torch.rand(len(truth)) / _FRACTION_OF_EACH).long() + 1
    kind = kind.where((kind < len(KINDS)) & ~truth.crowd, NONE)
    size, boxes = sizes[truth.image], truth.boxes
    step = torch.randint(1, max(len(classes), 2), kind.shape)
    other = classes[(torch.searchsorted(classes, truth.labels) + step) % len(classes)]
    moved = clip(boxes + torch.randn(_TRIES, *boxes.shape) * _EDGE_SIGMA * edge_sides(boxes), size)
    overlap = iou(moved, boxes)
    fits, first = (overlap == overlap.clamp(*_MISPLACED_IOU)).max(0)
    kind[(kind == WRONG_CLASS) & (other == truth.labels) | (kind == MISPLACED) & ~fits] = NONE
    boxes = moved[first, torch.arange(len(kind))].where((kind == MISPLACED)[:, None], boxes)
    spoiled = replace(truth, boxes=boxes, labels=other.where(kind == WRONG_CLASS, truth.labels))

    # A spurious box has the class and size of an object of its own image, or of any image.
    own, kept = (kind == SPURIOUS).nonzero()[:, 0], kind != MISSING
    like = own.where(torch.rand(len(own)) < 0.5, own[torch.randperm(len(own))])
    shape = sides(boxes[like]).minimum(size[own])
    start = torch.rand(len(own), 2) * (size[own] - shape)
    added = replace(truth[like], image=truth.image[own], boxes=torch.hstack([start, start + shape]))
    kinds = torch.cat([kind.where(kind != SPURIOUS, NONE)[kept], kind[own]])
    return Truth.cat([spoiled[kept], added]), kinds, truth[~kept]
