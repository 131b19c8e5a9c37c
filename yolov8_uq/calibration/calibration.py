"""A calibration: how it is fitted, applied and stored."""

import json
import logging
import math
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any, Self

import torch
from torch import Tensor

from yolov8_uq.calibration.features import box_features, edge_features
from yolov8_uq.calibration.regression import Features, Linear, SpreadModel, fit_logistic
from yolov8_uq.calibration.spread import EdgeSpread
from yolov8_uq.errors import InputError, require
from yolov8_uq.files import write_text
from yolov8_uq.ops.boxes import variances
from yolov8_uq.settings import differences
from yolov8_uq.structures import CalibratedDetections, Detections

log = logging.getLogger(__name__)

FORMAT = "yolov8_uq.calibration"
VERSION = 2
BASELINES = ("aleatoric", "dfl", "size")
"""The edge features that are also fitted alone, to compare the full model with."""
LEAST_CORRECT = 100
LEAST_WRONG = 20
_REFERENCE_SIZE = 640
_ABSOLUTE = ("aleatoric", "dfl")  # The full model takes these relative to the side.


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
    """Digests of the files and the pixels that it was fitted on, and may not be scored on."""
    classes: dict[str, int] | None = None
    """The labels of the classes that its data labelled, if not all. No others are reported."""
    reference_size: int | None = None
    """Lengths are measured as if the image's longer side had this many px. Version 1 has none."""

    def check(self, predictor: dict[str, Any], confidence: float) -> None:
        """Refuse a predictor that it is not valid for, and say what its user must know."""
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
        if self.reference_size is None:
            log.warning(
                "This calibration has format version 1, whose intervals are right only at the "
                "image resolution that it was fitted on; fit it again with yolov8-uq calibrate"
            )
        if self.classes:
            log.warning(
                "Only the classes that the calibration's data labelled are reported: %s",
                ", ".join(self.classes),
            )

    def reports(self, raw: Detections, confidence: float) -> Tensor:
        """[N] which of the raw detections `apply` returns."""
        keep = raw.scores > confidence
        if self.classes:
            keep &= torch.isin(raw.labels, raw.labels.new_tensor(list(self.classes.values())))
        return keep

    def spreads(self, raw: Detections, sizes: Tensor) -> dict[str, EdgeSpread]:
        """The errors of the edges: under "" by the full model, and then by each baseline."""
        unit_px = _unit_px(raw, sizes, self.reference_size)
        edges = edge_features(raw, sizes, unit_px)
        return {
            name: EdgeSpread(model.scale(edges) * unit_px, model.degrees_of_freedom)
            for name, model in {"": self.spread, **self.baselines}.items()
        }

    def apply(self, raw: Detections, sizes: Tensor, confidence: float = 0) -> CalibratedDetections:
        """The boxes that it `reports`, calibrated and in the same order."""
        unit_px = _unit_px(raw, sizes, self.reference_size)
        edges = edge_features(raw, sizes, unit_px)
        probability = self.correctness(box_features(raw, sizes, edges)).sigmoid()
        spread = EdgeSpread(self.spread.scale(edges) * unit_px, self.spread.degrees_of_freedom)
        margin = spread.scale * self.margin_in_scales
        if self.reference_size:  # A true edge lies inside the image.
            margin = margin.minimum(raw.boxes.maximum(sizes[raw.image].tile(2) - raw.boxes))
        changes = {"scores": probability, **_with_sigma(raw, spread.gaussian_sigma())}
        if "class_probs" in raw.optional:
            changes["class_probs"] = _with_probability(raw, probability)
        calibrated = CalibratedDetections(
            None,
            **(raw.tensors() | changes),
            confidence=raw.scores,
            edge_scale=spread.scale,
            margin=margin,
            degrees_of_freedom=spread.degrees_of_freedom,
            level=self.level,
        )
        return calibrated[self.reports(raw, confidence)]

    def save(self, path: Path) -> None:
        write_text(
            path, json.dumps({"format": FORMAT, "version": VERSION, **asdict(self)}, indent=1)
        )

    @classmethod
    def load(cls, path: Path) -> Self:
        def spread(fields: dict[str, Any]) -> SpreadModel:
            return SpreadModel(Linear(**fields.pop("log_scale")), **fields)

        require(path.is_file(), f"{path}: no such calibration file")
        try:
            fields = json.loads(path.read_bytes())
            require(fields.pop("format") == FORMAT, f"{path}: not a calibration file")
            version = fields.pop("version")
            require(version <= VERSION, f"{path}: format version {version} needs a newer yolov8_uq")
            fields["predictor"].pop("max_boxes", None)  # Version 1 had a cap of 300 by default.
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
    classes: Mapping[str, int] | None = None,
) -> Calibration:
    """Fit on the `judged` rows. `errors_px` [N, 4] is truth minus box, NaN for wrong boxes."""
    correct = judged & errors_px.isfinite().all(1)
    # The conformal margin must come from images that the spread was not fitted on.
    held_out = correct & (found.image % 2 == 1)
    rank = math.ceil((int(held_out.sum()) + 1) * level - 1e-9)
    _require_enough(
        int(correct.sum()), int((judged & ~correct).sum()), int(held_out.sum()), level, len(sizes)
    )

    def rows(features: Features, keep: Tensor) -> Features:
        return {name: values[keep] for name, values in features.items()}

    unit_px, fitting = _unit_px(found, sizes, _REFERENCE_SIZE), correct & ~held_out
    edges, errors = edge_features(found, sizes, unit_px), errors_px / unit_px
    relative = {name: values for name, values in edges.items() if name not in _ABSOLUTE}
    spread = SpreadModel.fit(rows(relative, fitting), errors[fitting], per_side=True)
    worst_edge = (errors.abs() / spread.scale(edges))[held_out].amax(1)
    return Calibration(
        correctness=fit_logistic(rows(box_features(found, sizes, edges), judged), correct[judged]),
        spread=spread,
        baselines={
            name: SpreadModel.fit({name: edges[name][fitting]}, errors[fitting])
            for name in BASELINES
            if name in edges
        },
        level=level,
        margin_in_scales=worst_edge.kthvalue(rank).values.item(),
        confidence=confidence,
        predictor=predictor,
        images=tuple(images),
        classes=dict(classes) if classes else None,
        reference_size=_REFERENCE_SIZE,
    )


