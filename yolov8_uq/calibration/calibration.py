"""A calibration: how it is applied and stored."""

import json
import logging
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any, NamedTuple, Self

import torch
from torch import Tensor

from yolov8_uq.calibration.features import box_features, edge_features, unit_px
from yolov8_uq.calibration.images import ImageModel, possibly_missed
from yolov8_uq.calibration.regression import Linear, Mahalanobis, SpreadModel
from yolov8_uq.calibration.spread import EdgeSpread
from yolov8_uq.errors import InputError, require
from yolov8_uq.files import write_text
from yolov8_uq.ops.boxes import variances
from yolov8_uq.settings import differences, from_plain
from yolov8_uq.structures import Boxes, CalibratedDetections, Context, Detections, ImageEstimates

log = logging.getLogger(__name__)

FORMAT = "yolov8_uq.calibration"
VERSION = 2
_PRIOR_BOXES = 5


class Calibrated(NamedTuple):
    found: CalibratedDetections
    """The boxes to report, in the order of the raw ones."""
    kept: Tensor
    """[N] which of the raw boxes they are."""
    baselines: dict[str, EdgeSpread]
    """Their errors by each baseline alone."""
    images: ImageEstimates | None = None
    possibly_missed: Boxes | None = None


@dataclass(frozen=True)
class EmbeddingModel:
    """How far a box lies, in feature space, from the calibration's correct boxes of its class."""

    class_means: dict[str, list[float]]
    """By label, and under "" that of all classes."""
    residuals: Mahalanobis

    def __call__(self, found: Detections) -> Tensor:
        return self.residuals(found.embedding - _means_of(found, self.class_means))

    @classmethod
    def fit(cls, found: Detections) -> Self:
        centre = found.embedding.mean(0)
        means = {"": centre.tolist()}
        for label in found.labels.unique().tolist():
            own = found.embedding[found.labels == label]  # A rare class stays near the centre.
            mean = (own.sum(0) + _PRIOR_BOXES * centre) / (len(own) + _PRIOR_BOXES)
            means[str(label)] = mean.tolist()
        return cls(means, Mahalanobis.fit(found.embedding - _means_of(found, means)))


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
    image_model: ImageModel | None = None
    """For misses and novelty. Version 1 has none."""
    embeddings: EmbeddingModel | None = None
    min_probability: float = 0.0
    """The threshold that meets the target recall or precision, if one was given."""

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

    def apply(
        self,
        raw: Detections,
        sizes: Tensor,
        context: Context | None = None,
        confidence: float = 0,
        min_probability: float | None = None,
    ) -> Calibrated:
        """Calibrate the raw boxes of some images, and choose those to report."""
        model, unit = self.image_model, unit_px(raw, sizes, self.reference_size)
        of_image = model.appearance.features(context.appearance) if model and context else {}
        edges = edge_features(raw, sizes, unit, of_image)
        probability = self.correctness(box_features(raw, sizes, edges)).sigmoid()
        spread = EdgeSpread(self.spread.scale(edges) * unit, self.spread.degrees_of_freedom)
        margin = spread.scale * self.margin_in_scales
        if self.reference_size:  # A true edge lies inside the image.
            margin = margin.minimum(raw.boxes.maximum(sizes[raw.image].tile(2) - raw.boxes))
        changes = {"scores": probability, **_with_sigma(raw, spread.gaussian_sigma())}
        if "class_probs" in raw.optional:
            changes["class_probs"] = _with_probability(raw, probability)
        if self.embeddings and "embedding" in raw.optional:
            changes["feature_distance"] = self.embeddings(raw)

        labelled = self._is_labelled(raw)
        least = self.min_probability if min_probability is None else min_probability
        kept = labelled & (raw.scores > confidence) & (probability >= least)
        found = CalibratedDetections(
            None,
            **(raw.with_fields(embedding=None).tensors() | changes),
            confidence=raw.scores,
            edge_scale=spread.scale,
            margin=margin,
            degrees_of_freedom=spread.degrees_of_freedom,
            level=self.level,
        )[kept]
        baselines = {
            name: EdgeSpread((own.scale(edges) * unit)[kept], own.degrees_of_freedom)
            for name, own in self.baselines.items()
        }
        if not (model and context):
            return Calibrated(found, kept, baselines)
        weak = context.weak[self._is_labelled(context.weak)]
        zeros = raw.scores.new_zeros(len(sizes))
        hits, reported = (zeros.index_add(0, raw.image, probability * r) for r in (labelled, kept))
        images = model.estimate(context.appearance, weak, sizes, hits, reported)
        return Calibrated(found, kept, baselines, images, possibly_missed(weak, found, images))

    def _is_labelled(self, boxes: Boxes) -> Tensor:
        labelled = boxes.labels.new_tensor(list(self.classes.values())) if self.classes else None
        return boxes.labels >= 0 if labelled is None else torch.isin(boxes.labels, labelled)

    def save(self, path: Path) -> None:
        write_text(path, json.dumps({"format": FORMAT, "version": VERSION, **asdict(self)}))

    @classmethod
    def load(cls, path: Path) -> Self:
        require(path.is_file(), f"{path}: no such calibration file")
        try:
            fields = json.loads(path.read_bytes())
            require(fields.pop("format") == FORMAT, f"{path}: not a calibration file")
            version = fields.pop("version")
            require(version <= VERSION, f"{path}: format version {version} needs a newer yolov8_uq")
            fields["predictor"].pop("max_boxes", None)  # Version 1 had a cap of 300 by default.
            return from_plain(cls, fields)
        except InputError:
            raise
        except (ValueError, KeyError, TypeError, AttributeError):
            raise InputError(f"{path}: not a calibration file, or a damaged one") from None


def _means_of(found: Detections, means: dict[str, list[float]]) -> Tensor:
    present, place = found.labels.unique(return_inverse=True)
    table = [means.get(str(label), means[""]) for label in present.tolist()]
    return found.embedding.new_tensor([*table, means[""]])[place]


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
