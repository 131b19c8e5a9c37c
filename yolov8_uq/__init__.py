"""YOLOv8 with aleatoric and epistemic uncertainty for every box's position and class."""

from yolov8_uq.calibration import Verdict
from yolov8_uq.errors import InputError
from yolov8_uq.model.checkpoint import load_model, save_model
from yolov8_uq.ops.clustering import cluster_boxes
from yolov8_uq.predictor import Predictor
from yolov8_uq.structures import Detections
from yolov8_uq.uncertainty.rules import FusionConfig
from yolov8_uq.uncertainty.samplers import TTA, Ensemble, ExternalDetector, MCDropout, WeightDraws

__version__ = "0.2.0"
__all__ = [
    "TTA",
    "Detections",
    "Ensemble",
    "ExternalDetector",
    "FusionConfig",
    "InputError",
    "MCDropout",
    "Predictor",
    "Verdict",
    "WeightDraws",
    "cluster_boxes",
    "load_model",
    "save_model",
]
