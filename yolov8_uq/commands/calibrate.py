"""Fitting a calibration on a labelled split."""

import logging
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from torch import Tensor
from tqdm import tqdm

from yolov8_uq.calibration import Calibration, fit_calibration
from yolov8_uq.commands.arguments import parse
from yolov8_uq.data.chunks import Chunks
from yolov8_uq.data.loader import default_workers
from yolov8_uq.errors import InputError, require
from yolov8_uq.hardware import resolve_device
from yolov8_uq.metrics.judgement import Judgement
from yolov8_uq.predictor import Predictor
from yolov8_uq.structures import Detections
from yolov8_uq.study.sources import SourceConfig

log = logging.getLogger(__name__)

_UNLABELLED_DETECTIONS = 10


@dataclass(frozen=True, kw_only=True)
class CalibrateConfig(SourceConfig):
    """Fit probabilities, box spreads and conformal intervals on labelled images."""

    out: Path
    """The calibration file to write."""
    level: float = 0.9
    """How often all four true edges are to lie within the conformal margins."""

    def __post_init__(self) -> None:
        super().__post_init__()
        require(0 < self.level < 1, "level must lie between 0 and 1")
        require(self.calibration is None, "calibrate starts from raw scores; leave calibration out")


def main(arguments: Sequence[str]) -> None:
    config = parse(CalibrateConfig, "calibrate", arguments)
    calibrate(config)
    print(f"Use it with --calibration {config.out}")


def calibrate(config: CalibrateConfig, predictor: Predictor | None = None) -> Calibration:
    """Fit and save a calibration of `predictor`, or else of the detector that `config` names."""
    if config.out.exists():
        try:
            Calibration.load(config.out)
        except InputError:
            raise InputError(
                f"{config.out}: exists and is no calibration; name a new file"
            ) from None
    dataset = config.dataset()
    source = predictor or config.source(dataset)
    require(source.calibration is None, "calibrate starts from a predictor without a calibration")
    dataset = dataset.with_classes(source.classes)
    log.info("Fitting on %s", dataset.summary())
    chunks = Chunks(dataset)
    loaded = chunks.load(workers=default_workers(resolve_device(config.device)))
    parts = [
        source.config.fuse(source.sample_chunk(chunk).samples)
        for chunk in tqdm(loaded, "detecting", len(chunks), disable=None)
    ]
    judgement = Judgement.of(Detections.merge(parts), dataset)
    calibration = fit_to_judgement(
        judgement, config.level, source.config.confidence, source.identity
    )
    calibration.save(config.out)
    calibration.check(source.identity, calibration.confidence)
    return calibration


def fit_to_judgement(
    judgement: Judgement, level: float, confidence: float, predictor: dict[str, Any]
) -> Calibration:
    dataset, labelled = judgement.dataset, _labelled_classes(judgement)
    classes = {dataset.classes[label]: label for label in labelled.nonzero()[:, 0].tolist()}
    return fit_calibration(
        judgement.raw,
        dataset.sizes,
        judgement.errors_px(),
        judged=~judgement.matches.ignored & labelled[judgement.raw.labels],
        level=level,
        confidence=confidence,
        predictor=predictor,
        images=[*dataset.image_digests(), *dataset.pixel_digests()],
        classes=None if labelled.all() else classes,
    )


def _labelled_classes(judgement: Judgement) -> Tensor:
    """[C] A class that the data set lists without any box is either rare, or was not labelled.

    It counts as rare if most classes have boxes and the detector hardly sees it either.
    """
    dataset = judgement.dataset
    listed = dataset.labelled_classes()
    has_boxes = dataset.truth.labels.bincount(minlength=len(listed)) > 0
    is_rare = judgement.raw.labels.bincount(minlength=len(listed)) < _UNLABELLED_DETECTIONS
    return has_boxes | (listed & is_rare & (2 * has_boxes.sum() > listed.sum()))
