"""What a calibration expects of a whole set of unlabelled images."""

import math
from collections import Counter
from collections.abc import Iterable

import torch

from yolov8_uq.calibration.calibration import Calibration
from yolov8_uq.calibration.images import FALSE_ALARMS
from yolov8_uq.errors import InputError
from yolov8_uq.structures import CalibratedDetections, Detections

_MOST_OUT_OF_RANGE = 0.1  # One image in a hundred is out of range by chance.
_MOST_SHIFT = 0.5


class Verdict:
    """Sums up a calibrated predictor's results, one for each image. Print it to read it."""

    def __init__(self, calibration: Calibration | None, results: Iterable[Detections] = ()) -> None:
        if not (calibration and calibration.image_model):
            raise InputError("a verdict needs a calibration of format version 2; calibrate again")
        self._errors = calibration.image_model.errors
        self._totals, self._signatures = Counter[str](), torch.zeros((), dtype=torch.float64)
        for found in results:
            self.add(found)

    def add(self, found: Detections) -> None:
        assert isinstance(found, CalibratedDetections)
        signature = torch.tensor(found.signature, dtype=torch.float64)
        self._signatures = self._signatures + signature
        self._totals.update(
            {
                "images": 1,
                "boxes": len(found),
                "correct": found.scores.sum().item(),
                "misses": found.expected_misses,
                "unfamiliar": found.unfamiliar,
                "out_of_range": found.out_of_range,
                "squares": signature.square().sum().item(),
            }
        )

    @property
    def precision(self) -> tuple[float, float, float]:
        """The expected precision, and the two ends of its 95% interval."""
        return self._rate("precision", self._totals["boxes"])

    @property
    def recall(self) -> tuple[float, float, float]:
        """The expected recall, and the two ends of its 95% interval."""
        return self._rate("recall", self._totals["correct"] + self._totals["misses"])

    @property
    def trusted(self) -> bool:
        """False if the images are unlike the calibration's images and their degraded copies.

        One by one, images of another domain can pass for degraded ones. But they all differ in the
        same direction, which shows in the mean product of two signatures. For the calibration's
        images that is 0. One image has no such product, so it must be familiar.
        """
        totals, images = self._totals, self._totals["images"]
        if images < 2:
            return not (totals["unfamiliar"] or totals["out_of_range"])
        products = self._signatures.square().sum().item() - totals["squares"]
        shift = products / (len(self._signatures) * images * (images - 1))
        return shift <= _MOST_SHIFT and totals["out_of_range"] <= _MOST_OUT_OF_RANGE * images

    def __str__(self) -> str:
        totals, rates = self._totals, {"precision": self.precision, "recall": self.recall}
        lines = [
            f"Expected {name}: {value:.2f} (95% interval {low:.2f} to {high:.2f})"
            for name, (value, low, high) in rates.items()
            if not math.isnan(value)
        ]
        lines += [
            f"Expected missed objects: {totals['misses']:.0f}",
            f"Unfamiliar images: {int(totals['unfamiliar'])} of {totals['images']} "
            f"({FALSE_ALARMS:.0%} by chance)",
        ]
        if not self.trusted:
            lines.append(
                "These estimates cannot be trusted: the images are unlike anything that the "
                "calibration was fitted on. Label some of them, and calibrate on those."
            )
        return "\n".join(lines)

    def _rate(self, name: str, whole: float) -> tuple[float, float, float]:
        if not whole:
            return math.nan, math.nan, math.nan
        totals, (clean, degraded, of_one) = self._totals, self._errors[name]
        value, images = totals["correct"] / whole, totals["images"]
        lasting = degraded if totals["unfamiliar"] > 3 * FALSE_ALARMS * images else clean
        half_width = 1.96 * math.hypot(lasting, of_one / math.sqrt(images))
        return value, max(0, value - half_width), min(1, value + half_width)
