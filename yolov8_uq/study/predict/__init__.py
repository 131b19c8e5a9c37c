"""Uncertainty on your own images: pictures, detection files, and what to label next."""

from yolov8_uq.study.predict.job import PredictJob, predict

__all__ = ["PredictJob", "predict"]
