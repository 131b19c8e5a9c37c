"""Detections beside the truth: what every score starts from."""

from dataclasses import dataclass
from typing import Self

import torch
from torch import Tensor

from yolov8_uq.calibration import Calibration
from yolov8_uq.calibration.features import edge_features
from yolov8_uq.calibration.spread import EdgeSpread
from yolov8_uq.data.dataset import Dataset
from yolov8_uq.ops.boxes import area, relative_variance, variances
from yolov8_uq.ops.matching import CORRECT_IOU, Matcher, Matches
from yolov8_uq.structures import MEASURES, Detections

SIZE_BASELINE_SHARE = 0.05
"""Without a calibration to fit it, the size baseline's sigma is this share of the side."""


@dataclass(frozen=True, eq=False)
class Judgement:
    """`raw`, `found` and `matches` have the same rows. Matching goes by the raw scores."""

    dataset: Dataset
    calibration: Calibration | None
    raw: Detections
    found: Detections
    """What the predictor returns: `raw`, calibrated if it has a calibration."""
    matcher: Matcher
    matches: Matches

    @classmethod
    def of(
        cls,
        raw: Detections,
        dataset: Dataset,
        calibration: Calibration | None = None,
        confidence: float = 0,
    ) -> Self:
        """Judge the detections of the classes that `dataset` labels. It has the model's classes."""
        found = raw
        if calibration:
            found = calibration.apply(raw, dataset.sizes, confidence)
            raw = raw[raw.scores > confidence]
        labelled = dataset.labelled_classes()[raw.labels]
        raw, found = raw[labelled], found[labelled]
        matcher = Matcher(raw, dataset.truth)
        return cls(dataset, calibration, raw, found, matcher, matcher.at(CORRECT_IOU))

    def errors_px(self) -> Tensor:
        """[N, 4] the true edges less the detected ones; NaN unless the detection is correct."""
        errors, correct = torch.full_like(self.raw.boxes, torch.nan), self.matches.correct
        errors[correct] = (
            self.dataset.truth.boxes[self.matches.target[correct]] - self.raw.boxes[correct]
        )
        return errors

    def spreads(self) -> dict[str, EdgeSpread]:
        """The correct detections' predicted errors: under "" the method's, then the baselines'."""
        raw = self.raw[self.matches.correct]
        features = edge_features(raw, self.dataset.sizes)
        if self.calibration:
            models = {"": self.calibration.spread, **self.calibration.baselines}
            return {
                n: EdgeSpread(m.scale(features), m.degrees_of_freedom) for n, m in models.items()
            }
        return {
            "": EdgeSpread((variances(raw.total_cov) + 1e-4).sqrt()),
            "aleatoric": EdgeSpread(features["aleatoric"].exp()),
            "dfl": EdgeSpread(features["dfl"].exp()),
            "size": EdgeSpread(features["size"].exp() * SIZE_BASELINE_SHARE),
        }

    def measures(self) -> dict[str, Tensor]:
        """The four measures, and the two of boxes relative to size as well."""
        measures = {name: getattr(self.found, name) for name in MEASURES}
        for kind in ("aleatoric", "epistemic"):
            covariance = getattr(self.found, f"{kind}_cov")
            measures[f"{kind}_box_relative"] = relative_variance(
                variances(covariance), self.raw.boxes
            )
        return measures

    def uncertainties(self) -> dict[str, Tensor]:
        """Everything that might put wrong detections first; the last three are free baselines.

        Variances are relative to size, since in px they would mostly tell large boxes from small.
        """
        measures = self.measures()
        return {
            "score": 1 - self.found.scores,
            **{name: measures.get(f"{name}_relative", measures[name]) for name in MEASURES},
            "confidence": 1 - self.raw.scores,
            "dfl": relative_variance(self.raw.dfl_variance, self.raw.boxes),
            "size": -area(self.raw.boxes),
        }
