"""The two models of a calibration, each linear in named features and fitted by likelihood."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Self

import torch
import torch.nn.functional as F
from torch import Tensor

Features = dict[str, Tensor]
# A Gaussian prior on the weights of standardised features: it matters only when data is scarce.
_PRIOR_PRECISION = 4.0
_DEGREES_OF_FREEDOM = (1.0, 100.0)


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
        errors, (low, high) = errors.double(), _DEGREES_OF_FREEDOM
        tails = torch.full((), -4.0, dtype=torch.float64, requires_grad=True)

        def nll(log_scale: Tensor) -> Tensor:
            student = torch.distributions.StudentT(low + (high - low) * tails.sigmoid())
            standardised = errors * torch.exp(-log_scale.clamp(-12, 12))
            return (log_scale.clamp(min=-12) - student.log_prob(standardised)).sum()

        log_scale = _fit(features, nll, tails)
        return cls(log_scale, low + (high - low) * tails.sigmoid().item(), per_side)


def fit_logistic(features: Features, outcomes: Tensor) -> Linear:
    """The log-odds of `outcomes`."""
    bce = F.binary_cross_entropy_with_logits
    return _fit(features, lambda logits: bce(logits, outcomes.double(), reduction="sum"))


@torch.enable_grad()
def _fit(features: Features, nll: Callable[[Tensor], Tensor], *others: Tensor) -> Linear:
    table = torch.stack(list(features.values()), dim=-1).double()
    deviation, mean = torch.std_mean(table.flatten(0, -2), dim=0)
    # A feature that never varies, such as a single model's epistemic spread, gets no weight.
    gain = torch.where(deviation > 1e-5, 1 / deviation, 0)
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
