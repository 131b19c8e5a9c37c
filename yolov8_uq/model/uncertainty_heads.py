"""Small heads that predict a box's uncertainty from the detector's output at its anchor."""

from typing import NamedTuple

import torch
from torch import Tensor, nn

from yolov8_uq.model.head import HeadOutput
from yolov8_uq.model.spec import DFL_BINS, STRIDES
from yolov8_uq.ops.boxes import Coordinates, edge_covariance, edge_sides, variances

# Standard deviations from 1/150 to 55 cells keep eq. 4.7 finite for any residual.
LOG_VARIANCE_RANGE = (-10.0, 8.0)
_WIDTH = 64
# Before training, both epistemic uncertainties are about a seventh of the aleatoric ones.
_START = -2.0


class AnchorNetwork(nn.Module):
    """A small network that starts at 0 and looks at one anchor at a time.

    It therefore costs nothing at the thousands of anchors that hold no object.
    """

    def __init__(self, features: int, outputs: int) -> None:
        super().__init__()
        # Each stride has its own box tower, whose features therefore need their own weights.
        self.read_features = nn.Linear(features, len(STRIDES) * _WIDTH)
        self.read_prediction = nn.Linear(4 * DFL_BINS + 4 + 4 + 1, _WIDTH)
        self.hidden = nn.Sequential(nn.SiLU(), nn.Linear(_WIDTH, _WIDTH), nn.SiLU())
        self.out = nn.Linear(_WIDTH, outputs)
        nn.init.zeros_(self.out.weight)
        nn.init.zeros_(self.out.bias)

    def read(self, output: HeadOutput, coordinates: Coordinates) -> tuple[Tensor, Tensor]:
        """For N anchors, the log-variances of the DFL bins [N, 4] and the network's outputs.

        Only `box_features` passes a gradient back.
        """
        with torch.no_grad():
            dfl_covariance = edge_covariance(output.dfl_variance_grid(), "edges")
            prior = (variances(dfl_covariance, coordinates) + 1e-3).log()
            prediction = [
                output.box_logits.float().softmax(-1).flatten(1),
                prior,
                (edge_sides(output.boxes_px()) / output.strides).log1p(),
                output.class_logits.float().amax(-1, keepdim=True).sigmoid(),
            ]
        level = torch.log2(output.strides / STRIDES[0]).round().long()
        features = self.read_features(output.box_features.float()).unflatten(-1, (-1, _WIDTH))
        features = features[torch.arange(len(level), device=level.device), level[:, 0]]
        hidden = self.hidden(features + self.read_prediction(torch.cat(prediction, dim=1)))
        return prior, self.out(hidden)


class AleatoricHead(AnchorNetwork):
    """How noisy the labels of a box like this one are (thesis 4.2.1).

    It predicts four log-variances, in grid units, at the anchors that it is given. It learns a
    correction to the variance of the DFL bins, so it starts from a sound guess and needs little
    data.
    """

    def __init__(self, features: int, coordinates: Coordinates) -> None:
        super().__init__(features, outputs=4)
        self.coordinates: Coordinates = coordinates

    def forward(self, output: HeadOutput) -> Tensor:
        prior, correction = self.read(output, self.coordinates)
        return (prior + correction).clamp(*LOG_VARIANCE_RANGE)


class Distilled(NamedTuple):
    shift_grid: Tensor  # [N, 4] from the detector's box to the sampler's mean
    cholesky: Tensor  # [N, 4, 4] lower triangular L; the precision of the edges is L L^T
    epistemic_share: Tensor  # [N] the fraction of the class entropy that is epistemic

    def covariance_grid(self) -> Tensor:
        identity = torch.eye(4, device=self.cholesky.device)
        inverse = torch.linalg.solve_triangular(self.cholesky, identity, upper=False)
        return inverse.mT @ inverse


class EpistemicHead(AnchorNetwork):
    """Predicts in one pass the uncertainty that a sampler would find for a box.

    It follows Structured Uncertainty Prediction Networks (Campbell's lecture): a Gaussian is given
    by its mean and the Cholesky factor of its precision, so its density is cheap and always valid.
    """

    def __init__(self, features: int) -> None:
        super().__init__(features, outputs=4 + 4 + 6 + 1)

    def forward(self, output: HeadOutput) -> Distilled:
        prior, outputs = self.read(output, "edges")
        shift, correction, below, fraction = outputs.split([4, 4, 6, 1], dim=1)
        log_variance = (prior + _START + correction).clamp(*LOG_VARIANCE_RANGE)
        unit = torch.eye(4, device=prior.device).repeat(len(prior), 1, 1)
        rows, columns = torch.tril_indices(4, 4, -1, device=prior.device)
        unit[:, rows, columns] = below
        return Distilled(
            shift_grid=shift * (prior / 2).exp(),
            cholesky=unit * (-log_variance / 2).exp()[:, :, None],
            epistemic_share=(fraction[:, 0] + _START).sigmoid(),
        )
