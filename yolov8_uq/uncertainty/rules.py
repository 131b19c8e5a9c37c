"""Fusion rules: which boxes of different samples are one object.

To add one, write a function like these and list it in `RULES`. A rule never joins boxes of
different `group`s, and numbers its clusters from 0 without gaps.
"""

from collections.abc import Callable

import torch
from torch import Tensor

from yolov8_uq.structures import Samples
from yolov8_uq.uncertainty.clustering import cluster_boxes
from yolov8_uq.uncertainty.overlaps import join_pairs, overlapping_pairs, sweep_order
from yolov8_uq.uncertainty.segments import top_within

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
        seat = strong[offers] * samples.count + samples.sample[weak[offers]]
        offers = offers[top_within(seat, affinity[offers], 1)]
        leader[weak[offers]] = strong[offers]

        free = (~leads).index_fill_(0, weak[offers], False)
        rest = (free[strong] & free[weak]).nonzero()[:, 0]
        strong, weak, affinity = strong[rest], weak[rest], affinity[rest]
    return (leader == row).cumsum(0)[leader] - 1


def links(samples: Samples, group: Tensor, threshold: float) -> tuple[Tensor, ...]:
    """All pairs that could be one object: the stronger box, the weaker, and how well they fit."""
    order, stop = sweep_order(samples.boxes, group, threshold)
    start = torch.arange(1, len(order) + 1, device=order.device)
    links = []
    for i, j, overlap in overlapping_pairs(samples.boxes[order], start, stop, threshold):
        i, j = order[i], order[j]
        same_label = samples.labels[i] == samples.labels[j]
        keep = (samples.sample[i] != samples.sample[j]) & (
            same_label | (overlap >= OTHER_LABEL_IOU)
        )
        i, j, affinity = i[keep], j[keep], (overlap + same_label)[keep]
        first = samples.scores[i] >= samples.scores[j]
        links.append((i.where(first, j), j.where(first, i), affinity))
    return join_pairs(links, samples.scores)


RULES: dict[str, Callable[[Samples, Tensor, float], Tensor]] = {
    "matching": matching,
    "union_find": union_find,
}
