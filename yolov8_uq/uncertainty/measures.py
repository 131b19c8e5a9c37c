"""The statistics of a cluster, and the thesis's four measures among them (4.1.3)."""

from typing import Literal

import torch
from torch import Tensor

from yolov8_uq.ops.groups import top_within

Entropy = Literal["bernoulli", "softmax"]


class Clusters:
    """Averages over the boxes of each cluster. Equations divide by n, the cluster's size."""

    def __init__(self, ids: Tensor, scores: Tensor) -> None:
        self.ids = ids
        self.leaders = top_within(ids, scores, 1)
        self.sizes = ids.bincount(minlength=len(self.leaders))

    def mean(self, values: Tensor) -> Tensor:
        """Taken about the strongest box, so that the mean of equal values is exactly that value."""
        origin = values[self.leaders]
        offsets = values - origin.index_select(0, self.ids)
        total = torch.zeros_like(origin).index_add_(0, self.ids, offsets)
        return origin + total / self.sizes.view(-1, *[1] * (values.ndim - 1))

    def covariance(self, boxes: Tensor) -> Tensor:
        """Of the edges, [clusters, 4, 4]. The mean of its diagonal is eq. 4.3."""
        offsets = boxes - self.mean(boxes)[self.ids]
        return self.mean(offsets[:, :, None] * offsets[:, None, :])

    def class_uncertainty(self, probs: Tensor, entropy: Entropy) -> tuple[Tensor, Tensor]:
        """Expected entropy (eq. 4.5) and mutual information (eq. 4.6), in nats."""
        measure = bernoulli_entropy
        if entropy == "softmax":
            odds = probs / (1 - probs).clamp(min=torch.finfo(probs.dtype).eps / 2)
            probs, measure = odds / odds.sum(1, keepdim=True), _entropy
        expected = self.mean(measure(probs))
        return expected, (measure(self.mean(probs)) - expected).clamp(min=0)


def bernoulli_entropy(probs: Tensor) -> Tensor:
    """[N] the sum over classes of the entropy of each one's yes or no."""
    return _entropy(probs) + _entropy(1 - probs)


def _entropy(probs: Tensor) -> Tensor:
    # Several times faster than `torch.special.entr`, which is not vectorised.
    return 0 - probs.clamp(min=torch.finfo(probs.dtype).tiny).log_().mul_(probs).sum(1)
