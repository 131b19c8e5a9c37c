"""The bootstrap over images.

A resample is a weight for each image, so every score is a function of weights. Its `Estimate`
holds the score of the data itself, and then of each resample. All methods share the resamples,
which makes the difference of two estimates a paired bootstrap.
"""

from collections.abc import Iterator

import numpy as np
import torch
from scipy import sparse
from torch import Tensor

Estimate = Tensor
"""[1 + resamples] float64; NaN where the score is undefined."""

_BLOCK = 2**19


class Bootstrap:
    def __init__(self, images: int, resamples: int = 500, seed: int = 0) -> None:
        draws = np.random.default_rng(seed).multinomial(
            images, np.full(images, 1 / images), resamples
        )
        self.images = images
        self.weights = torch.from_numpy(np.vstack([np.ones(images), draws]))
        self._by_image = self.weights.T.contiguous().numpy()

    def total(self, image: Tensor, values: Tensor | None = None) -> Estimate:
        """The sum of `values`, or the number of rows, each row belonging to an `image`."""
        sums = image.bincount(None if values is None else values.double(), self.images)
        return self.weights @ sums.double()

    def mean(self, image: Tensor, values: Tensor) -> Estimate:
        return self.total(image, values) / self.total(image)

    def totals_by(self, key: Tensor, keys: int, image: Tensor, values: Tensor) -> Tensor:
        """[1 + resamples, keys] the sum of `values` over the rows of each key."""
        entries = values.double().numpy(), (key.numpy(), image.numpy())
        return torch.from_numpy(sparse.csr_array(entries, (keys, self.images)) @ self._by_image).T

    def row_weights(self, image: Tensor) -> Iterator[Tensor]:
        """[resamples, rows] the weight of each row, a few resamples at a time."""
        for block in self.weights.split(max(1, _BLOCK // max(len(image), 1))):
            yield block.gather(1, image.expand(len(block), -1))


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
