"""Non-maximum suppression of every sample of every image, bounded by counts and never by time."""

from collections.abc import Callable
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from yolov8_uq.ops.groups import position_within, top_within
from yolov8_uq.ops.overlaps import join_pairs, overlaps_within
from yolov8_uq.structures import Samples

MAX_CANDIDATES = 30_000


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
    max_boxes: int,
    multi_label: bool = False,
    merge: Merge | None = None,
) -> Samples:
    """Keep the best boxes of each class. With `multi_label`, a box stands for all its classes."""
    if multi_label:
        row, labels = (candidates.class_probs > min_score).nonzero(as_tuple=True)
    else:
        row = (candidates.scores > min_score).nonzero()[:, 0]
        labels = candidates.labels[row]
    scores = candidates.class_probs[row, labels]
    view = (candidates.image * candidates.count + candidates.sample)[row]
    best = top_within(view, scores, MAX_CANDIDATES)
    row, labels, scores, view = (column[best] for column in (row, labels, scores, view))

    group = view * candidates.class_probs.shape[1] + labels
    i, j, overlap = join_pairs(overlaps_within(candidates.boxes[row], group, iou_threshold), scores)
    above = overlap > iou_threshold
    keep = _survivors(i.minimum(j)[above], i.maximum(j)[above], len(row))
    keep = keep[position_within(view[keep]) < max_boxes]
    kept = replace(candidates[row[keep]], labels=labels[keep], scores=scores[keep])
    if multi_label and not merge:
        return kept

    place = torch.full_like(row, -1).index_put_((keep,), torch.arange(len(keep), device=row.device))
    box, voter = place[torch.cat([keep, i, j])], torch.cat([keep, j, i])
    box, voter = box[box >= 0], voter[box >= 0]
    votes = Votes(candidates, row[voter], box, scores[voter])
    kept = _anchor_agreement(kept, votes)
    return merge(kept, votes) if merge else kept


def _survivors(strong: Tensor, weak: Tensor, count: int) -> Tensor:
    """The rows, ascending, that greedy NMS keeps, given all pairs in which one could suppress.

    A box that no living box threatens is safe, and all of those act in the same round.
    """
    alive = torch.ones(count, dtype=torch.bool, device=strong.device)
    while len(strong):
        safe = torch.ones_like(alive).index_fill_(0, weak, False)
        alive.index_fill_(0, weak[safe.index_select(0, strong)], False)
        rest = (alive.index_select(0, strong) & alive.index_select(0, weak)).nonzero()[:, 0]
        strong, weak = strong.index_select(0, rest), weak.index_select(0, rest)
    return alive.nonzero()[:, 0]


def _anchor_agreement(kept: Samples, votes: Votes) -> Samples:
    """Record how closely and confidently the anchors that each box suppresses agree with it."""
    distance = (votes.anchors.boxes[votes.anchor] - kept.boxes[votes.box]).abs()
    score_sum = votes.total(votes.score, len(kept))
    return replace(
        kept,
        anchor_spread=votes.total(votes.score[:, None] * distance, len(kept)) / score_sum[:, None],
        anchor_score=score_sum / votes.box.bincount(minlength=len(kept)),
    )
