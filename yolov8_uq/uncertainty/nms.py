"""Non-maximum suppression of every sample of every image, bounded by counts and never by time."""

from dataclasses import replace

import torch
from torch import Tensor
from torchvision.ops import nms

from yolov8_uq.structures import Samples
from yolov8_uq.uncertainty.overlaps import overlaps_between
from yolov8_uq.uncertainty.segments import top_within

MAX_CANDIDATES = 30_000
# Torchvision's NMS is quadratic, so it is given whole classes in runs of about this many boxes.
_RUN = {"cpu": 128, "cuda": 8192}


def suppress(
    candidates: Samples,
    min_score: float,
    iou_threshold: float,
    max_boxes: int,
    multi_label: bool = False,
) -> Samples:
    """Keep the best boxes of each class. With `multi_label`, a box stands for all its classes."""
    if multi_label:
        row, labels = (candidates.class_probs > min_score).nonzero(as_tuple=True)
    else:
        row = (candidates.scores > min_score).nonzero()[:, 0]
        labels = candidates.labels[row]
    scores = candidates.class_probs[row, labels]
    view = (candidates.image * candidates.count + candidates.sample)[row]

    keep = top_within(view, scores, MAX_CANDIDATES)
    group = view[keep] * candidates.class_probs.shape[1] + labels[keep]
    keep = keep[_survivors(candidates.boxes[row[keep]], group, iou_threshold)]
    keep = keep[top_within(view[keep], scores[keep], max_boxes)]
    kept = replace(candidates[row[keep]], labels=labels[keep], scores=scores[keep])
    return kept if multi_label else _poll(kept, candidates[row], iou_threshold)


def _poll(kept: Samples, candidates: Samples, iou_threshold: float) -> Samples:
    """Record how closely and confidently the anchors that each box suppresses agree with it."""
    classes = kept.class_probs.shape[1]
    own, other = ((x.image * x.count + x.sample) * classes + x.labels for x in (kept, candidates))
    votes, score_sum = torch.zeros_like(kept.scores), torch.zeros_like(kept.scores)
    spread_sum = torch.zeros_like(kept.boxes)
    for box, voter, _ in overlaps_between(kept.boxes, candidates.boxes, own, other, iou_threshold):
        score = candidates.scores[voter]
        distance = (candidates.boxes[voter] - kept.boxes[box]).abs()
        votes.index_add_(0, box, torch.ones_like(score))
        score_sum.index_add_(0, box, score)
        spread_sum.index_add_(0, box, score[:, None] * distance)
    return replace(
        kept,
        anchor_spread=(spread_sum / score_sum[:, None]).nan_to_num(0),
        anchor_score=(score_sum / votes).where(votes > 0, kept.scores),
    )


def _survivors(boxes: Tensor, group: Tensor, iou_threshold: float) -> Tensor:
    """The rows, ascending, that survive NMS within their group, where earlier rows are better."""
    if len(boxes) == 0:
        return group
    group, order = group.sort(stable=True)
    _, dense, sizes = group.unique_consecutive(return_inverse=True, return_counts=True)
    # Moving the groups apart keeps them from meeting; float64 makes the move exact.
    span = (boxes.max() - boxes.min()).ceil() + 1
    apart = boxes[order].double() + dense[:, None] * span.double()
    priority = -torch.arange(len(boxes), dtype=torch.float64, device=boxes.device)

    run = ((sizes.cumsum(0) - sizes) // _RUN[boxes.device.type])[dense]
    lengths = run.unique_consecutive(return_counts=True)[1].tolist()
    runs = zip(*(t.split(lengths) for t in (order, apart, priority)), strict=True)
    kept = [rows[nms(run_boxes, rank, iou_threshold)] for rows, run_boxes, rank in runs]
    return torch.cat(kept).sort().values
