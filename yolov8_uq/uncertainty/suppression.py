"""Non-maximum suppression of every sample of every image."""

from collections.abc import Callable
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from yolov8_uq.ops.groups import position_within, sort_within, top_within
from yolov8_uq.ops.nms import nms
from yolov8_uq.structures import Samples

_CANDIDATES_PER_BOX = 100  # With a cap of 300 boxes, this is Ultralytics' 30,000.


@dataclass(frozen=True, eq=False)
class Votes:
    """The anchors that agree with each kept box: its own, and those of its class it overlaps."""

    anchors: Samples
    anchor: Tensor  # [votes] row of `anchors`
    box: Tensor  # [votes] row of the kept boxes
    score: Tensor  # [votes] the anchor's, for the box's label

    def total(self, values: Tensor, boxes: int) -> Tensor:
        """The sum of one value for each vote, by box."""
        return values.new_zeros(boxes, *values.shape[1:]).index_add_(0, self.box, values)


Merge = Callable[[Samples, Votes], Samples]
"""Revises the kept boxes in the light of their votes."""


def suppress(
    candidates: Samples,
    min_score: float,
    iou_threshold: float,
    max_boxes: int | None = None,
    multi_label: bool = False,
    merge: Merge | None = None,
) -> Samples:
    """Keep the best boxes of each class. With `multi_label`, a box stands for all its classes."""
    if multi_label and "class_probs" in candidates.optional:
        row, labels = (candidates.class_probs > min_score).nonzero(as_tuple=True)
        scores = candidates.class_probs[row, labels]
    else:
        row = (candidates.scores > min_score).nonzero()[:, 0]
        labels, scores = candidates.labels[row], candidates.scores[row]
    view = (candidates.image * candidates.count + candidates.sample)[row]
    if multi_label and max_boxes:
        best = top_within(view, scores, max(max_boxes, 300) * _CANDIDATES_PER_BOX)
    else:
        best = sort_within(view, scores)
    row, labels, scores, view = (column[best] for column in (row, labels, scores, view))

    keep, i, j = nms(candidates.boxes[row], view * candidates.class_count + labels, iou_threshold)
    if max_boxes:
        keep = keep[position_within(view[keep]) < max_boxes]
    kept = replace(candidates[row[keep]], labels=labels[keep], scores=scores[keep])
    if multi_label and not merge:
        return kept

    place = torch.full_like(row, -1).index_put_((keep,), torch.arange(len(keep), device=row.device))
    box, voter = place[torch.cat([keep, i, j])], torch.cat([keep, j, i])
    counted = (box >= 0).nonzero()[:, 0]
    box, voter = box[counted], voter[counted]
    votes = Votes(candidates, row[voter], box, scores[voter])
    kept = _anchor_agreement(kept, votes)
    return merge(kept, votes) if merge else kept


def _anchor_agreement(kept: Samples, votes: Votes) -> Samples:
    """Record how closely and confidently the anchors that each box suppresses agree with it."""
    distance = (votes.anchors.boxes[votes.anchor] - kept.boxes[votes.box]).abs()
    score_sum = votes.total(votes.score, len(kept))
    return kept.with_fields(
        anchor_spread=votes.total(votes.score[:, None] * distance, len(kept)) / score_sum[:, None],
        anchor_score=score_sum / votes.total(torch.ones_like(votes.score), len(kept)),
    )
