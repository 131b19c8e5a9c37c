"""The kinds of label error, and copies of the labels with such errors in known places."""

from dataclasses import replace

import torch
from torch import Tensor

from yolov8_uq.data.dataset import Dataset
from yolov8_uq.ops.boxes import clip, edge_sides, iou, sides
from yolov8_uq.structures import Truth

KINDS = ("none", "wrong_class", "misplaced", "spurious", "spurious", "missing")
NONE, WRONG_CLASS, MISPLACED, SPURIOUS, DUPLICATE, MISSING = range(len(KINDS))
_FRACTION_OF_EACH = 0.05
_SUBTLE_FRACTION = 0.15  # of the wrong classes and the misplaced boxes
_EDGE_SIGMA, _DUPLICATE_SIGMA = 0.2, 0.05  # as fractions of the side
_MISPLACED_IOU = (0.35, 0.72)


def plant(data: Dataset, rival: Tensor) -> tuple[Truth, Tensor, Truth]:
    """The spoiled labels, the kind of error of each, and the labels that were taken out.

    A subtle error takes the `rival` class that the detector sees at a label, or moves one edge.
    """
    truth, count, size = data.truth, len(data.truth), data.sizes[data.truth.image]
    kind = (torch.rand(count) / _FRACTION_OF_EACH).long() + 1
    kind = kind.where((kind < len(KINDS)) & ~truth.crowd, NONE)
    subtle = torch.rand(count) < _SUBTLE_FRACTION

    classes = data.labelled_classes().nonzero()[:, 0]
    other = rival.where(subtle & (rival >= 0), classes[torch.randint(len(classes), [count])])
    kind[(kind == WRONG_CLASS) & (other == truth.labels)] = NONE

    one_edge = 3 * torch.eye(4)[torch.randint(4, [count])]
    moved = _jittered(truth.boxes, _EDGE_SIGMA * one_edge.where(subtle[:, None], 1), size)
    overlap = iou(moved, truth.boxes)
    kind[(kind == MISPLACED) & (overlap != overlap.clamp(*_MISPLACED_IOU))] = NONE

    boxes = moved.where((kind == MISPLACED)[:, None], truth.boxes)
    spoiled = replace(truth, boxes=boxes, labels=other.where(kind == WRONG_CLASS, truth.labels))
    kept, stray, twice = kind != MISSING, kind == SPURIOUS, kind == DUPLICATE
    twins = replace(truth, boxes=_jittered(truth.boxes, _DUPLICATE_SIGMA, size))[twice]
    labels = Truth.cat([spoiled[kept], _scattered(truth[stray], size[stray]), twins])
    kinds = torch.cat([kind.where(~stray & ~twice, NONE)[kept], kind[stray], kind[twice]])
    return labels, kinds, truth[~kept]


def _jittered(boxes: Tensor, sigma: Tensor | float, size: Tensor) -> Tensor:
    return clip(torch.normal(boxes, sigma * edge_sides(boxes)), size)


def _scattered(labels: Truth, size: Tensor) -> Truth:
    """For each label, a box anywhere in its image, with its class and size or with another's."""
    own = torch.arange(len(labels))
    like = labels[own.where(torch.rand(len(own)) < 0.5, torch.randperm(len(own)))]
    shape = sides(like.boxes).minimum(size)
    start = torch.rand(len(own), 2) * (size - shape)
    return replace(like, image=labels.image, boxes=torch.hstack([start, start + shape]))
