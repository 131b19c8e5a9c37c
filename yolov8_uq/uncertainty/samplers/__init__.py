"""Samplers: the only part after training that runs a network."""

from yolov8_uq.uncertainty.samplers.base import Sampler, SinglePass, as_sampler
from yolov8_uq.uncertainty.samplers.ensemble import Ensemble
from yolov8_uq.uncertainty.samplers.external import ExternalDetector
from yolov8_uq.uncertainty.samplers.mc_dropout import MCDropout
from yolov8_uq.uncertainty.samplers.tta import TTA
from yolov8_uq.uncertainty.samplers.weight_draws import WeightDraws

__all__ = [
    "TTA",
    "Ensemble",
    "ExternalDetector",
    "MCDropout",
    "Sampler",
    "SinglePass",
    "WeightDraws",
    "as_sampler",
]
