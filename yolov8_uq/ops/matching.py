"""Which detection found which object, by COCO's rule, for all images at once."""

from dataclasses import dataclass
from typing import Protocol

import torch
from torch import Tensor

from yolov8_uq.ops.boxes import area, intersection
from yolov8_uq.ops.groups import sort_within, top_within
from yolov8_uq.ops.overlaps import join_pairs, overlaps_between
from yolov8_uq.ops.rows import Rows

CORRECT_IOU = 0.5


class _Objects(Protocol):
    def __len__(self) -> int: ...
    @property
    def image(self) -> Tensor: ...
    @property
    def boxes(self) -> Tensor: ...
    @property
    def labels(self) -> Tensor: ...


class _Detected(_Objects, Protocol):
    @property
    def scores(self) -> Tensor: ...


class _Labelled(_Objects, Protocol):
    @property
    def crowd(self) -> Tensor: ...


@dataclass(frozen=True, eq=False)
class Matches(Rows):
    """One row per detection."""

    target: Tensor  # [N] the row of the truth that it found, or -1
    iou: Tensor  # [N] with that row, or 0
    ignored: Tensor  # [N] found nothing, but lies in a crowd of its class

    @property
    def correct(self) -> Tensor:
        return self.target >= 0


class Matcher:
    """By falling score, each detection takes the free object of its class that it overlaps most."""

    def __init__(self, found: _Detected, truth: _Labelled) -> None:
        self.detections, self.objects = len(found), len(truth)
        found_group, truth_group = (rows.image << 20 | rows.labels for rows in (found, truth))
        # Strong detections come first, and so do late objects, to which COCO gives ties.
        ranked, backwards = sort_within(found_group, found.scores), torch.arange(len(truth)).flip(0)
        boxes, objects = found.boxes.double(), truth.boxes.double()
        pairs = overlaps_between(
            boxes[ranked], objects[backwards], found_group[ranked], truth_group[backwards], 0
        )
        i, j, overlap = join_pairs(pairs, boxes)
        detection, target = ranked[i], backwards[j]

        crowd = truth.crowd[target]
        crowded = boxes[detection[crowd]]
        inside = (intersection(crowded, objects[target[crowd]]) / area(crowded)).nan_to_num(0)
        self.in_crowd = inside.new_full((len(found),), -1)
        self.in_crowd.scatter_reduce_(0, detection[crowd], inside, "amax")
        self.detection, self.target, self.overlap = (
            x[~crowd] for x in (detection, target, overlap)
        )

    def at(self, threshold: float) -> Matches:
        """The matches when an IoU of at least `threshold` is needed."""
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
