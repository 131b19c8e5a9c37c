"""COCO's mAP under the bootstrap. Running the evaluator on each resample would take hours."""

import numpy as np
import torch
from torch import Tensor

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
    found = found[top_within(found.image * classes + found.labels, found.scores, cap)]
    found = found[sort_within(found.labels, found.scores)]
    matcher = Matcher(found, truth, _IOU_THRESHOLDS[0])
    matches = [matcher.at(threshold) for threshold in _IOU_THRESHOLDS]
    correct = torch.stack([m.correct for m in matches], dim=1)
    ignored = torch.stack([m.ignored for m in matches], dim=1)
    objects = truth[~truth.crowd]

    sizes = found.labels.bincount(minlength=classes).tolist()
    by_class = zip(
        found.image.split(sizes), correct.split(sizes), ignored.split(sizes), strict=True
    )
    precision = torch.stack(
        [
            _class_precision(objects.image[objects.labels == label], *rows, bootstrap)
            for label, rows in enumerate(by_class)
        ]
    ).nanmean(0)
    return {"map": precision.mean(1), "map50": precision[:, 0]}


def _class_precision(
    object_image: Tensor, image: Tensor, correct: Tensor, ignored: Tensor, bootstrap: Bootstrap
) -> Tensor:
    """[1 + resamples, thresholds] the average precision of one class's ranked detections."""
    # Most detections are wrong at every threshold; only their count between the others matters.
    marks = (correct | ignored).any(1).nonzero()[:, 0]
    stretch, parts = torch.searchsorted(marks, torch.arange(len(image))), []
    outcomes = list(zip(correct[marks].T, ignored[marks].T, strict=True))
    for block in bootstrap.blocks(len(marks)):
        ranked = block.totals_by(stretch, len(marks) + 1, image, torch.ones(len(image)))
        ranked, weights = ranked.contiguous().cumsum(1), block.row_weights(image[marks])
        objects = block.total(object_image)[:, None]
        areas = [_area_under_curve(objects, ranked, weights, *outcome) for outcome in outcomes]
        parts.append(torch.stack(areas, dim=1).masked_fill(objects == 0, torch.nan))
    return torch.cat(parts)


def _area_under_curve(
    objects: Tensor, ranked: Tensor, weights: Tensor, hit: Tensor, skip: Tensor
) -> Tensor:
    """Each resample's mean precision at COCO's recalls. `ranked` counts detections up to a mark."""
    at = hit.nonzero()[:, 0].expand(len(objects), -1)
    hits, judged = weights.gather(1, at).cumsum(1), ranked.gather(1, at)
    if skip.any():
        judged -= (weights * skip).cumsum(1).gather(1, at)
    best_from_here = (hits / judged.clamp(min=1)).flip(1).cummax(1).values.flip(1)
    reached = torch.searchsorted(hits / objects.clamp(min=1), _RECALLS.repeat(len(objects), 1))
    return torch.nn.functional.pad(best_from_here, (0, 1)).gather(1, reached).mean(1)
