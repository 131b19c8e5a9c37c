"""Recipes that vary only the towers' last layers, as offsets to one vector of their weights."""

import math
from dataclasses import dataclass

import torch
from torch import Tensor, nn

from yolov8_uq.errors import require
from yolov8_uq.model.detector import Detector
from yolov8_uq.model.head import HeadOutput
from yolov8_uq.training.recipes.base import Draws, Images, Recipe, Run

_START_FRACTION = 0.3  # of the prior's standard deviation
# Adam moves a parameter by about the learning rate at each step: right for a weight, but far too
# slow for a logarithm. So the logarithms are stored divided by this.
_LOG_GAIN = 30.0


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
    """Several sets of last layers, with optional repulsion in function space (thesis 2.1.3)."""

    def __init__(self, config: LastLayerEnsembleConfig, model: Detector) -> None:
        super().__init__()
        self.config = config
        noise = torch.randn(config.heads, count_weights(model))
        self.offsets = nn.Parameter(config.start_sigma * noise)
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
    """Mean-field variational inference (thesis 2.1.2 and chapter 6).

    The detection loss is a mean over objects, and stands for one object's negative log-likelihood.
    The ELBO for each object is therefore that loss, plus the KL divergence over their number.
    """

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


def count_weights(model: Detector) -> int:
    return sum(tensor.numel() for tensor in model.head.last_layers().values())


def are_learning(model: Detector) -> bool:
    """If the model's own last layers learn, they are the mean, and offsets only the spread."""
    return all(tensor.requires_grad for tensor in model.head.last_layers().values())


def outputs_with(model: Detector, images: Tensor, offsets: Tensor) -> list[HeadOutput]:
    """One output for each row of `offsets` [M, P] added to the last layers, from one pass."""
    hidden = model.head.hidden(model.features(images))
    return [model.head.read(hidden, _moved(model, offset)) for offset in offsets]


@torch.no_grad()
def draws_with(model: Detector, offsets: Tensor) -> Draws:
    layers = [_moved(model, offset) for offset in offsets]
    return {f"head.{name}": torch.stack([own[name] for own in layers]).cpu() for name in layers[0]}


def _moved(model: Detector, offset: Tensor) -> dict[str, Tensor]:
    layers = model.head.last_layers()
    parts = offset.split([tensor.numel() for tensor in layers.values()])
    return {n: t + part.view(t.shape) for (n, t), part in zip(layers.items(), parts, strict=True)}
