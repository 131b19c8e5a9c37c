"""Making scores and spreads mean what they say, from labelled images."""

from yolov8_uq.calibration.calibration import Calibration, fit_calibration

__all__ = ["Calibration", "fit_calibration"]
