"""The epistemic head: in one pass, what a whole sampler would say about a box.

It follows Structured Uncertainty Prediction Networks (Campbell's lecture): a Gaussian is given by
its mean and the Cholesky factor of its precision, which makes its density cheap and always valid.
"""

from typing import NamedTuple

import torch
from torch import Tensor

from yolov8_uq.model.aleatoric import LOG_VARIANCE_RANGE, AnchorNetwork
from yolov8_uq.structures import HeadOutput

# Before training, both kinds of doubt are about a seventh of the aleatoric ones.
_START = -2.0


class Distilled(NamedTuple):
    shift_grid: Tensor  # [N, 4] from the detector's box to the sampler's mean
    cholesky: Tensor  # [N, 4, 4] lower triangular L; the precision of the edges is L L^T
    epistemic_share: Tensor  # [N] the part of the class entropy that is epistemic

    def covariance_grid(self) -> Tensor:
        identity = torch.eye(4, device=self.cholesky.device)
        inverse = torch.linalg.solve_triangular(self.cholesky, identity, upper=False)
        return inverse.mT @ inverse


class EpistemicHead(AnchorNetwork):
    def __init__(self, features: int) -> None:
        super().__init__(features, outputs=4 + 4 + 6 + 1)

    def forward(self, output: HeadOutput) -> Distilled:
        prior, outputs = self.read(output, "edges")
        shift, correction, below, share = outputs.split([4, 4, 6, 1], dim=1)
        log_variance = (prior + _START + correction).clamp(*LOG_VARIANCE_RANGE)
        unit = torch.eye(4, device=prior.device).repeat(len(prior), 1, 1)
        rows, columns = torch.tril_indices(4, 4, -1, device=prior.device)
        unit[:, rows, columns] = below
        return Distilled(
            shift_grid=shift * (prior / 2).exp(),
            cholesky=unit * (-log_variance / 2).exp()[:, :, None],
            epistemic_share=(share[:, 0] + _START).sigmoid(),
        )
