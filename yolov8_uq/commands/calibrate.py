"""Fitting a calibration on a labelled split."""

import logging
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from tqdm import tqdm

from yolov8_uq.calibration import Calibration, fit_calibration
from yolov8_uq.commands.arguments import parse
from yolov8_uq.data.chunks import Chunks
from yolov8_uq.data.corruptions import CLEAN
from yolov8_uq.data.formats import load_dataset
from yolov8_uq.data.loader import default_workers, in_workers
from yolov8_uq.errors import InputError, require
from yolov8_uq.metrics.judgement import Judgement
from yolov8_uq.predictor import PipelineConfig
from yolov8_uq.structures import Detections

log = logging.getLogger(__name__)


@dataclass(frozen=True, kw_only=True)
class CalibrateConfig(PipelineConfig):
    """Fit probabilities, box spreads and conformal intervals on labelled images."""

    data: Path
    """A data.yaml, a COCO JSON file, or the root folder of a COCO, YOLO or VOC data set."""
    out: Path
    """The calibration file to write."""
    split: str = "val"
    """The split to fit on: best one that the model was not trained on."""
    level: float = 0.9
    """How often all four true edges are to lie within the conformal margins."""

    def __post_init__(self) -> None:
        super().__post_init__()
        require(0 < self.level < 1, "level must lie between 0 and 1")
        require(self.calibration is None, "calibrate starts from raw scores; leave calibration out")


def main(arguments: Sequence[str]) -> None:
    config = parse(CalibrateConfig, "calibrate", arguments)
    calibration = calibrate(config)
    print(f"Fitted on {len(calibration.images)} images. Use it with --calibration {config.out}")


def calibrate(config: CalibrateConfig) -> Calibration:
    if config.out.exists():
        try:
            Calibration.load(config.out)
        except InputError:
            raise InputError(
                f"{config.out}: exists and is no calibration; name a new file"
            ) from None
    predictor = config.predictor()
    dataset = load_dataset(config.data, config.split).with_classes(predictor.classes)
    log.info("Fitting on %s", dataset.summary())
    chunks, parts = Chunks(dataset), []
    units = [(CLEAN, chunk) for chunk in range(len(chunks))]
    loaded = in_workers(chunks, units, default_workers(predictor.device))
    for chunk, images in enumerate(tqdm(loaded, "detecting", len(units), disable=None)):
        parts.append(chunks.renumber(config.fuse(predictor.sample(images)), chunk))

    judgement = Judgement.of(Detections.merge(parts), dataset)
    calibration = fit_to_judgement(judgement, config.level, config.confidence, predictor.identity)
    calibration.save(config.out)
    return calibration


def fit_to_judgement(
    judgement: Judgement, level: float, confidence: float, predictor: dict[str, Any]
) -> Calibration:
    return fit_calibration(
        judgement.raw,
        judgement.dataset.sizes,
        judgement.errors_px(),
        judged=~judgement.matches.ignored,
        level=level,
        confidence=confidence,
        predictor=predictor,
        images=judgement.dataset.image_digests(),
    )
