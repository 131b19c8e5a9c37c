"""Fitting a calibration to detections whose outcomes are known.

Each model takes the cross-validated predictions of the one before as its features: appearance, then
each box's probability and spread, then each image's misses. Folds keep an image with its copies.
"""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

import torch
from torch import Tensor

from yolov8_uq.calibration.calibration import Calibration, EmbeddingModel
from yolov8_uq.calibration.features import box_features, edge_features, unit_px
from yolov8_uq.calibration.images import AppearanceModel, ImageModel, exposure, miss_features
from yolov8_uq.calibration.regression import (
    Features,
    SpreadModel,
    cross_fit,
    fit_logistic,
    fit_poisson,
)
from yolov8_uq.calibration.spread import EdgeSpread
from yolov8_uq.errors import require
from yolov8_uq.ops.boxes import edge_sides
from yolov8_uq.structures import Context, Detections

BASELINES = ("aleatoric", "dfl", "size")
"""The edge features that are also fitted alone, to compare the full model with."""
LEAST_CORRECT = 100
LEAST_WRONG = 20
_FOLDS = 5
_REFERENCE_SIZE = 640
_ABSOLUTE = ("aleatoric", "dfl")  # The full model takes these relative to the side.


@dataclass(frozen=True)
class Outcomes:
    """Raw detections beside the truth: first of some clean images, then of degraded copies."""

    found: Detections
    errors_px: Tensor  # [N, 4] truth minus box, NaN for a wrong box
    judged: Tensor  # [N] false in a crowd
    sizes: Tensor  # [images, 2]
    objects: Tensor  # [images] how many are labelled
    original: Tensor  # [images] the clean image that each is a copy of, or its own number
    fault: Tensor  # [images] the kind of degradation, from 1; 0 for a clean image
    context: Context | None = None

    @cached_property
    def correct(self) -> Tensor:
        return self.judged & self.errors_px.isfinite().all(1)

    @cached_property
    def clean(self) -> Tensor:
        """[N] the judged boxes of the clean images."""
        return self.judged & (self.fault[self.found.image] == 0)

    @cached_property
    def fold(self) -> Tensor:
        """[images] Each fold gets its part of the correct boxes."""
        rank = self.by_image(self.correct & self.clean).argsort(descending=True, stable=True)
        return rank.argsort()[self.original] % _FOLDS

    def by_image(self, values: Tensor) -> Tensor:
        return torch.zeros(len(self.sizes)).index_add_(0, self.found.image, values.float())


class Fit(NamedTuple):
    calibration: Calibration
    probability: Tensor
    """[N] of each box, from a fit that did not see its image."""
    spread: EdgeSpread
    """Likewise."""


def fit_calibration(
    data: Outcomes,
    *,
    level: float,
    confidence: float,
    predictor: dict[str, Any],
    images: Sequence[str],
    classes: Mapping[str, int] | None = None,
) -> Fit:
    found, correct, fold = data.found, data.correct, data.fold[data.found.image]
    _require_enough(data, level)
    appearance, image_model, of_image = None, None, Features()
    if data.context:
        looks, targets = data.context.appearance, _appearance_targets(data)
        appearance, of_image = AppearanceModel.fit(looks, data.fault == 0, targets, data.fold)

    unit = unit_px(found, data.sizes, _REFERENCE_SIZE)
    edges, errors = edge_features(found, data.sizes, unit, of_image), data.errors_px / unit
    boxes = box_features(found, data.sizes, edges)
    relative = {name: values for name, values in edges.items() if name not in _ABSOLUTE}
    correctness, probability = cross_fit(
        lambda rows: fit_logistic(_rows(boxes, rows & data.judged), correct[rows & data.judged]),
        lambda model: model(boxes).sigmoid(),
        fold,
    )
    spread, scale = cross_fit(
        lambda rows: SpreadModel.fit(_rows(relative, rows & correct), errors[rows & correct], True),
        lambda model: model.scale(edges),
        fold,
    )
    if appearance:
        image_model = _fit_misses(data, appearance, of_image, probability)
    exact = correct & data.clean
    worst_edge = (errors.abs() / scale)[exact].amax(1)
    conformal_rank = math.ceil((len(worst_edge) + 1) * level - 1e-9)
    calibration = Calibration(
        correctness=correctness,
        spread=spread,
        baselines={
            name: SpreadModel.fit({name: edges[name][exact]}, errors[exact])
            for name in BASELINES
            if name in edges
        },
        level=level,
        margin_in_scales=worst_edge.kthvalue(conformal_rank).values.item(),
        confidence=confidence,
        predictor=predictor,
        images=tuple(images),
        classes=dict(classes) if classes else None,
        reference_size=_REFERENCE_SIZE,
        image_model=image_model,
        embeddings=EmbeddingModel.fit(found[exact]) if "embedding" in found.optional else None,
    )
    return Fit(calibration, probability, EdgeSpread(scale * unit, spread.degrees_of_freedom))


