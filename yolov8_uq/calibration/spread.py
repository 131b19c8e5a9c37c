"""The distribution of a box's edge errors."""

import math
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.distributions import Normal, StudentT

from yolov8_uq.ops.rows import Rows

_SUMMARY_LEVEL = 0.9


@dataclass(frozen=True, eq=False)
class EdgeSpread(Rows):
    """Student-t errors about the predicted edges; Gaussian with infinite degrees of freedom."""

    scale: Tensor  # [N, 4] px
    degrees_of_freedom: float = math.inf

    def half_width(self, level: float) -> Tensor:
        """[N, 4] of each edge's central interval that holds `level`."""
        upper = torch.tensor((1 + level) / 2, dtype=torch.float64, device="cpu")
        return self.scale * float(self.standard_quantiles(upper))

    def gaussian_sigma(self) -> Tensor:
        """The Gaussian with the same 90% interval. Tails this heavy may have no variance."""
        standard = EdgeSpread(torch.ones(()))
        return self.half_width(_SUMMARY_LEVEL) / standard.half_width(_SUMMARY_LEVEL)

    def log_density(self, errors: Tensor) -> Tensor:
        scale, tails = self.scale.double(), self.degrees_of_freedom
        law = Normal(0, scale, False) if math.isinf(tails) else StudentT(tails, 0, scale, False)
        return law.log_prob(errors.double())

    def standard_quantiles(self, levels: Tensor) -> Tensor:
        """The quantiles at scale 1."""
        if math.isinf(self.degrees_of_freedom):
            return torch.special.ndtri(levels).float()
        from scipy.special import stdtrit

        return torch.as_tensor(stdtrit(self.degrees_of_freedom, levels.double().numpy())).float()
