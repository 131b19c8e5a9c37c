"""COCO's mAP under the bootstrap. Running the evaluator on each resample would take hours."""

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import pad

from yolov8_uq.hardware import on_all_cores
from yolov8_uq.metrics.bootstrap import Bootstrap, Estimate
from yolov8_uq.metrics.coco_map import Caps
from yolov8_uq.ops.groups import sort_within, top_within
from yolov8_uq.ops.matching import Matcher
from yolov8_uq.structures import Boxes, Truth

_IOU_THRESHOLDS = np.linspace(0.5, 0.95, 10).tolist()
_RECALLS = torch.from_numpy(np.linspace(0, 1, 101))


def resampled_map(
    found: Boxes, truth: Truth, classes: int, bootstrap: Bootstrap
) -> dict[str, Estimate]:
    cap = Caps.of(truth).per_class
    rows = top_within(found.image * classes + found.labels, found.scores, cap)
    found = found[rows[sort_within(found.labels[rows], found.scores[rows])]]
    matches = on_all_cores(Matcher(found, truth, _IOU_THRESHOLDS[0]).at, _IOU_THRESHOLDS)
    correct = torch.stack([m.correct for m in matches])
    ignored = torch.stack([m.ignored for m in matches])
    objects = truth[~truth.crowd]
    starts = torch.searchsorted(found.labels, torch.arange(classes + 1)).tolist()
    precision = torch.full((classes, len(bootstrap.weights), len(matches)), torch.nan).double()

    def fill(task: tuple[int, slice]) -> None:
        label, block = task
        own = slice(starts[label], starts[label + 1])
        object_image = objects.image[objects.labels == label]
        precision[label, block] = _class_precision(
            object_image, found.image[own], correct[:, own], ignored[:, own], bootstrap, block
        )

    labels, sizes = (column.tolist() for column in truth.labels.unique(return_counts=True))
    blocks = map(bootstrap.blocks, sizes)
    on_all_cores(fill, [(n, block) for n, own in zip(labels, blocks, strict=True) for block in own])
    mean = precision.nanmean(0)
    return {"map": mean.mean(1), "map50": mean[:, 0]}


def _class_precision(
    object_image: Tensor,
    image: Tensor,
    correct: Tensor,
    ignored: Tensor,
    bootstrap: Bootstrap,
    block: slice,
) -> Tensor:
    """[block, thresholds] the average precision of one class's ranked detections."""
    # Most detections are wrong at every threshold; only their count between the others matters.
    marks = (correct | ignored).any(0).nonzero()[:, 0]
    ranked = bootstrap.counts(image, pad(marks + 1, (1, 0)), block).cumsum(1)
    weights = bootstrap.row_weights(image[marks], block)
    objects = bootstrap.counts(object_image, marks.new_zeros(1), block)
    # For each resample and number of hits, how many of COCO's recalls are reached.
    distinct, which = objects.clamp(min=1).unique(return_inverse=True)
    recalls = torch.arange(distinct[-1] + 1) / distinct[:, None]
    reached = torch.bucketize(recalls, _RECALLS, right=True).double()[which[:, 0]]
    areas = []
    for hit, skip in zip(correct[:, marks], ignored[:, marks], strict=True):
        at = hit.nonzero()[:, 0].expand(len(objects), -1)
        hits, judged = weights.gather(1, at).cumsum_(1), ranked.gather(1, at)
        if skip.any():
            judged -= (weights * skip).cumsum(1).gather(1, at)
        best_from_here = (hits / judged.clamp_(min=1)).flip(1).cummax(1).values.flip(1)
        steps = reached.gather(1, hits.long()).diff(prepend=objects * 0)
        areas.append(best_from_here.mul_(steps).sum(1) / len(_RECALLS))
    return torch.stack(areas, dim=1).masked_fill(objects == 0, torch.nan)
