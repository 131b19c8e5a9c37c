"""Ordering images by uncertainty, to choose what to label next."""

import math
from pathlib import Path

from yolov8_uq.outputs.writers import Job, Result, TableWriter
from yolov8_uq.uncertainty.measures import comparable


class RankingWriter(TableWriter):
    """One row for each file, most uncertain first. A video has that of its most uncertain frame."""

    file_name = "ranking.csv"

    def __init__(self, job: Job) -> None:
        super().__init__(job)
        self.best: dict[Path, tuple[float, int | None, int]] = {}

    def uncertainty(self, result: Result) -> float:
        """That of the most uncertain detection. Images without one come last, with no value."""
        values = comparable(result.found, self.job.rank_by).tolist()
        return max((value for value in values if not math.isnan(value)), default=-math.inf)

    def add(self, result: Result) -> None:
        value = self.uncertainty(result)
        if result.file not in self.best or value > self.best[result.file][0]:
            self.best[result.file] = value, result.frame, len(result.found)

    def finish(self) -> None:
        for file, (value, frame, count) in sorted(self.best.items(), key=lambda row: -row[1][0]):
            shown = float(f"{value:.6g}") if value > -math.inf else None
            row = {"picture": self.job.pictures[file], "detections": count, self.job.rank_by: shown}
            self.write(file, frame, {name: [cell] for name, cell in row.items()})