def _appearance_targets(data: Outcomes) -> dict[str, tuple[Tensor, Tensor]]:
    """For each ridge of `AppearanceModel`, every image's value and its weight."""
    found, correct, original = data.found, data.correct, data.original
    hits, scores = data.by_image(correct), data.by_image(correct * found.scores)
    relative = data.errors_px.abs() / edge_sides(found.boxes).clamp(min=1e-3)
    error = data.by_image((relative + 0.003).log().mean(1).where(correct, 0)) / hits.clamp(min=1)
    return {
        "harm": ((1 - scores / scores[original]).relu().nan_to_num(0), scores[original].sqrt()),
        "objects": ((data.objects + 0.5).log(), torch.ones_like(hits)),
        "looseness": (error - error[original], hits.minimum(hits[original]).sqrt()),
    }


def _fit_misses(
    data: Outcomes, appearance: AppearanceModel, of_image: Features, probability: Tensor
) -> ImageModel:
    assert data.context
    expected, hits = data.by_image(probability * data.judged), data.by_image(data.correct)
    features = miss_features(of_image, data.context.weak, data.sizes, expected)
    missed, units = data.objects - hits, exposure(features)
    model, misses = cross_fit(
        lambda rows: fit_poisson(_rows(features, rows), missed[rows], units[rows]),
        lambda fitted: fitted(features).exp() * units,
        data.fold,
    )
    boxes = data.by_image(data.judged)
    errors = {
        "recall": _rate_errors(expected, expected + misses, hits, data.objects, data.fault),
        "precision": _rate_errors(expected, boxes, hits, boxes, data.fault),
    }
    return ImageModel(appearance, model, errors)


def _rate_errors(
    expected: Tensor, of_expected: Tensor, true: Tensor, of_true: Tensor, fault: Tensor
) -> list[float]:
    """How far a ratio of sums is off: for a whole kind of fault, and what one image adds."""

    def residuals(part: Tensor, whole: Tensor) -> tuple[Tensor, Tensor]:
        sums, mean = fault.bincount(whole), (fault.bincount(whole) / fault.bincount())[fault]
        rate = fault.bincount(part) / sums
        return rate, (part - rate[fault] * whole) / mean

    (ours, our_noise), (theirs, noise) = residuals(expected, of_expected), residuals(true, of_true)
    bias, noise = ours - theirs, our_noise - noise
    degraded, of_one = (errors.square().nanmean().sqrt().item() for errors in (bias, noise))
    clean = math.hypot(bias[0], of_one / math.sqrt((fault == 0).sum()))
    return [clean, max(clean, degraded), of_one]


def _rows(features: Features, keep: Tensor) -> Features:
    return {name: values[keep] for name, values in features.items()}


def _require_enough(data: Outcomes, level: float) -> None:
    images, hits = int((data.fault == 0).sum()), data.by_image(data.correct & data.clean)
    correct, wrong = int(hits.sum()), int((data.clean & ~data.correct).sum())
    require(
        correct, f"no correct detections in {images} images; train more, or lower the confidence"
    )
    least_correct = max(LEAST_CORRECT, math.ceil(level / (1 - level) - 1e-9))
    shortfall = max(
        least_correct / correct, LEAST_WRONG / max(wrong, 1), _FOLDS / int((hits > 0).sum())
    )
    require(
        shortfall <= 1,
        f"too little data to calibrate: {images} images gave {correct} correct and {wrong} wrong "
        f"detections, and level {level} needs {least_correct} and {LEAST_WRONG}, spread over the "
        f"images; label about {math.ceil(images * shortfall)} images, or lower the confidence",
    )
