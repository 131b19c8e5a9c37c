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
from yolov8_uq.ops.groups import pack
from yolov8_uq.ops.overlaps import Pairs, join_pairs, overlaps_between, overlaps_within
from yolov8_uq.structures import Samples
from yolov8_uq.tuning import tuning
from yolov8_uq.uncertainty.bayesod import merge_anchors
from yolov8_uq.uncertainty.suppression import Merge

# Boxes with different labels are one object only if they all but coincide, so that a rider
# does not join the motorcycle.
OTHER_LABEL_IOU = 0.7
_FEW_LINKS = 2**13


def union_find(samples: Samples, group: Tensor, iou_threshold: float) -> Tensor:
    """The thesis's rule. It chains neighbours, and may take several boxes from one sample."""
    return cluster_boxes(samples.boxes, group, iou_threshold)


def matching(samples: Samples, group: Tensor, iou_threshold: float) -> Tensor:
    """The strongest free box leads a cluster and takes its best match from each other sample.

    All boxes that no stronger free box overlaps lead in the same round, so a few rounds serve
    any number of images. Links are masked, as removing them would wait for a GPU.
    """
    links, count = Links(samples, group, iou_threshold), samples.count
    row = torch.arange(len(samples) + 1, device=group.device)
    leader, spare = row.clone(), row[-1]  # Masked links point to the spare row.
    free = row < spare
    while len(links.strong):
        strong, weak, sample = links.strong, links.weak, samples.sample.take(links.weak)
        affinity, owner, owners = links.affinity.view(torch.int32).long() << 32, strong, len(row)
        leads = free.index_fill(0, weak, False)
        offered = leads.take(strong)
        if not links.all:  # A slot for each sample of every box, leader or not, would be quadratic.
            owner, owners = (leads.cumsum(0) * leads).take(strong), int(leads.sum()) + 1
        contests = (
            (weak, row.new_zeros(len(row)), affinity - links.place.take(strong)),
            (owner * count + sample, row.new_zeros(owners * count), affinity - weak),
        )
        for number in range(tuning(group.device).rounds if links.all else 1):
            if number:
                leads = free.index_fill(0, weak.where(free.take(strong), spare), False)
                offered = leads.take(strong) & free.take(weak)
            for key, zeros, merit in contests:
                offered = merit == zeros.scatter_reduce(0, key, merit * offered, "amax").take(key)
            taken = weak.where(offered, spare)
            leader.scatter_(0, taken, strong)
            free = (free ^ leads).index_fill_(0, taken, False)
        links.restrict(free[:-1])
    return (leader == row).cumsum(0)[leader[:-1]] - 1


class Links:
    """Pairs that could be one object: the `strong` box, the `weak`, and their `affinity`.

    All pairs would be quadratic in the samples, and one link is enough to show that a box does not
    lead. So a large input is linked within bands of two samples, the winners within bands of four,
    and so on. Only the last winners are linked with all boxes.
    """

    def __init__(self, samples: Samples, group: Tensor, threshold: float) -> None:
        self.samples, self.group, self.threshold = samples, group, threshold
        row = torch.arange(len(samples), device=group.device)
        self.place = row.scatter(0, pack(group, samples.boxes[:, 0]).argsort(stable=True), row)
        """[N] from left to right. The box on the left wins a tie."""
        self._strength = (pack(group * 0, samples.scores) << 32) - self.place
        self._complete = torch.zeros_like(group, dtype=torch.bool)  # all its links are listed
        self.strong, self.weak, self.affinity = join_pairs([], samples.scores)
        self.all = len(samples) * samples.count <= tuning(group.device).box_pairs
        if self.all:
            self._add(overlaps_within(samples.boxes, group, threshold), row, row)
        else:
            self._rank = group.unique(return_inverse=True)[1]
            self._search(~self._complete)

    def restrict(self, free: Tensor) -> None:
        """Keep to the links between `free` boxes."""
        rest = (free.take(self.strong) & free.take(self.weak)).nonzero()[:, 0]
        columns = self.strong, self.weak, self.affinity
        self.strong, self.weak, self.affinity = (c.index_select(0, rest) for c in columns)
        if not self.all:
            self._search(free)

    def _search(self, free: Tensor) -> None:
        """List all links of the free boxes that lead, and at least one to each other free box."""
        boxes, group, sample, band = self.samples.boxes, self.group, self.samples.sample, 1
        rows, rest, count = self._winners(free), free.nonzero()[:, 0], self.samples.count
        while band < count and len(rows) * count > max(2 * len(rest), _FEW_LINKS):
            band *= 2
            bands = self._rank[rows] * count + sample[rows] // band
            self._add(overlaps_within(boxes[rows], bands, self.threshold), rows, rows)
            rows = self._winners(free)
        pairs = overlaps_between(boxes[rows], boxes[rest], group[rows], group[rest], self.threshold)
        self._add(pairs, rows, rest)
        self._complete[rows] = True

    def _winners(self, free: Tensor) -> Tensor:
        return (free & ~self._complete).index_fill_(0, self.weak, False).nonzero()[:, 0]

    def _add(self, pairs: Pairs, i_rows: Tensor, j_rows: Tensor) -> None:
        links: list[tuple[Tensor, ...]] = [(self.strong, self.weak, self.affinity)]
        for i, j, overlap in pairs:
            i, j = i_rows.index_select(0, i), j_rows.index_select(0, j)
            (sample_i, sample_j), (label_i, label_j), (strength_i, strength_j) = (
                (column.index_select(0, i), column.index_select(0, j))
                for column in (self.samples.sample, self.samples.labels, self._strength)
            )
            same_label = label_i == label_j
            possible = (sample_i != sample_j) & (same_label | (overlap >= OTHER_LABEL_IOU))
            keep, first = possible.nonzero()[:, 0], strength_i > strength_j
            columns = i.where(first, j), j.where(first, i), overlap + same_label
            links.append(tuple(column.index_select(0, keep) for column in columns))
        self.strong, self.weak, self.affinity = join_pairs(links, self.affinity)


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
