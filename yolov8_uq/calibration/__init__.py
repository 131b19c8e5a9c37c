"""Making scores and spreads mean what they say, and estimating what was missed."""

from yolov8_uq.calibration.calibration import Calibrated, Calibration
from yolov8_uq.calibration.fitting import BASELINES, Outcomes, fit_calibration
from yolov8_uq.calibration.verdict import Verdict

__all__ = ["BASELINES", "Calibrated", "Calibration", "Outcomes", "Verdict", "fit_calibration"]
