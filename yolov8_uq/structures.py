"""The tensors that pass between the parts of the package.

Shape letters, here and everywhere:

    B  images in a batch        A  anchors in an image      C  classes
    T  samples of an image      N  boxes                    R  DFL bins of an edge
    H  height                   W  width                    F  feature channels

Boxes are xyxy in float32 and colours are RGB. A name ends in `_px` or `_grid` (units of the
anchor's stride) where both units are near.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import accumulate, pairwise
from typing import Self, TypeVar

import torch
from torch import Tensor

from yolov8_uq.ops.rows import Rows


@dataclass(frozen=True, eq=False)
class Targets(Rows):
    """The labelled objects of several images, in image order."""

    image: Tensor  # [N] which image
    boxes: Tensor  # [N, 4] px
    labels: Tensor  # [N]

    def image_slices(self, start: int, stop: int) -> list[slice]:
        """The rows of each image from `start` up to `stop`; an image without any has none."""
        images = torch.arange(start, stop + 1, device=self.image.device)
        return [slice(*ends) for ends in pairwise(torch.searchsorted(self.image, images).tolist())]

    @classmethod
    def merge(cls, parts: Sequence[Self]) -> Self:
        """`cat`, and then into image order."""
        rows = cls.cat(parts)
        return rows[rows.image.argsort(stable=True)]


TargetsT = TypeVar("TargetsT", bound=Targets)


@dataclass(frozen=True, eq=False)
class Truth(Targets):
    """Targets with what scoring needs besides."""

    crowd: Tensor  # [N] not an object to find: detections in it are neither right nor wrong
    area: Tensor  # [N] px^2, of the mask if the annotation gives it


@dataclass(frozen=True, eq=False)
class Boxes(Targets):
    """Scored boxes of several images: all that mAP needs."""

    scores: Tensor  # [N]


@dataclass(frozen=True, eq=False)
class Samples(Boxes):
    """The boxes that `count` samples of a detector found in several images."""

    sample: Tensor  # [N] which sample, below `count`
    class_probs: Tensor  # [N, C] independent sigmoids; `scores` is the one of `labels`
    aleatoric_cov: Tensor  # [N, 4, 4] px^2
    epistemic_cov: Tensor  # [N, 4, 4] px^2; 0 unless the sample speaks for many, as if distilled
    epistemic_share: Tensor  # [N] the part of its class entropy that is epistemic; likewise
    dfl_variance: Tensor  # [N, 4] px^2
    anchor_spread: Tensor  # [N, 4] px, mean distance to the edges of the boxes that NMS put aside
    anchor_score: Tensor  # [N] their mean score; both count the box itself among them
    count: int  # T; a sample that found nothing has no row

    @classmethod
    def join(cls, parts: Sequence[Self]) -> Self:
        """The samples of each part, of the same images, numbered after those of the one before."""
        *firsts, count = accumulate((part.count for part in parts), initial=0)
        pairs = zip(parts, firsts, strict=True)
        return cls.cat([replace(p, sample=p.sample + first, count=count) for p, first in pairs])

    def moved(self, gain: Tensor, shift: Tensor) -> Self:
        """The samples with each edge at gain * edge + shift; both broadcast to [N, 4]."""
        both = gain[..., :, None] * gain[..., None, :]
        return replace(
            self,
            boxes=self.boxes * gain + shift,
            aleatoric_cov=self.aleatoric_cov * both,
            epistemic_cov=self.epistemic_cov * both,
            dfl_variance=self.dfl_variance * gain.square(),
            anchor_spread=self.anchor_spread * gain.abs(),
        )

    def mirrored(self, width: float) -> Self:
        """Reflected about the middle of an image, so that left and right edges change places."""
        gain, shift = self.boxes.new_tensor([[-1, 1, -1, 1], [width, 0, width, 0]])
        moved, edges = self.moved(gain, shift), [2, 1, 0, 3]
        return replace(
            moved,
            boxes=moved.boxes[:, edges],
            aleatoric_cov=moved.aleatoric_cov[:, edges][:, :, edges],
            epistemic_cov=moved.epistemic_cov[:, edges][:, :, edges],
            dfl_variance=moved.dfl_variance[:, edges],
            anchor_spread=moved.anchor_spread[:, edges],
        )


@dataclass(frozen=True, eq=False)
class Detections(Boxes):
    """Fused boxes with their uncertainty, by image and then by falling score."""

    class_probs: Tensor  # [N, C]
    support: Tensor  # [N] the share of samples that saw the object
    aleatoric_cov: Tensor  # [N, 4, 4] px^2, noise in the data
    epistemic_cov: Tensor  # [N, 4, 4] px^2, disagreement between samples
    dfl_variance: Tensor  # [N, 4] px^2
    anchor_spread: Tensor  # [N, 4] px
    anchor_score: Tensor  # [N]
    aleatoric_box: Tensor  # [N] px^2
    epistemic_box: Tensor  # [N] px^2
    aleatoric_class: Tensor  # [N] nats
    epistemic_class: Tensor  # [N] nats

    @property
    def total_cov(self) -> Tensor:
        """The covariance of the edges, by the law of total variance."""
        return self.aleatoric_cov + self.epistemic_cov


@dataclass(frozen=True, eq=False)
class CalibratedDetections(Detections):
    """Detections whose `scores` are probabilities of being correct, and whose spread is fitted."""

    confidence: Tensor  # [N] the score before calibration
    edge_scale: Tensor  # [N, 4] px, of each edge's Student-t distribution
    margin: Tensor  # [N, 4] px; all four true edges lie within it at the conformal `level`
    degrees_of_freedom: float
    level: float


MEASURES = ("aleatoric_box", "epistemic_box", "aleatoric_class", "epistemic_class")
