"""Samplers: the only part after training that runs a network."""

from yolov8_uq.uncertainty.samplers.base import Sampler, SinglePass, as_sampler
from yolov8_uq.uncertainty.samplers.ensemble import Ensemble
from yolov8_uq.uncertainty.samplers.mc_dropout import MCDropout

__all__ = ["Ensemble", "MCDropout", "Sampler", "SinglePass", "as_sampler"]
