"""SWAG (Maddox et al. 2019; Campbell's lecture): a Gaussian fitted to one run's iterates."""

import copy
import math
from collections.abc import Iterable
from dataclasses import dataclass
from itertools import islice

import torch
from torch import Tensor, nn

from yolov8_uq.errors import require
from yolov8_uq.model.detector import Detector
from yolov8_uq.training.recipes.base import Draws, Images, Recipe, Run

_STATISTICS_STEPS = 12


@dataclass(frozen=True)
class SwagConfig:
    skip_epochs: int = 2
    """The weights are collected after every epoch but these first ones."""
    rank: int = 10
    """The most recent iterates that make up the low-rank part."""
    samples: int = 10
    """How many draws to store; each is as large as the model."""

    def __post_init__(self) -> None:
        require(self.skip_epochs >= 0, "swag.skip_epochs cannot be negative")
        require(min(self.rank, self.samples) >= 2, "swag.rank and swag.samples must be at least 2")

    def build(self, model: Detector, run: Run) -> Recipe:
        require(run.epochs >= self.skip_epochs + 2, "swag needs two epochs after swag.skip_epochs")
        learns = any(parameter.requires_grad for parameter in model.head.parameters())
        require(learns, "swag needs weights that move; use freeze: trunk or nothing")
        return Swag(self, model, run)


class Iterates(nn.Module):
    """Running moments of a vector, and its last deviations from the running mean."""

    count: Tensor
    mean: Tensor
    variance: Tensor
    deviations: Tensor

    def __init__(self, size: int, rank: int) -> None:
        super().__init__()
        self.register_buffer("count", torch.tensor(0))
        self.register_buffer("mean", torch.zeros(size))
        self.register_buffer("variance", torch.zeros(size))
        self.register_buffer("deviations", torch.zeros(rank, size))

    def add(self, vector: Tensor) -> None:
        """Welford's update, since the weights move by far less than their size."""
        seen, before = int(self.count), vector - self.mean
        self.mean += before / (seen + 1)
        self.variance += (before * (vector - self.mean) - self.variance) / (seen + 1)
        self.deviations[seen % len(self.deviations)] = vector - self.mean
        self.count += 1

    def sample(self) -> Tensor:
        """A draw whose covariance is half the diagonal one plus half the low-rank one."""
        deviations = self.deviations[: int(self.count)]
        low_rank = torch.randn_like(deviations[:, 0]) @ deviations / math.sqrt(len(deviations) - 1)
        diagonal = torch.randn_like(self.mean) * self.variance.clamp(min=0).sqrt()
        return self.mean + (diagonal + low_rank) / math.sqrt(2)


class Swag(Recipe):
    def __init__(self, config: SwagConfig, model: Detector, run: Run) -> None:
        super().__init__()
        self.config, self.run = config, run
        self.iterates = Iterates(len(_vector(model)), config.rank)

    def after_epoch(self, model: Detector, epoch: int) -> None:
        if epoch > self.config.skip_epochs:
            self.iterates.add(_vector(model))

    @torch.no_grad()
    def draws(self, averaged: Detector, live: Detector, images: Images) -> Draws:
        model, drawn = copy.deepcopy(live), []
        weights = _learning(model)
        # Frozen parts are in evaluation mode, and keep their statistics.
        norms = {
            name: module
            for name, module in model.named_modules()
            if isinstance(module, nn.BatchNorm2d | nn.SyncBatchNorm) and module.training
        }
        statistics = [f"{norm}.running_{kind}" for norm in norms for kind in ("mean", "var")]
        for _ in range(self.config.samples):
            parts = self.iterates.sample().split([weight.numel() for weight in weights.values()])
            for weight, part in zip(weights.values(), parts, strict=True):
                weight.copy_(part.view(weight.shape))
            batches = islice(images(), _STATISTICS_STEPS * self.run.accumulate)
            _refresh(model, norms.values(), batches)
            state = model.state_dict()
            state |= {name: self.run.world.mean(state[name]) for name in statistics}
            drawn.append({n: state[n].to("cpu", copy=True) for n in (*weights, *statistics)})
        return {name: torch.stack([own[name] for own in drawn]) for name in drawn[0]}


def _refresh(
    model: Detector, norms: Iterable[nn.BatchNorm2d | nn.SyncBatchNorm], batches: Iterable[Tensor]
) -> None:
    """Drawn weights shift every activation, so the statistics are measured again."""
    for norm in norms:
        norm.reset_running_stats()
        norm.momentum = None  # a plain mean over the batches
    for batch in batches:
        model.head.hidden(model.features(batch))


def _learning(model: Detector) -> dict[str, Tensor]:
    return {name: weight for name, weight in model.named_parameters() if weight.requires_grad}


def _vector(model: Detector) -> Tensor:
    return torch.cat([weight.detach().flatten() for weight in _learning(model).values()])