def _unit_px(found: Detections, sizes: Tensor, reference_size: int | None) -> Tensor:
    longer_side = sizes[found.image].amax(1, keepdim=True).float()
    return longer_side / reference_size if reference_size else torch.ones_like(longer_side)


def _with_probability(raw: Detections, probability: Tensor) -> Tensor:
    """The label takes `probability`. No other class gets more than that, or more than is left."""
    others = raw.class_probs.scatter(1, raw.labels[:, None], 0)
    room = torch.minimum((1 - probability) / others.sum(1), probability / others.amax(1))
    class_probs = others * room.nan_to_num(1).clamp(max=1)[:, None]
    return class_probs.scatter_(1, raw.labels[:, None], probability[:, None])


def _with_sigma(raw: Detections, sigma: Tensor) -> dict[str, Tensor]:
    """Both covariances and their measures, scaled together so that their sum has `sigma`."""
    gain, changes = sigma / variances(raw.total_cov).sqrt().clamp(min=1e-6), {}
    kinds = ["aleatoric", "epistemic"]
    if "aleatoric_cov" not in raw.optional:  # Then it is whatever the samples leave unexplained.
        gain, kinds = gain.clamp(max=1), ["epistemic"]
        rest = (sigma.square() - variances(raw.epistemic_cov)).relu()
        changes = {"aleatoric_cov": torch.diag_embed(rest), "aleatoric_box": rest.mean(1)}
    for kind in kinds:
        before = raw.optional[f"{kind}_cov"]
        changes[f"{kind}_cov"] = after = before * gain[:, :, None] * gain[:, None, :]
        growth = (variances(after).sum(1) / variances(before).sum(1)).nan_to_num(0)
        changes[f"{kind}_box"] = raw.optional[f"{kind}_box"] * growth
    return changes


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
