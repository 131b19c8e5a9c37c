"""Mean-field variational inference over the last layers (thesis 2.1.2 and chapter 6).

The detection loss is a mean over objects, and stands for one object's negative log-likelihood.
The ELBO for each object is therefore that loss, plus the KL divergence over the number of objects.
"""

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

_START_FRACTION = 0.3  # of the prior's standard deviation
# Adam moves a parameter by about the learning rate at each step: right for a weight, but far too
# slow for a logarithm. So the logarithms are stored divided by this.
_LOG_GAIN = 30.0


@dataclass(frozen=True)
class LastLayerVIConfig:
    prior_sigma: float = 0.03
    """The prior's standard deviation, about the detector's own last layers."""
    anneal_share: float = 0.5
    """The weight of the KL divergence rises from 0 to 1 over this fraction of the run."""
    samples: int = 20
    """How many draws to store."""

    def __post_init__(self) -> None:
        require(0 < self.prior_sigma < math.inf, "last_layer_vi.prior_sigma must be above 0")
        require(0 <= self.anneal_share <= 1, "last_layer_vi.anneal_share must lie from 0 to 1")
        require(self.samples >= 2, "last_layer_vi.samples must be at least 2")

    def build(self, model: Detector, run: Run) -> Recipe:
        return LastLayerVI(self, model, run)


class MeanField(nn.Module):
    """Independent Gaussians, beside a prior with mean 0."""

    def __init__(self, size: int, prior_sigma: float) -> None:
        super().__init__()
        self.prior_sigma = prior_sigma
        self.mean = nn.Parameter(torch.zeros(size))
        self.log_share = nn.Parameter(torch.full((size,), math.log(_START_FRACTION) / _LOG_GAIN))

    @property
    def sigma(self) -> Tensor:
        return self.prior_sigma * (_LOG_GAIN * self.log_share).exp()

    def sample(self, count: int) -> Tensor:
        """[count, size], reparameterised so that gradients reach the mean and the spread."""
        return self.mean + self.sigma * torch.randn_like(self.mean.expand(count, -1))

    def kl_divergence(self) -> Tensor:
        second_moment = (self.sigma.square() + self.mean.square()) / self.prior_sigma**2
        return ((second_moment - 1) / 2 - _LOG_GAIN * self.log_share).sum()


class LastLayerVI(Recipe):
    def __init__(self, config: LastLayerVIConfig, model: Detector, run: Run) -> None:
        super().__init__()
        self.config, self.run = config, run
        self.offset = MeanField(count_weights(model), config.prior_sigma)
        self.offset.mean.requires_grad_(not are_learning(model))

    def predict(self, model: Detector, images: Tensor) -> list[HeadOutput]:
        return outputs_with(model, images, self.offset.sample(1))

    def penalties(
        self, model: Detector, images: Tensor, outputs: list[HeadOutput], epoch: float
    ) -> dict[str, Tensor]:
        annealing = self.config.anneal_share * self.run.epochs
        weight = min(1, epoch / annealing) if annealing else 1
        return {"kl": weight * self.offset.kl_divergence() / self.run.objects}

    def draws(self, averaged: Detector, live: Detector, images: Images) -> Draws:
        return draws_with(averaged, self.offset.sample(self.config.samples))
