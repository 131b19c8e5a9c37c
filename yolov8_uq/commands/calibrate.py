"""`yolov8-uq calibrate`: detect on labelled images and degraded copies of them, fit, and report."""

import logging
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import pandas as pd
import torch
from torch import Tensor

from yolov8_uq.calibration import Calibration, Outcomes, fit_calibration
from yolov8_uq.calibration.fitting import Fit
from yolov8_uq.calibration.thresholds import choose_threshold
from yolov8_uq.commands.arguments import parse
from yolov8_uq.data.dataset import Dataset
from yolov8_uq.data.degradations import WithCopies
from yolov8_uq.data.loader import default_workers
from yolov8_uq.errors import InputError, require
from yolov8_uq.hardware import resolve_device
from yolov8_uq.inference import InferenceConfig
from yolov8_uq.metrics.bootstrap import Bootstrap
from yolov8_uq.metrics.box_scores import LEVELS
from yolov8_uq.metrics.calibration_error import dece
from yolov8_uq.metrics.judgement import Counts, Judgement
from yolov8_uq.metrics.ranking import Ranking
from yolov8_uq.predictor import Predictor
from yolov8_uq.settings import several
from yolov8_uq.structures import Context, Detections
from yolov8_uq.study.sources import Source, SourceConfig, detect_all

log = logging.getLogger(__name__)

_COPIES_OF_EACH, _MOST_COPIES = 8, 2000
_RECALL_CONFIDENCE = 0.05
_UNLABELLED_DETECTIONS = 10


@dataclass(frozen=True, kw_only=True)
class CalibrateConfig(SourceConfig):
    """Fit probabilities, box intervals, expected misses and novelty on labelled images."""

    out: Path
    """The calibration file to write. Use a split that the model was not trained on."""
    level: float = 0.9
    """How often all four true edges are to lie within the conformal margins."""
    copies: int | None = None
    """How many degraded copies of the images to learn from; by default 8 of each, up to 2,000."""
    target_recall: float | None = None
    """Store the threshold that guarantees this recall. It lowers the default confidence to 0.05."""
    target_precision: float | None = None
    """Store the threshold that guarantees this precision."""

    def __post_init__(self) -> None:
        super().__post_init__()
        for name in ("level", "target_recall", "target_precision"):
            value = getattr(self, name)
            require(value is None or 0 < value < 1, f"{name} must lie between 0 and 1")
        require((self.copies or 0) >= 0, "copies cannot be negative")
        require(
            not (self.detections and self.copies), "detections cannot be degraded; leave out copies"
        )
        require(self.calibration is None, "calibrate starts from raw scores; leave calibration out")


def main(arguments: Sequence[str]) -> None:
    config = parse(CalibrateConfig, "calibrate", arguments)
    print(_summary(*_calibrate(config, None)), f"Use it with --calibration {config.out}", sep="\n")


def calibrate(config: CalibrateConfig, predictor: Predictor | None = None) -> Calibration:
    """Fit and save a calibration of `predictor`, or else of the detector that `config` names."""
    return _calibrate(config, predictor)[0].calibration


def _calibrate(config: CalibrateConfig, predictor: Predictor | None) -> tuple[Fit, Outcomes]:
    if config.out.exists():
        try:
            Calibration.load(config.out)
        except InputError:
            problem = "exists and is no calibration; name a new file"
            raise InputError(f"{config.out}: {problem}") from None
    if config.target_recall and config.confidence == InferenceConfig.confidence:
        config = replace(config, confidence=_RECALL_CONFIDENCE)
    dataset = config.dataset()
    source = predictor or config.source(dataset)
    require(source.calibration is None, "calibrate starts from a predictor without a calibration")
    log.info("Fitting on %s", dataset.summary())
    dataset = dataset.with_unknown(several(config.unknown_classes)).with_classes(source.classes)
    copies = config.copies
    if copies is None:
        copies = 0 if config.detections else min(_COPIES_OF_EACH * len(dataset), _MOST_COPIES)

    workers = default_workers(resolve_device(config.device))
    data, labelled = detect_outcomes(source, dataset, copies, workers)
    classes = {dataset.classes[label]: label for label in labelled.nonzero()[:, 0].tolist()}
    fit = fit_calibration(
        data,
        level=config.level,
        confidence=source.config.confidence,
        predictor=source.identity,
        images=[*dataset.image_digests(), *dataset.pixel_digests()],
        classes=None if labelled.all() else classes,
    )
    if config.target_recall or config.target_precision:
        columns = fit.probability, data.correct, data.found.image
        probability, correct, image = (column[data.clean] for column in columns)
        objects = data.objects[: len(dataset)]
        targets = config.target_recall, config.target_precision
        threshold = choose_threshold(probability, correct, image, objects, *targets)
        fit = fit._replace(calibration=replace(fit.calibration, min_probability=threshold))
    fit.calibration.save(config.out)
    fit.calibration.check(source.identity, source.config.confidence)
    return fit, data


