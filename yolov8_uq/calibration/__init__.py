"""Making scores and spreads mean what they say, from labelled images."""

from yolov8_uq.calibration.calibration import BASELINES, Calibration, fit_calibration

__all__ = ["BASELINES", "Calibration", "fit_calibration"]
