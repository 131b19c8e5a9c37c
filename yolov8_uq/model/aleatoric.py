"""The aleatoric head: how noisy the labels of a box like this one are (thesis 4.2.1)."""

import torch
from torch import Tensor, nn

from yolov8_uq.boxes import Coordinates, edge_covariance, edge_sides, variances
from yolov8_uq.model.spec import DFL_BINS, STRIDES
from yolov8_uq.structures import HeadOutput

# Standard deviations from 1/150 to 55 cells keep eq. 4.7 finite for any residual.
LOG_VARIANCE_RANGE = (-10.0, 8.0)
_WIDTH = 64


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
    """Predicts four log-variances, in grid units, at the anchors that it is given.

    It learns a correction to the variance of the DFL bins, so it starts from a sound guess and
    needs little data.
    """

    def __init__(self, features: int, coordinates: Coordinates) -> None:
        super().__init__(features, outputs=4)
        self.coordinates: Coordinates = coordinates

    def forward(self, output: HeadOutput) -> Tensor:
        prior, correction = self.read(output, self.coordinates)
        return (prior + correction).clamp(*LOG_VARIANCE_RANGE)
