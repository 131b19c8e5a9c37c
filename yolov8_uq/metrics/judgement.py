"""Detections beside the truth: what every score starts from."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple, Self

import torch
from torch import Tensor

from yolov8_uq.calibration import BASELINES, Calibrated
from yolov8_uq.calibration.features import predicted_variances
from yolov8_uq.calibration.spread import EdgeSpread
from yolov8_uq.data.dataset import Dataset
from yolov8_uq.ops.boxes import area, edge_sides, relative_variance, variances
from yolov8_uq.ops.matching import CORRECT_IOU, Matcher, Matches
from yolov8_uq.structures import CalibratedDetections, Detections, ImageEstimates
from yolov8_uq.uncertainty.measures import MEASURES, comparable

SIZE_BASELINE_FRACTION = 0.05
"""Without a calibration to fit it, the size baseline's sigma is this fraction of the side."""


class Counts(NamedTuple):
    """Totals over images. A detection in a crowd is not judged."""

    detections: Tensor
    judged: Tensor
    correct: Tensor
    objects: Tensor

    def rates(self, images: int) -> dict[str, Tensor]:
        return {
            "detections_per_image": self.detections / images,
            "precision": self.correct / self.judged,
            "recall": self.correct / self.objects,
        }


@dataclass(frozen=True, eq=False)
class Judgement:
    """`raw`, `found` and `matches` have the same rows. Matching goes by the raw scores."""

    dataset: Dataset
    raw: Detections
    found: Detections
    """What the predictor returns: `raw`, calibrated if it has a calibration."""
    matcher: Matcher
    matches: Matches
    baselines: dict[str, EdgeSpread] | None = None
    """With a calibration, the errors of the edges by each fitted baseline."""
    images: ImageEstimates | None = None

    @classmethod
    def of(cls, raw: Detections, dataset: Dataset, calibrated: Calibrated | None = None) -> Self:
        """Judge the detections of the classes that `dataset` labels. It has the model's classes."""
        raw = raw[calibrated.kept] if calibrated else raw
        rows = dataset.labelled_classes()[raw.labels]
        raw = raw[rows]
        matcher = Matcher(raw, dataset.truth)
        matches = matcher.at(CORRECT_IOU)
        if not calibrated:
            return cls(dataset, raw, raw, matcher, matches)
        baselines = {name: spread[rows] for name, spread in calibrated.baselines.items()}
        found = calibrated.found[rows]
        return cls(dataset, raw, found, matcher, matches, baselines, calibrated.images)

    def errors_px(self) -> Tensor:
        """[N, 4] the true edges less the detected ones; NaN unless the detection is correct."""
        errors, correct = torch.full_like(self.raw.boxes, torch.nan), self.matches.correct
        truth = self.dataset.truth.boxes[self.matches.target[correct]]
        errors[correct] = truth - self.raw.boxes[correct]
        return errors

    def counts(self, total: Callable[[Tensor, Tensor], Tensor]) -> Counts:
        """`total` sums values, given the image of each, as `Bootstrap.total` does."""
        matches, truth = self.matches, self.dataset.truth
        columns = torch.ones_like(matches.ignored), ~matches.ignored, matches.correct
        detections, judged, correct = (total(self.raw.image, column) for column in columns)
        return Counts(detections, judged, correct, total(truth.image, ~truth.crowd))

    def spreads(self) -> dict[str, EdgeSpread | None]:
        """The correct detections' predicted errors: under "" the method's, then the baselines'.

        None stands for a spread that needs a field which the detector lacks.
        """
        correct, spreads = self.matches.correct, dict.fromkeys(("", *BASELINES))
        if self.baselines and isinstance(self.found, CalibratedDetections):
            fitted = {"": EdgeSpread(self.found.edge_scale, self.found.degrees_of_freedom)}
            return spreads | {name: own[correct] for name, own in (fitted | self.baselines).items()}
        raw = self.raw[correct]
        predicted = predicted_variances(raw)
        if "aleatoric" in predicted:
            predicted[""] = variances(raw.total_cov)
        spreads |= {name: EdgeSpread((v + 1e-4).sqrt()) for name, v in predicted.items()}
        sides = edge_sides(raw.boxes).clamp(min=1)
        return spreads | {"size": EdgeSpread(sides * SIZE_BASELINE_FRACTION)}

    def measures(self) -> dict[str, Tensor]:
        """Each of the `MEASURES`, and the variances relative to size as well."""
        measures = {name: self.found.optional[name] for name in MEASURES}
        in_px = [name for name, measure in MEASURES.items() if measure.covariance]
        return measures | {f"{name}_relative": comparable(self.found, name) for name in in_px}

    def uncertainties(self) -> dict[str, Tensor]:
        """Everything that might put wrong detections first; the last three are free baselines."""
        absent = torch.full_like(self.raw.boxes, torch.nan)
        dfl = predicted_variances(self.raw).get("dfl", absent)
        return {
            "score": 1 - self.found.scores,
            **{name: comparable(self.found, name) for name in MEASURES},
            **{name: v for name, v in self.found.optional.items() if name == "feature_distance"},
            "confidence": 1 - self.raw.scores,
            "dfl": relative_variance(dfl, self.raw.boxes),
            "size": -area(self.raw.boxes),
        }
