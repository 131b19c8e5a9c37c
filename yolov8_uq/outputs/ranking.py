"""Ordering images by uncertainty, to choose what to label next."""

import csv
import math
from typing import Literal, TextIO

from yolov8_uq.ops.boxes import relative_variance, variances
from yolov8_uq.outputs.writers import Result
from yolov8_uq.text import csv_text

Measure = Literal["aleatoric_box", "epistemic_box", "aleatoric_class", "epistemic_class"]


class ImageRanking:
    """An image is as uncertain as its most uncertain detection, with boxes relative to size."""

    def __init__(self, measure: Measure) -> None:
        self.measure = measure
        self.rows: list[tuple[float, str, str, int]] = []

    def add(self, result: Result, picture: str) -> None:
        found = result.found
        values = getattr(found, self.measure)
        if self.measure.endswith("_box"):
            covariance = getattr(found, self.measure.replace("_box", "_cov"))
            values = relative_variance(variances(covariance), found.boxes)
        worst = float(values.max()) if len(found) else -math.inf
        self.rows.append((worst, result.file, picture, len(found)))

    def write(self, file: TextIO) -> None:
        """Most uncertain first; images without detections come last, with no value."""
        table = csv.writer(file, lineterminator="\n")
        table.writerow(["file", "picture", "detections", self.measure])
        for value, *names, count in sorted(self.rows, key=lambda row: -row[0]):
            table.writerow([*map(csv_text, names), count, f"{value:.6g}" if count else ""])
