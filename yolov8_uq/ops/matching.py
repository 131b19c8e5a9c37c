"""Which detection found which object, by COCO's rule, for all images at once."""

from collections import defaultdict
from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np
import torch
from torch import Tensor

from yolov8_uq.ops.boxes import area, intersection
from yolov8_uq.ops.groups import sort_within, top_within
from yolov8_uq.ops.overlaps import join_pairs, overlaps_between
from yolov8_uq.ops.rows import Rows

if TYPE_CHECKING:
    from yolov8_uq.structures import Boxes, Truth

CORRECT_IOU = 0.5
_ANY_IOU = 1e-12


@dataclass(frozen=True, eq=False)
class Matches(Rows):
    """One row per detection."""

    target: Tensor  # [N] the row of the truth that it found, or -1
    iou: Tensor  # [N] with that row, or 0
    ignored: Tensor  # [N] found nothing, but lies in a crowd of its class

    @property
    def correct(self) -> Tensor:
        return self.target >= 0


def _among(values: Tensor, known: Tensor) -> Tensor:
    return torch.from_numpy(np.isin(values.numpy(), known.numpy()))  # by table, where torch sorts


class Matcher:
    """By falling score, each detection takes the free object of its class that it overlaps most.

    It keeps the pairs with an IoU of at least `min_iou`, by default all that overlap.
    """

    def __init__(self, found: "Boxes", truth: "Truth", min_iou: float = _ANY_IOU) -> None:
        self.detections, self.objects = len(found), len(truth)
        classes = 1 + max(int(rows.labels.numpy().max(initial=0)) for rows in (found, truth))
        found_group, truth_group = (rows.image * classes + rows.labels for rows in (found, truth))
        self._groups = found_group, truth_group
        # Strong detections come first, and so do late objects, to which COCO gives ties.
        rows = _among(found_group, truth_group).nonzero()[:, 0]
        self._ranked = rows[sort_within(found_group[rows], found.scores[rows])]
        self._single = (~truth.crowd).nonzero()[:, 0].flip(0)
        boxes, objects = found.boxes.double(), truth.boxes.double()

        def pairs(targets: Tensor, threshold: float) -> tuple[Tensor, Tensor, Tensor]:
            rows = self._ranked[_among(found_group[self._ranked], truth_group[targets])]
            groups = found_group[rows], truth_group[targets]
            pieces = overlaps_between(boxes[rows], objects[targets], *groups, threshold)
            i, j, overlap = join_pairs(pieces, boxes)
            order = (i * len(targets) + j).argsort()
            return rows[i[order]], targets[j[order]], overlap[order]

        self.detection, self.target, self.overlap = pairs(self._single, min_iou)
        detection, crowd, _ = pairs(truth.crowd.nonzero()[:, 0], _ANY_IOU)
        inside = intersection(boxes[detection], objects[crowd]) / area(boxes[detection])
        self.in_crowd = _among(found_group, truth_group[truth.crowd]).double() - 1
        self.in_crowd.scatter_reduce_(0, detection, inside, "amax")

    def at(self, threshold: float) -> Matches:
        """The matches when an IoU of at least `threshold` is needed."""
        if threshold == 0:
            return self._without_threshold()
        keep = self.overlap >= threshold
        detection, target, overlap = self.detection[keep], self.target[keep], self.overlap[keep]
        matched, matched_iou = torch.full((self.detections,), -1), torch.zeros(self.detections)
        taken = torch.zeros(self.objects, dtype=torch.bool)
        while len(detection):
            # A choice is final if no stronger detection could still want that object. The pairs
            # are in order of strength, so the strongest claim on an object is its first pair.
            pair = torch.arange(len(detection))
            first_claim = torch.full((self.objects,), len(pair))
            first_claim.scatter_reduce_(0, target, pair, "amin")
            choice = top_within(detection, overlap, 1)
            final = choice[first_claim[target[choice]] == choice]
            matched[detection[final]] = target[final]
            matched_iou[detection[final]] = overlap[final].float()
            taken[target[final]] = True
            rest = (matched[detection] < 0) & ~taken[target]
            detection, target, overlap = detection[rest], target[rest], overlap[rest]
        return Matches(matched, matched_iou, ignored=(self.in_crowd >= threshold) & (matched < 0))

    def _without_threshold(self) -> Matches:
        """A detection that overlaps no free object still takes one, so they must go one by one."""
        free: dict[int, dict[int, None]] = defaultdict(dict)  # ordered sets
        found_group, truth_group = (groups.tolist() for groups in self._groups)
        for target in reversed(self._single.tolist()):
            free[truth_group[target]][target] = None
        overlapping = defaultdict(list)
        columns = self.detection, self.overlap, self.target
        for detection, overlap, target in zip(*(c.tolist() for c in columns), strict=True):
            overlapping[detection].append((overlap, target))
        targets, overlaps = [-1] * self.detections, [0.0] * self.detections
        for detection in self._ranked.tolist():
            if objects := free[found_group[detection]]:
                choices = (choice for choice in overlapping[detection] if choice[1] in objects)
                overlaps[detection], target = max(choices, default=(0.0, next(reversed(objects))))
                targets[detection] = target
                del objects[target]
        matched = torch.tensor(targets, dtype=torch.long)
        return Matches(matched, torch.tensor(overlaps), (self.in_crowd >= 0) & (matched < 0))
