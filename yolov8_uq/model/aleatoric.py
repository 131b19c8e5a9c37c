"""The aleatoric head: how noisy the labels of a box like this one are (thesis 4.2.1)."""

import torch
from torch import Tensor, nn

from yolov8_uq.boxes import Coordinates, edge_covariance, edge_sides, variances
from yolov8_uq.model.spec import DFL_BINS, STRIDES
from yolov8_uq.structures import HeadOutput

# Standard deviations from 1/150 to 55 cells keep eq. 4.7 finite for any residual.
_LOG_VARIANCE_RANGE = (-10.0, 8.0)
_WIDTH = 64


class AleatoricHead(nn.Module):
    """Predicts four log-variances, in grid units, at the anchors that it is given.

    It learns a correction to the variance of the DFL bins, so it starts from a sound guess and
    needs little data. It looks at one anchor at a time, so it costs nothing at the thousands of
    anchors that hold no object.
    """

    def __init__(self, features: int, coordinates: Coordinates) -> None:
        super().__init__()
        self.coordinates: Coordinates = coordinates
        # Each stride has its own box tower, whose features therefore need their own weights.
        self.read_features = nn.Linear(features, len(STRIDES) * _WIDTH)
        self.read_prediction = nn.Linear(4 * DFL_BINS + 4 + 4 + 1, _WIDTH)
        self.hidden = nn.Sequential(nn.SiLU(), nn.Linear(_WIDTH, _WIDTH), nn.SiLU())
        self.out = nn.Linear(_WIDTH, 4)
        nn.init.zeros_(self.out.weight)
        nn.init.zeros_(self.out.bias)

    def forward(self, output: HeadOutput) -> Tensor:
        """Log-variances [N, 4] for N anchors. Only `box_features` passes a gradient back."""
        with torch.no_grad():
            dfl_covariance = edge_covariance(output.dfl_variance_grid(), "edges")
            prior = (variances(dfl_covariance, self.coordinates) + 1e-3).log()
            prediction = [
                output.box_logits.float().softmax(-1).flatten(1),
                prior,
                (edge_sides(output.boxes_px()) / output.strides).log1p(),
                output.class_logits.amax(-1, keepdim=True).float().sigmoid(),
            ]
        level = torch.log2(output.strides / STRIDES[0]).round().long()
        features = self.read_features(output.box_features.float()).unflatten(-1, (-1, _WIDTH))
        features = features.take_along_dim(level[..., None], dim=1)[:, 0]
        hidden = self.hidden(features + self.read_prediction(torch.cat(prediction, dim=1)))
        return (prior + self.out(hidden)).clamp(*_LOG_VARIANCE_RANGE)
