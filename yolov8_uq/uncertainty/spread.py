"""The distribution of a box's edge errors."""

import math
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

_SUMMARY_LEVEL = 0.9


@dataclass(frozen=True, eq=False)
class EdgeSpread:
    """Student-t errors about the predicted edges; Gaussian if the degrees of freedom are infinite."""

    scale: Tensor  # [N, 4] px
    degrees_of_freedom: float = math.inf

    def half_width(self, level: float) -> Tensor:
        """[N, 4] of each edge's central interval that holds `level`."""
        return self.scale * float(self._standard.ppf((1 + level) / 2))

    def gaussian_sigma(self) -> Tensor:
        """The Gaussian with the same 90% interval. Tails this heavy may have no variance."""
        return self.half_width(_SUMMARY_LEVEL) / EdgeSpread(torch.ones(())).half_width(
            _SUMMARY_LEVEL
        )

    def log_density(self, errors: Tensor) -> Tensor:
        standardised = (errors / self.scale).double().numpy()
        return torch.from_numpy(self._standard.logpdf(standardised)) - self.scale.log()

    def standard_quantiles(self, levels: Tensor) -> Tensor:
        return torch.from_numpy(self._standard.ppf(levels.double().numpy())).float()

    @property
    def _standard(self) -> Any:
        from scipy import stats

        return (
            stats.norm if math.isinf(self.degrees_of_freedom) else stats.t(self.degrees_of_freedom)
        )
