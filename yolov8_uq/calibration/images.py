"""What a calibration says about a whole image: how it looks, and how much of it was missed."""

from dataclasses import dataclass
from itertools import combinations_with_replacement, pairwise
from typing import Self

import torch
from torch import Tensor

from yolov8_uq.calibration.regression import Features, Linear, Mahalanobis, Ridge, cross_fit
from yolov8_uq.ops.boxes import area
from yolov8_uq.ops.groups import position_within
from yolov8_uq.ops.overlaps import overlaps_between
from yolov8_uq.structures import Appearance, Boxes, ImageEstimates

WEAK_SCORE = 0.01
"""The score above which a box is a sign that there may be an object."""
FALSE_ALARMS = 0.05
_BANDS = (WEAK_SCORE, 0.03, 0.06, 0.125, 0.25, 0.5, 1.0)
_SMALL_AREA = 0.01  # of the image
_COMPONENTS, _RANGE_QUANTILE = 32, 0.99
_SAME_OBJECT_IOU = 0.5
_PENALTIES = {"harm": 300.0, "objects": 3000.0, "looseness": 3000.0}


@dataclass(frozen=True)
class AppearanceModel:
    """Turns the statistics of an image into a few features for the other models."""

    clean: Mahalanobis
    clean_distances: list[float]
    """Those of the calibration's own images, ascending, each from a fit without it."""
    degraded: Mahalanobis
    degraded_range: float
    """Nearly all of the calibration's images and their degraded copies lie within it."""
    ridges: dict[str, Ridge]
    """harm: the fraction of correct boxes that a fault has cost. objects: the logarithm of their
    number. looseness: how much less exact the boxes are than on the clean image."""

    def features(self, appearance: Appearance) -> Features:
        features = {name: ridge(appearance.content) for name, ridge in self.ridges.items()}
        return features | {"distance": self.clean(appearance.texture).log1p()}

    def novelty(self, appearance: Appearance) -> Tensor:
        """One less the conformal p-value of each image's distance from the clean ones."""
        distances = appearance.texture.new_tensor(self.clean_distances)
        closer = torch.searchsorted(distances, self.clean(appearance.texture))
        return closer / (len(distances) + 1)

    @classmethod
    def fit(
        cls,
        appearance: Appearance,
        clean: Tensor,
        targets: dict[str, tuple[Tensor, Tensor]],
        fold: Tensor,
    ) -> tuple[Self, Features]:
        """The model, and its features of held-out images. `targets` are values with weights."""
        texture, content = appearance.texture, appearance.content

        def ridge(name: str) -> tuple[Ridge, Tensor]:
            target, weight = targets[name]
            return cross_fit(
                lambda rows: Ridge.fit(content, target, weight * rows, _PENALTIES[name]),
                lambda model: model(content),
                fold,
            )

        of_clean, distance = cross_fit(
            lambda rows: Mahalanobis.fit(texture[rows & clean]), lambda model: model(texture), fold
        )
        of_all = Mahalanobis.fit(content, _COMPONENTS)
        ridges = {name: ridge(name) for name in _PENALTIES}
        model = cls(
            of_clean,
            distance[clean].sort().values.tolist(),
            of_all,
            of_all(content).quantile(_RANGE_QUANTILE).item(),
            {name: fitted for name, (fitted, _) in ridges.items()},
        )
        features = {name: held_out for name, (_, held_out) in ridges.items()}
        return model, features | {"distance": distance.log1p()}


@dataclass(frozen=True)
class ImageModel:
    appearance: AppearanceModel
    misses: Linear
    """The logarithm of an image's missed objects, for each unit of `exposure`."""
    errors: dict[str, list[float]]
    """For recall and precision, cross-validated: the error of a large set of clean images, that of
    a large set with one kind of fault, and that of one image."""

    def estimate(
        self, appearance: Appearance, weak: Boxes, sizes: Tensor, hits: Tensor, reported: Tensor
    ) -> ImageEstimates:
        """`hits` are each image's summed probabilities, and `reported` those of reported boxes."""
        features = miss_features(self.appearance.features(appearance), weak, sizes, hits)
        misses = self.misses(features).exp() * exposure(features) + (hits - reported).relu()
        novelty = self.appearance.novelty(appearance)
        signature = self.appearance.degraded.whitened(appearance.content)
        return ImageEstimates(
            image=appearance.image,
            expected_misses=misses,
            expected_recall=reported / (reported + misses),
            novelty=novelty,
            unfamiliar=novelty >= 1 - FALSE_ALARMS,
            out_of_range=signature.norm(dim=1) > self.appearance.degraded_range,
            signature=signature,
        )


def miss_features(of_image: Features, weak: Boxes, sizes: Tensor, hits: Tensor) -> Features:
    """Predictors of each image's missed objects. Weak boxes speak for them unless it is harmed."""

    def log_total(rows: Tensor, floor: float) -> Tensor:
        return (torch.zeros_like(hits).index_add_(0, weak.image, weak.scores * rows) + floor).log()

    features = {name: of_image[name] for name in ("harm", "objects", "distance")}
    small = area(weak.boxes) < _SMALL_AREA * sizes[weak.image].prod(1)
    for low, high in pairwise(_BANDS):
        band = (weak.scores > low) & (weak.scores <= high)
        features |= {f"{low}": log_total(band, low), f"{low} small": log_total(band & small, low)}
    features |= {
        "all": log_total(weak.scores > 0, 1),
        "weak": log_total(weak.scores < 0.25, 0.1),
        "hits": (hits + 0.3).log(),
    }
    products = combinations_with_replacement(("harm", "weak", "hits"), 2)
    return features | {
        f"{a} x {b}": features[a] * features[b] for a, b in [*products, ("harm", "objects")]
    }


def exposure(features: Features) -> Tensor:
    """Misses grow with the summed scores, also in images denser than any that the fit saw."""
    return features["all"].exp()


def possibly_missed(weak: Boxes, reported: Boxes, estimates: ImageEstimates) -> Boxes:
    """Each image's strongest boxes that are no reported object, as many as it may have missed."""
    free = torch.ones_like(weak.scores, dtype=torch.bool)
    groups = weak.image, reported.image
    for row, _, _ in overlaps_between(weak.boxes, reported.boxes, *groups, _SAME_OBJECT_IOU):
        free[row] = False
    weak = weak[free]
    return weak[position_within(weak.image) < estimates.expected_misses[weak.image]]