def detect_outcomes(
    source: Source, dataset: Dataset, copies: int, workers: int = 0
) -> tuple[Outcomes, Tensor]:
    """The outcomes of the classes that the data set labels, and [C] which classes those are."""
    dataset = WithCopies.of(dataset, copies, source.image_size)
    found, _, context = detect_all(source, dataset, workers, context=True)
    assert context
    appearance, weak = context
    fault = torch.from_numpy(dataset.fault)
    labelled = _labelled_classes(dataset, found[(fault[found.image] == 0) & (found.scores > 0.25)])
    judgement, truth = Judgement.of(found[labelled[found.labels]], dataset), dataset.truth
    data = Outcomes(
        found=judgement.raw,
        errors_px=judgement.errors_px(),
        judged=~judgement.matches.ignored,
        sizes=dataset.sizes,
        objects=truth.image[~truth.crowd].bincount(minlength=len(dataset)).float(),
        original=torch.from_numpy(dataset.original),
        fault=fault,
        context=Context(appearance, weak[labelled[weak.labels]]),
    )
    return data, labelled


def _labelled_classes(dataset: Dataset, found: Detections) -> Tensor:
    """[C] A class that the data set lists without any box is either rare, or was not labelled.

    It counts as rare if most classes have boxes and the detector hardly sees it either.
    """
    listed = dataset.labelled_classes()
    has_boxes = dataset.truth.labels.bincount(minlength=len(listed)) > 0
    is_rare = found.labels.bincount(minlength=len(listed)) < _UNLABELLED_DETECTIONS
    return has_boxes | (listed & is_rare & (2 * has_boxes.sum() > listed.sum()))


def _summary(fit: Fit, data: Outcomes) -> str:
    """The quality on the clean images, each judged by a fit that did not see it."""
    images, calibration = int((data.fault == 0).sum()), fit.calibration
    found, correct = data.found[data.clean], data.correct[data.clean]
    once, probability = Bootstrap(images, resamples=0), fit.probability[data.clean]
    copies = len(data.fault) - images
    ranking = Ranking(found.image, ~correct, (~correct).float(), once)
    lines = [f"Fitted on {images} images and {copies} degraded copies. Cross-validated:"]
    for name, scores in (("raw score", found.scores), ("probability", probability)):
        auroc, error = ranking(-scores)[0], dece(replace(found, scores=scores), correct, once)
        lines.append(f"  {name:<12} AUROC {auroc.item():.3f}, calibration error {error.item():.3f}")
    exact = data.clean & data.correct
    for level in LEVELS:
        inside = data.errors_px[exact].abs() <= fit.spread[exact].half_width(level)
        lines.append(f"  {level:.0%} intervals hold {inside.float().mean():.1%} of the true edges")

    chosen, rows = calibration.min_probability, []
    for threshold in sorted({*(tenths / 10 for tenths in range(10)), chosen}):
        kept = probability >= threshold
        counts = Counts(kept.sum(), kept.sum(), correct[kept].sum(), data.objects[:images].sum())
        rates = {name: rate.item() for name, rate in counts.rates(images).items()}
        mark = "stored" if threshold == chosen > 0 else ""
        rows.append({"min_probability": threshold, **rates, "": mark})
    table = pd.DataFrame(rows).to_string(index=False, float_format="%.3f", na_rep="-")
    return "\n".join([*lines, f"At a confidence of {calibration.confidence}:", table])
