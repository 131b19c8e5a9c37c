"""What is said about whole images: `images.csv` and `ranking.csv`."""

import math
from pathlib import Path

from yolov8_uq.calibration import Verdict
from yolov8_uq.outputs.writers import Job, Result, TableWriter
from yolov8_uq.structures import CalibratedDetections, Detections
from yolov8_uq.uncertainty.measures import comparable

MISTAKES = "expected_mistakes"


class ImagesWriter(TableWriter):
    """One row for each image, from a calibration that has a model of whole images."""

    file_name = "images.csv"

    def __init__(self, job: Job, verdict: Verdict) -> None:
        super().__init__(job)
        self.verdict = verdict

    def add(self, result: Result) -> None:
        found = result.found
        assert isinstance(found, CalibratedDetections)
        row = {"detections": len(found), "expected_correct": found.scores.sum().item()}
        for name in ("expected_misses", "expected_recall", "novelty", "unfamiliar", "out_of_range"):
            row[name] = getattr(found, name)
        self.verdict.add(found)
        shown = {n: [float(f"{v:.6g}") if isinstance(v, float) else v] for n, v in row.items()}
        self.write(result.file, result.frame, shown)


class RankingWriter(TableWriter):
    """One row for each file, to label next from the top. A video has that of its worst frame."""

    file_name = "ranking.csv"

    def __init__(self, job: Job) -> None:
        super().__init__(job)
        self.best: dict[Path, tuple[float, int | None, int]] = {}

    def add(self, result: Result) -> None:
        found, measure = result.found, self.job.rank_by
        if measure == MISTAKES:
            value = expected_mistakes(found)
        else:  # An image is as uncertain as its worst box. One without boxes comes last.
            values = comparable(found, measure).tolist()
            value = max((value for value in values if not math.isnan(value)), default=-math.inf)
        if result.file not in self.best or value > self.best[result.file][0]:
            self.best[result.file] = value, result.frame, len(found)

    def finish(self) -> None:
        for file, (value, frame, count) in sorted(self.best.items(), key=lambda row: -row[1][0]):
            shown = float(f"{value:.6g}") if value > -math.inf else None
            row = {"picture": self.job.pictures[file], "detections": count, self.job.rank_by: shown}
            self.write(file, frame, {name: [cell] for name, cell in row.items()})


def expected_mistakes(found: Detections) -> float:
    """The wrong boxes and the missed objects that a calibration expects in one image."""
    assert isinstance(found, CalibratedDetections)
    return (1 - found.scores).sum().item() + found.expected_misses
