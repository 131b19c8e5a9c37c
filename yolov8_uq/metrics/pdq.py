"""Probability-based Detection Quality (Hall et al. 2020), for independent edges.

The probability that a pixel lies in a box is then a function of its column times a function of
its row. The loss over a mask follows from running sums of those two, without a pixel map.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from scipy.optimize import linear_sum_assignment
from scipy.special import ndtr
from torch import Tensor

from yolov8_uq.metrics.bootstrap import Bootstrap, Estimate
from yolov8_uq.metrics.corners import gaussian_corners
from yolov8_uq.metrics.regions import Region
from yolov8_uq.structures import Detections, Truth

_LEAST_PROBABILITY = 0.0027  # less counts as 0
_TINY = 1e-14
_LEAST_QUALITY = 1e-8


class Tally(NamedTuple):
    """Sums over the true positives of an image, and its counts."""

    quality: float
    spatial: float
    label: float
    true_positives: int
    false_positives: int
    false_negatives: int


def pdq(
    found: Detections, truth: Truth, regions: Sequence[Region], sizes: Tensor, bootstrap: Bootstrap
) -> dict[str, Estimate]:
    """PDQ, and the mean spatial and label quality of its true positives."""
    if len(found) and "aleatoric_cov" not in found.optional:
        undefined = bootstrap.weights[:, 0] * torch.nan
        return dict.fromkeys(("pdq", "pdq_spatial", "pdq_label"), undefined)
    boxes, sigmas = (t.numpy() for t in gaussian_corners(found, sizes[found.image]))
    labels = truth.labels.numpy()
    class_probs = found.class_vectors(max(found.class_count, labels.max(initial=0) + 1)).numpy()
    rows, objects = found.image_slices(0, len(sizes)), truth.image_slices(0, len(sizes))
    tallies = [
        tally_image(boxes[r], sigmas[r], class_probs[r][:, labels[o]], regions[o], size)
        for r, o, size in zip(rows, objects, sizes.long().tolist(), strict=True)
    ]
    sums = bootstrap.weights @ torch.tensor(tallies, dtype=torch.float64)
    quality, spatial, label, hits, false_alarms, misses = sums.unbind(1)
    return {
        "pdq": quality / (hits + false_alarms + misses),
        "pdq_spatial": spatial / hits,
        "pdq_label": label / hits,
    }


def tally_image(
    boxes: np.ndarray,
    sigmas: np.ndarray,
    label_quality: np.ndarray,
    regions: Sequence[Region],
    size: tuple[int, int],
) -> Tally:
    """Match N Gaussian boxes [N, 4] with `regions`, given each pair's class probability.

    PDQ is the sum of `quality` over the sum of the three counts, both pooled over images.
    """
    spatial = np.zeros((len(boxes), len(regions)))
    if spatial.size:
        objects = _Objects(regions)
        columns = _inside(boxes[:, 0::2], sigmas[:, 0::2], size[0])
        rows = _inside(boxes[:, 1::2], sigmas[:, 1::2], size[1])
        spatial = np.array([objects.quality(*pair) for pair in zip(columns, rows, strict=True)])
    quality = np.sqrt(spatial * label_quality)
    pairs = np.array(linear_sum_assignment(quality, maximize=True))
    hits = tuple(pairs[:, quality[tuple(pairs)] > 0])
    count = len(hits[0])
    overall, spatial_sum, label = (float(q[hits].sum()) for q in (quality, spatial, label_quality))
    return Tally(overall, spatial_sum, label, count, len(boxes) - count, len(regions) - count)


def _inside(ends: np.ndarray, sigmas: np.ndarray, length: int) -> np.ndarray:
    """[N, length] the probability that both ends are in the image, with the pixel between them."""
    pixel = np.arange(length)
    (low, high), (low_sigma, high_sigma) = ends.T[..., None], sigmas.T[..., None].clip(min=1e-6)
    after_low = ndtr((pixel + 1 - low) / low_sigma) - ndtr(-low / low_sigma)
    before_high = ndtr((high - pixel) / high_sigma) - ndtr((high - length) / high_sigma)
    return (after_low * before_high).astype(np.float32)


class _Objects:
    def __init__(self, regions: Sequence[Region]) -> None:
        self.boxes = [region.box for region in regions]
        self.pixels = np.array([region.pixels for region in regions])
        self.column, self.top, self.bottom = np.concatenate([r.runs for r in regions]).T
        self.owner = np.repeat(np.arange(len(regions)), [len(r.runs) for r in regions])

    def quality(self, columns: np.ndarray, rows: np.ndarray) -> np.ndarray:
        """The spatial quality of one detection against each object."""
        pixels = self.pixels.clip(min=1)
        loss = self._foreground_loss(columns, rows) / pixels
        hopeful = np.flatnonzero((loss < -np.log(_LEAST_QUALITY)) & (self.pixels > 0))
        quality = np.zeros(len(loss))
        if len(hopeful):
            background = self._background_loss(columns, rows, hopeful) / pixels[hopeful]
            quality[hopeful] = np.exp(-loss[hopeful] - background)
        return np.where(quality > _LEAST_QUALITY, quality, 0)

    def _foreground_loss(self, columns: np.ndarray, rows: np.ndarray) -> np.ndarray:
        # `rows` rises and then falls, so the pixels of a column that count form one interval.
        near = np.flatnonzero(columns[self.column] >= _LEAST_PROBABILITY)
        of_run, peak = columns[self.column[near]], rows.argmax()
        needed = _LEAST_PROBABILITY / of_run
        top = np.maximum(self.top[near], np.searchsorted(rows[:peak], needed))
        bottom = len(rows) - np.searchsorted(rows[peak:][::-1], needed)
        bottom = np.maximum(top, np.minimum(self.bottom[near], bottom))

        running = np.concatenate([[0], np.log(rows.clip(min=_TINY)).cumsum(dtype=float)])
        # Every pixel starts at the loss of probability 0, and those that count win some back.
        won = running[bottom] - running[top] + (bottom - top) * np.log(of_run / _TINY)
        return -np.log(_TINY) * self.pixels - np.bincount(self.owner[near], won, len(self.pixels))

    def _background_loss(
        self, columns: np.ndarray, rows: np.ndarray, objects: np.ndarray
    ) -> np.ndarray:
        (left, right), (top, bottom) = (
            np.flatnonzero(p >= _LEAST_PROBABILITY)[[0, -1]] + [0, 1] for p in (columns, rows)
        )
        inside = np.outer(rows[top:bottom], columns[left:right])
        log_outside = np.log(1 - inside * (inside >= _LEAST_PROBABILITY) + np.float32(_TINY))
        losses = []
        for index in objects:
            x1, y1, x2, y2 = np.subtract(self.boxes[index], (left, top, left, top)).clip(min=0)
            beside = log_outside[y1:y2, :x1], log_outside[y1:y2, x2:]
            losses.append(
                -sum(part.sum() for part in (log_outside[:y1], log_outside[y2:], *beside))
            )
        return np.array(losses)
