"""The statistical models that a calibration is made of. Their fields are plain values."""

from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cached_property
from typing import Self, TypeVar

import torch
import torch.nn.functional as F
from torch import Tensor

Features = dict[str, Tensor]
# A Gaussian prior on the weights of standardised features: it matters only when data is scarce.
_PRIOR_PRECISION = 4.0
_DEGREES_OF_FREEDOM = (1.0, 100.0)
_SHRINKAGE = 0.03  # of a correlation matrix, so that few vectors are enough to invert it
M = TypeVar("M")


@dataclass(frozen=True)
class Linear:
    """A linear model that does not extrapolate."""

    weights: dict[str, float]
    bias: float
    ranges: dict[str, list[float]] = field(default_factory=dict)
    """The least and greatest value that the fit saw of each feature, and under "" of the result."""

    def __call__(self, features: Features) -> Tensor:
        terms = [w * self._clamp(name, features[name]) for name, w in self.weights.items()]
        return self._clamp("", torch.stack(terms).sum(0) + self.bias)

    def _clamp(self, name: str, values: Tensor) -> Tensor:
        return values.clamp(*self.ranges[name]) if name in self.ranges else values


@dataclass(frozen=True)
class SpreadModel:
    """Each edge's error is Student-t, with a scale whose logarithm is linear in the features."""

    log_scale: Linear
    degrees_of_freedom: float
    per_side: bool = False
    """Whether that is the scale as a fraction of the box's side, and not as a length."""

    def scale(self, features: Features) -> Tensor:
        return (self.log_scale(features) + (features["size"] if self.per_side else 0)).exp()

    @classmethod
    def fit(cls, features: Features, errors: Tensor, per_side: bool = False) -> Self:
        errors = errors / features["size"].exp() if per_side else errors
        squares, (low, high) = errors.double().square(), _DEGREES_OF_FREEDOM
        tails = torch.full((), -4.0, dtype=torch.float64, requires_grad=True)

        def nll(log_scale: Tensor) -> Tensor:
            nu, log_scale = low + (high - low) * tails.sigmoid(), log_scale.clamp(min=-12)
            constant = torch.lgamma(nu / 2) - torch.lgamma((nu + 1) / 2) + nu.log() / 2
            tail = (squares * torch.exp(-2 * log_scale) / nu).log1p().sum()
            return errors.numel() * constant + log_scale.sum() + (nu + 1) / 2 * tail

        log_scale = _fit(features, nll, tails)
        return cls(log_scale, low + (high - low) * tails.sigmoid().item(), per_side)


def fit_logistic(features: Features, outcomes: Tensor) -> Linear:
    """The log-odds of `outcomes`."""
    bce = F.binary_cross_entropy_with_logits
    return _fit(features, lambda logits: bce(logits, outcomes.double(), reduction="sum"))


def fit_poisson(features: Features, counts: Tensor, exposure: Tensor) -> Linear:
    """The logarithm of the expected `counts` for each unit of `exposure`."""
    return _fit(features, lambda log_rate: (exposure * log_rate.exp() - counts * log_rate).sum())


@dataclass(frozen=True)
class Ridge:
    """A linear model of many unnamed features, whose result stays within what the fit saw."""

    weights: list[float]
    bias: float
    range: list[float]

    def __call__(self, features: Tensor) -> Tensor:
        return (features.double() @ self._weights + self.bias).clamp(*self.range).float()

    @cached_property
    def _weights(self) -> Tensor:
        return torch.tensor(self.weights, dtype=torch.float64, device="cpu")

    @classmethod
    def fit(cls, features: Tensor, target: Tensor, weight: Tensor, penalty: float) -> Self:
        """Least squares, with `penalty` on the weights of the standardised features."""
        features, target = features[weight > 0].double(), target[weight > 0].double()
        weight = (weight[weight > 0] / weight[weight > 0].mean()).double()
        mean, centre = weight @ features / weight.sum(), weight @ target / weight.sum()
        gain = _inverse_deviation(features)
        z = (features - mean) * gain
        gram = (z.T * weight) @ z + penalty * torch.eye(len(gain))
        weights = torch.linalg.solve(gram, (z.T * weight) @ (target - centre)) * gain
        seen = [target.min().item(), target.max().item()]
        return cls(weights.tolist(), (centre - weights @ mean).item(), seen)


@dataclass(frozen=True)
class Mahalanobis:
    """The distance from a set of vectors, in units of their own spread."""

    mean: list[float]
    whitening: list[list[float]]

    def __call__(self, vectors: Tensor) -> Tensor:
        return self.whitened(vectors).norm(dim=1)

    def whitened(self, vectors: Tensor) -> Tensor:
        """The principal components, each in units of its standard deviation."""
        mean, whitening = self._tensors
        return (vectors - mean) @ whitening

    @cached_property
    def _tensors(self) -> tuple[Tensor, Tensor]:
        return torch.tensor(self.mean, device="cpu"), torch.tensor(self.whitening, device="cpu")

    @classmethod
    def fit(cls, vectors: Tensor, components: int | None = None) -> Self:
        """With all principal components, or with only the largest ones."""
        mean, gain = vectors.double().mean(0), _inverse_deviation(vectors.double())
        z = (vectors - mean) * gain
        variance, axes = torch.linalg.eigh(z.T @ z / len(z))
        whitening = gain[:, None] * axes / (variance + _SHRINKAGE).sqrt()
        return cls(mean.tolist(), _short(whitening[:, -(components or len(gain)) :]))


def cross_fit(
    fit: Callable[[Tensor], M], predict: Callable[[M], Tensor], fold: Tensor
) -> tuple[M, Tensor]:
    """The model of all rows, and for each row the prediction of a model that never saw its fold.

    `fit` takes a mask of the rows, and `predict` gives a value for every row.
    """
    model = fit(torch.ones_like(fold, dtype=torch.bool))
    held_out = predict(model).clone()
    for number in fold.unique():
        held_out[fold == number] = predict(fit(fold != number))[fold == number]
    return model, held_out


def _inverse_deviation(table: Tensor) -> Tensor:
    """A feature that never varies, such as a single model's epistemic spread, gets no weight."""
    deviation = table.std(0).nan_to_num(0)
    return torch.where(deviation > 1e-5, 1 / deviation, 0)


def _short(values: Tensor) -> list[list[float]]:
    """With just the digits of a float32, which halves the file."""
    return values.float().numpy().astype(str).astype(float).tolist()


@torch.enable_grad()
def _fit(features: Features, nll: Callable[[Tensor], Tensor], *others: Tensor) -> Linear:
    table = torch.stack(list(features.values()), dim=-1).double()
    mean, gain = table.flatten(0, -2).mean(0), _inverse_deviation(table.flatten(0, -2))
    standardised = (table - mean) * gain
    weights = table.new_zeros(len(features), requires_grad=True)
    bias = table.new_zeros((), requires_grad=True)
    optimizer = torch.optim.LBFGS(
        [weights, bias, *others], max_iter=300, history_size=20, line_search_fn="strong_wolfe"
    )

    def objective() -> Tensor:
        optimizer.zero_grad()
        prior = _PRIOR_PRECISION / 2 * weights.square().sum()
        loss = (nll(standardised @ weights + bias) + prior) / len(table)
        loss.backward()
        return loss

    optimizer.step(objective)
    plain = (weights * gain).detach()
    seen = features | {"": standardised @ weights + bias}
    ranges = {name: [values.min().item(), values.max().item()] for name, values in seen.items()}
    named = dict(zip(features, plain.tolist(), strict=True))
    return Linear(named, (bias - plain @ mean).item(), ranges)
