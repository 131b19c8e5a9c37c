"""Fusion rules: which boxes of different samples are one object.

To add one, write a function like these and list it in `RULES`. It never joins boxes of different
`group`s, and numbers its clusters from 0 without gaps.
"""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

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
