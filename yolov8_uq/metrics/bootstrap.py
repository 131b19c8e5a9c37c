"""The bootstrap over images.

A resample is a weight for each image, so every score is a function of weights. Its `Estimate`
holds the score of the data itself, and then of each resample. All methods share the resamples,
which makes the difference of two estimates a paired bootstrap.
"""

import numpy as np
import torch
from scipy import sparse
from torch import Tensor
from torch.nn.functional import embedding_bag

Estimate = Tensor
"""[1 + resamples] float64; NaN where the score is undefined."""

_BLOCK = 2**19


class Bootstrap:
    def __init__(self, images: int, resamples: int = 500, seed: int = 0) -> None:
        chances = np.full(images, 1 / images)
        draws = np.random.default_rng(seed).multinomial(images, chances, resamples)
        self.images = images
        # An image's weights lie together, as the sparse product needs them.
        self.weights = torch.from_numpy(np.asfortranarray(np.vstack([np.ones(images), draws])))
        self._by_image = self.weights.T.float()

    def total(self, image: Tensor, values: Tensor | None = None) -> Estimate:
        """The sum of `values`, or the number of rows, each row belonging to an `image`."""
        sums = image.bincount(None if values is None else values.double(), self.images)
        return self.weights @ sums.double()

    def mean(self, image: Tensor, values: Tensor) -> Estimate:
        return self.total(image, values) / self.total(image)

    def totals_by(self, key: Tensor, keys: int, image: Tensor, values: Tensor) -> Tensor:
        """[1 + resamples, keys] the sum of `values` over the rows of each key."""
        entries = values.double().numpy(), (key.numpy(), image.numpy())
        by_image = self.weights.T.numpy()
        return torch.from_numpy(sparse.csr_array(entries, (keys, self.images)) @ by_image).T

    def blocks(self, rows: int) -> list[slice]:
        """The resamples, so few at a time that a value for each of `rows` takes little memory."""
        step = max(1, _BLOCK // max(rows, 1))
        return [slice(start, start + step) for start in range(0, len(self.weights), step)]

    def counts(self, image: Tensor, starts: Tensor, block: slice) -> Tensor:
        """[block, runs] the number of rows in each run, from one of `starts` to the next."""
        sums = embedding_bag(image, self._by_image[:, block], starts, mode="sum")
        return sums.T.to(torch.float64, memory_format=torch.contiguous_format)

    def row_weights(self, image: Tensor, block: slice) -> Tensor:
        """[block, rows] the weight of each row."""
        return self.counts(image, torch.arange(len(image)), block)


def summarise(estimate: Estimate) -> tuple[float, float, float]:
    """The value and its 95% interval, from the resamples in which it is defined.

    Repeating images biases some scores (mAP and calibration errors rise), so the resamples'
    percentiles are moved to have the value as their median.
    """
    value, resampled = estimate[0].item(), estimate[1:][estimate[1:].isfinite()]
    if len(resampled) == 0 or not np.isfinite(value):
        return value, np.nan, np.nan
    low, median, high = np.quantile(resampled.numpy(), [0.025, 0.5, 0.975]).tolist()
    return value, value - (median - low), value + (high - median)
