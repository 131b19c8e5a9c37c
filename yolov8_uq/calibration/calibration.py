"""A calibration: how it is fitted, applied and stored."""

import json
import math
from collections.abc import Sequence
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any, Self

import torch
from torch import Tensor

from yolov8_uq.calibration.features import box_features, edge_features
from yolov8_uq.calibration.regression import Linear, SpreadModel, fit_logistic
from yolov8_uq.calibration.spread import EdgeSpread
from yolov8_uq.errors import InputError, require
from yolov8_uq.files import write_text
from yolov8_uq.ops.boxes import variances
from yolov8_uq.settings import differences
from yolov8_uq.structures import CalibratedDetections, Detections

FORMAT = "yolov8_uq.calibration"
VERSION = 1
BASELINES = ("aleatoric", "dfl", "size")
"""The edge features that are also fitted alone, to compare the full model with."""
LEAST_CORRECT = 100
LEAST_WRONG = 20


@dataclass(frozen=True)
class Calibration:
    correctness: Linear
    spread: SpreadModel
    baselines: dict[str, SpreadModel]
    level: float
    margin_in_scales: float
    confidence: float
    predictor: dict[str, Any]
    """The `Predictor.identity` that it is valid for."""
    images: tuple[str, ...]
    """Digests of the images that it was fitted on, and may therefore not be scored on."""

    def check(self, predictor: dict[str, Any], confidence: float) -> None:
        changes = differences(self.predictor, predictor)
        require(
            not changes,
            f"the calibration is for another predictor ({changes}); restore that, or fit a new one",
        )
        require(
            confidence >= self.confidence,
            f"the calibration has seen no box below confidence {self.confidence}; "
            f"fit a new one with --confidence {confidence}",
        )

    def apply(
        self, found: Detections, sizes: Tensor, confidence: float = 0
    ) -> CalibratedDetections:
        """The boxes whose raw score is above `confidence`, calibrated and in the same order."""
        probability = self.correctness(box_features(found, sizes)).sigmoid()
        # The label takes the calibrated probability; the other classes cannot claim more than
        # is left, nor more than the label.
        others = found.class_probs.scatter(1, found.labels[:, None], 0)
        room = torch.minimum((1 - probability) / others.sum(1), probability / others.amax(1))
        class_probs = others * room.nan_to_num(1).clamp(max=1)[:, None]
        class_probs.scatter_(1, found.labels[:, None], probability[:, None])

        spread = EdgeSpread(
            self.spread.scale(edge_features(found, sizes)), self.spread.degrees_of_freedom
        )
        gain = spread.gaussian_sigma() / variances(found.total_cov).sqrt().clamp(min=1e-6)
        changes = {"scores": probability, "class_probs": class_probs}
        for kind in ("aleatoric", "epistemic"):
            before = getattr(found, f"{kind}_cov")
            changes[f"{kind}_cov"] = after = before * gain[:, :, None] * gain[:, None, :]
            growth = (variances(after).sum(1) / variances(before).sum(1)).nan_to_num(0)
            changes[f"{kind}_box"] = getattr(found, f"{kind}_box") * growth
        calibrated = CalibratedDetections(
            **(found.tensors() | changes),
            confidence=found.scores,
            edge_scale=spread.scale,
            margin=spread.scale * self.margin_in_scales,
            degrees_of_freedom=spread.degrees_of_freedom,
            level=self.level,
        )
        return calibrated[found.scores > confidence]

    def save(self, path: Path) -> None:
        write_text(
            path, json.dumps({"format": FORMAT, "version": VERSION, **asdict(self)}, indent=1)
        )

    @classmethod
    def load(cls, path: Path) -> Self:
        def spread(fields: dict[str, Any]) -> SpreadModel:
            return SpreadModel(Linear(**fields["log_scale"]), fields["degrees_of_freedom"])

        require(path.is_file(), f"{path}: no such calibration file")
        try:
            fields = json.loads(path.read_bytes())
            require(fields.pop("format") == FORMAT, f"{path}: not a calibration file")
            version = fields.pop("version")
            require(version <= VERSION, f"{path}: format version {version} needs a newer yolov8_uq")
            fields["correctness"] = Linear(**fields["correctness"])
            fields["spread"] = spread(fields["spread"])
            fields["baselines"] = {name: spread(f) for name, f in fields["baselines"].items()}
            return cls(**{**fields, "images": tuple(fields["images"])})
        except InputError:
            raise
        except (ValueError, KeyError, TypeError, AttributeError):
            raise InputError(f"{path}: not a calibration file, or a damaged one") from None


def fit_calibration(
    found: Detections,
    sizes: Tensor,
    errors_px: Tensor,
    judged: Tensor,
    *,
    level: float,
    confidence: float,
    predictor: dict[str, Any],
    images: Sequence[str],
) -> Calibration:
    """Fit on the `judged` rows. `errors_px` [N, 4] is truth minus box, NaN for wrong boxes."""
    correct = judged & errors_px.isfinite().all(1)
    # The conformal margin must come from images that the spread was not fitted on.
    held_out = correct & (found.image % 2 == 1)
    rank = math.ceil((int(held_out.sum()) + 1) * level - 1e-9)
    _require_enough(
        int(correct.sum()), int((judged & ~correct).sum()), int(held_out.sum()), level, len(images)
    )

    def rows(features: dict[str, Tensor], keep: Tensor) -> dict[str, Tensor]:
        return {name: values[keep] for name, values in features.items()}

    edges, fitting = edge_features(found, sizes), correct & ~held_out
    spread = SpreadModel.fit(rows(edges, fitting), errors_px[fitting])
    worst_edge = (errors_px.abs() / spread.scale(edges))[held_out].amax(1)
    return Calibration(
        correctness=fit_logistic(rows(box_features(found, sizes), judged), correct[judged]),
        spread=spread,
        baselines={
            name: SpreadModel.fit({name: edges[name][fitting]}, errors_px[fitting])
            for name in BASELINES
        },
        level=level,
        margin_in_scales=worst_edge.kthvalue(rank).values.item(),
        confidence=confidence,
        predictor=predictor,
        images=tuple(images),
    )


def _require_enough(correct: int, wrong: int, held_out: int, level: float, images: int) -> None:
    require(
        correct, f"no correct detections in {images} images; train more, or lower the confidence"
    )
    least_held_out = max(math.ceil(level / (1 - level) - 1e-9), LEAST_CORRECT // 4)
    least_correct = max(LEAST_CORRECT, 2 * least_held_out)
    shortfall = max(
        least_correct / correct,
        LEAST_WRONG / max(wrong, 1),
        least_held_out / max(held_out, 1),
        LEAST_CORRECT // 4 / max(correct - held_out, 1),
    )
    require(
        shortfall <= 1,
        f"too little data to calibrate: {images} images gave {correct} correct and {wrong} wrong "
        f"detections, and level {level} needs {least_correct} and {LEAST_WRONG}, spread over the "
        f"images; label about {math.ceil(images * shortfall)} images, or lower the confidence",
    )
