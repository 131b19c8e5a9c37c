"""Fusion rules: which boxes of different samples are one object.

To add one, write a function like these and list it in `RULES`. It never joins boxes of different
`group`s, and numbers its clusters from 0 without gaps.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Literal, NamedTuple

import torch
from torch import Tensor

from yolov8_uq.errors import require
from yolov8_uq.ops.boxes import Coordinates
from yolov8_uq.ops.clustering import cluster_boxes
from yolov8_uq.ops.groups import top_within
from yolov8_uq.ops.overlaps import join_pairs, overlaps_within
from yolov8_uq.structures import Samples
from yolov8_uq.uncertainty.bayesod import merge_anchors
from yolov8_uq.uncertainty.suppression import Merge

# Boxes with different labels are one object only if they all but coincide, so that a rider
# does not join the motorcycle.
OTHER_LABEL_IOU = 0.7


def union_find(samples: Samples, group: Tensor, iou_threshold: float) -> Tensor:
    """The thesis's rule. It chains neighbours, and may take several boxes from one sample."""
    return cluster_boxes(samples.boxes, group, iou_threshold)


def matching(samples: Samples, group: Tensor, iou_threshold: float) -> Tensor:
    """The strongest free box leads a cluster and takes its best match from each other sample.

    All boxes that no stronger free box overlaps lead in the same round, so a few rounds serve
    any number of images.
    """
    strong, weak, affinity = links(samples, group, iou_threshold)
    row = torch.arange(len(samples), device=group.device)
    leader = row.clone()
    while len(strong):
        free = torch.ones_like(row, dtype=torch.bool)
        leads = free.index_fill(0, weak, False)
        offers = leads[strong].nonzero()[:, 0]
        offers = offers[top_within(weak[offers], affinity[offers], 1)]
        slot = strong[offers] * samples.count + samples.sample[weak[offers]]
        offers = offers[top_within(slot, affinity[offers], 1)]
        leader[weak[offers]] = strong[offers]

        free = (~leads).index_fill_(0, weak[offers], False)
        rest = (free[strong] & free[weak]).nonzero()[:, 0]
        strong, weak, affinity = strong[rest], weak[rest], affinity[rest]
    return (leader == row).cumsum(0)[leader] - 1


def links(samples: Samples, group: Tensor, threshold: float) -> tuple[Tensor, ...]:
    """All pairs that could be one object: the stronger box, the weaker, and how well they fit."""
    links = []
    for i, j, overlap in overlaps_within(samples.boxes, group, threshold):
        (sample_i, sample_j), (label_i, label_j), (score_i, score_j) = (
            (column.index_select(0, i), column.index_select(0, j))
            for column in (samples.sample, samples.labels, samples.scores)
        )
        same_label = label_i == label_j
        possible = (sample_i != sample_j) & (same_label | (overlap >= OTHER_LABEL_IOU))
        keep, first = possible.nonzero()[:, 0], score_i >= score_j
        columns = i.where(first, j), j.where(first, i), overlap + same_label
        links.append(tuple(column.index_select(0, keep) for column in columns))
    return join_pairs(links, samples.scores)


class Rule(NamedTuple):
    cluster: Callable[[Samples, Tensor, float], Tensor]
    merge: Merge | None = None
    """What to learn, within each sample, from the anchors that NMS discards."""


RULES = {
    "matching": Rule(matching),
    "union_find": Rule(union_find),
    "bayesod": Rule(matching, merge_anchors),
}


@dataclass(frozen=True)
class FusionConfig:
    rule: str = "matching"
    """Which boxes are one object: matching, bayesod, or the thesis's union_find."""
    iou: float = 0.5
    """The least overlap of two boxes of one object."""
    consensus: float = 0.5
    """The least fraction of samples that must have seen an object."""
    absent: Literal["zero", "ignored"] = "zero"
    """Whether a sample that missed the object counts as score 0, or is left out of the mean."""
    entropy: Literal["bernoulli", "softmax"] = "bernoulli"
    """Class uncertainty from the sigmoids that were trained, or from the thesis's softmax."""
    aleatoric_coordinates: Coordinates = "edges"
    """Which four variances aleatoric_box is the mean of."""

    def __post_init__(self) -> None:
        require(self.rule in RULES, f"fusion.rule must be one of {list(RULES)}: {self.rule!r}")
        require(0 < self.iou <= 1, "fusion.iou must be above 0 and at most 1")
        require(0 <= self.consensus <= 1, "fusion.consensus must lie from 0 to 1")

    def sample_threshold(self, confidence: float) -> float:
        """The score above which a sample has seen an object.

        Where a miss counts as 0, samples report down to half the confidence threshold.
        Otherwise scores of 0.26 and 0.24 would average to 0.13.
        """
        return confidence / 2 if self.absent == "zero" else confidence


THESIS_FUSION = FusionConfig(
    "union_find", absent="ignored", entropy="softmax", aleatoric_coordinates="xywh"
)
