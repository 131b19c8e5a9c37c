"""A last-layer ensemble, with optional repulsion in function space (thesis 2.1.3)."""

import math
from dataclasses import dataclass

import torch
from torch import Tensor, nn

from yolov8_uq.errors import require
from yolov8_uq.model.detector import Detector
from yolov8_uq.model.head import HeadOutput
from yolov8_uq.training.recipes.base import Draws, Images, Recipe, Run
from yolov8_uq.training.recipes.last_layers import (
    are_learning,
    count_weights,
    draws_with,
    outputs_with,
)


@dataclass(frozen=True)
class LastLayerEnsembleConfig:
    heads: int = 5
    """Sets of last layers."""
    start_sigma: float = 0.03
    """The standard deviation of the noise by which their weights differ at the start."""
    repulsion: float = 0.0
    """The weight of the term that pushes their outputs apart."""

    def __post_init__(self) -> None:
        require(self.heads >= 2, "last_layer_ensemble.heads must be at least 2")
        require(0 < self.start_sigma < math.inf, "last_layer_ensemble.start_sigma must be above 0")
        require(0 <= self.repulsion < math.inf, "last_layer_ensemble.repulsion must be 0 or more")

    def build(self, model: Detector, run: Run) -> Recipe:
        return LastLayerEnsemble(self, model)


class LastLayerEnsemble(Recipe):
    def __init__(self, config: LastLayerEnsembleConfig, model: Detector) -> None:
        super().__init__()
        self.config = config
        self.offsets = nn.Parameter(
            config.start_sigma * torch.randn(config.heads, count_weights(model))
        )
        self.centred = are_learning(model)

    def predict(self, model: Detector, images: Tensor) -> list[HeadOutput]:
        return outputs_with(model, images, self._offsets())

    def penalties(
        self, model: Detector, images: Tensor, outputs: list[HeadOutput], epoch: float
    ) -> dict[str, Tensor]:
        if not self.config.repulsion:
            return {}
        return {"repulsion": self.config.repulsion * log_density(_functions(outputs)).mean()}

    def draws(self, averaged: Detector, live: Detector, images: Images) -> Draws:
        return draws_with(averaged, self._offsets())

    def _offsets(self) -> Tensor:
        return self.offsets - self.offsets.mean(0) if self.centred else self.offsets


def log_density(particles: Tensor) -> Tensor:
    """[M] a kernel estimate, up to a constant, of the density at each of M particles [M, D].

    Each entry moves its own particle only, so descending on it is the repulsive force of eq. 2.17.
    The bandwidth is the median heuristic's.
    """
    centred = particles - particles.detach().mean(0)  # or the products below would cancel
    norms, others = centred.square().sum(1), centred.detach()
    distances = norms[:, None] - 2 * centred @ others.T + norms.detach()
    pairs = torch.triu_indices(len(centred), len(centred), 1, device=centred.device).unbind()
    bandwidth = distances.detach()[pairs].median().clamp(min=1e-12) / math.log(len(centred))
    return torch.logsumexp(-distances / bandwidth, dim=1)


def _functions(outputs: list[HeadOutput]) -> Tensor:
    """[M, D] each head's probabilities and boxes. A box counts as far as there is an object."""
    probs = torch.stack([output.class_logits.float().sigmoid() for output in outputs])
    boxes_grid = torch.stack([output.boxes_px() / output.strides for output in outputs])
    presence = probs.detach().mean(0).amax(-1, keepdim=True)
    return torch.cat([probs.flatten(1), (presence * boxes_grid).flatten(1)], dim=1)
