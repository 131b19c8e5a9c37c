"""`yolov8-uq audit`: list the labels that are probably wrong, and the objects that have none."""

import logging
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import pandas as pd

from yolov8_uq.audit.issues import find_issues
from yolov8_uq.audit.page import page
from yolov8_uq.commands.arguments import parse
from yolov8_uq.data.dataset import Dataset
from yolov8_uq.data.loader import default_workers
from yolov8_uq.errors import require
from yolov8_uq.files import write_text
from yolov8_uq.folders import claim
from yolov8_uq.hardware import resolve_device
from yolov8_uq.metrics.coco_map import Caps
from yolov8_uq.model.runs import RunFacts
from yolov8_uq.predictor import Predictor
from yolov8_uq.seeding import seeded
from yolov8_uq.settings import several
from yolov8_uq.structures import Boxes, Detections
from yolov8_uq.study.results import write_table
from yolov8_uq.study.sources import Source, SourceConfig, detect_all

log = logging.getLogger(__name__)


@dataclass(frozen=True, kw_only=True)
class AuditConfig(SourceConfig):
    """Find missing, misplaced and spurious labels, and wrong classes. The data is only read."""

    out: Path
    """The folder for issues.csv and index.html."""


def main(arguments: Sequence[str]) -> None:
    audit(parse(AuditConfig, "audit", arguments))


def audit(config: AuditConfig, predictor: Predictor | None = None) -> pd.DataFrame:
    """The rows of `issues.csv`, by `predictor`, or else by the detector that `config` names."""
    require(config.calibration is None, "audit fits its own probabilities; leave calibration out")
    with claim(config.out, "issues.csv", "index.html"):
        dataset = config.dataset()
        log.info("Auditing %s", dataset.summary())
        source = predictor or config.source(dataset)
        note = _training_note(dataset, config.checkpoints() if config.weights else [])
        dataset = dataset.with_unknown(several(config.unknown_classes)).with_classes(source.classes)
        found, weak = detect(source, dataset, default_workers(resolve_device(config.device)))
        with seeded(config.seed):
            write_table(table := find_issues(dataset, found, weak), config.out / "issues.csv")
        summary = f"{(table.probability > 0.5).sum()} issues have a probability above 0.5. {note}"
        write_text(config.out / "index.html", page(table, dataset, summary))
    log.info("%s\nSee %s and issues.csv beside it", summary, config.out / "index.html")
    return table


def detect(source: Source, dataset: Dataset, workers: int = 0) -> tuple[Detections, Boxes]:
    """The raw detections, and the boxes down to a very low score."""
    found, weak, _ = detect_all(source, dataset, workers, Caps.of(dataset.truth).per_image)
    return found, weak


def _training_note(dataset: Dataset, checkpoints: list[Path]) -> str:
    runs = [run.images if run else [] for run in map(RunFacts.read, checkpoints)]
    trained, risk = set().union(*runs), "A model repeats the label errors that it was trained on."
    if trained and (seen := sum(digest in trained for digest in dataset.image_digests())):
        return f"Warning: the model was trained on {seen} of these {len(dataset)} images. {risk}"
    unknown = f"It is not known which images the detector has seen. {risk}"
    return "The checkpoints record none of these image files." if runs and all(runs) else unknown
