"""The statistics of a cluster of boxes, and the measures of uncertainty among them (thesis 4.1.3).

To add a measure, list it in `MEASURES`. It then reaches `Detections`, the output files, the scores
and the report's figures.
"""

from collections.abc import Callable
from functools import cached_property
from typing import NamedTuple

import torch
from torch import Tensor

from yolov8_uq.ops.boxes import relative_variance, variances
from yolov8_uq.ops.groups import top_within
from yolov8_uq.structures import FIELDS, Detections, MissingFieldError, Samples
from yolov8_uq.uncertainty.rules import RULES, FusionConfig


class Clusters:
    """The K clusters into which a fusion rule puts N boxes, never across `group`s."""

    def __init__(self, samples: Samples, group: Tensor, config: FusionConfig) -> None:
        self.samples, self.config = samples, config
        self.ids = self.leaders = torch.arange(len(samples), device=group.device)
        """[N] each box's cluster, and [K] the row of each cluster's strongest box."""
        if samples.count > 1:
            self.ids = RULES[config.rule].cluster(samples, group, config.iou)
            self.leaders = top_within(self.ids, samples.scores, 1)
        ones = torch.ones_like(self.ids)
        self.sizes = ones.new_zeros(len(self.leaders)).scatter_add_(0, self.ids, ones)
        seen = group.new_zeros(len(self.leaders), samples.count, dtype=torch.bool)
        seen.view(-1).index_fill_(0, self.ids * samples.count + samples.sample, True)
        # Rounded once from float64, so that 3 of 10 meets a consensus of 0.3 on every device.
        self.support = (seen.sum(1).double() / samples.count).float()
        """[K] the fraction of the samples that have a box in the cluster."""
        self.weight = self.support if config.absent == "zero" else torch.ones_like(self.support)
        """[K] turns a mean over the boxes into a mean over all samples, if a miss counts as 0."""
        self._averages: dict[str, Tensor] = {}

    def mean(self, values: Tensor) -> Tensor:
        """[N, ...] to [K, ...]. About the strongest box, so that equal values give that value."""
        origin = values[self.leaders]
        offsets = values - origin.index_select(0, self.ids)
        total = torch.zeros_like(origin).index_add_(0, self.ids, offsets)
        return origin + total / self.sizes.view(-1, *[1] * (values.ndim - 1))

    def average(self, name: str) -> Tensor:
        """[K, ...] an optional field of the samples, fused as `FIELDS` says."""
        if name not in self._averages:
            values, how = getattr(self.samples, name), FIELDS[name].average
            fused = self.mean(values) if how == "mean" else values[self.leaders]
            if how in ("amax", "amin"):
                ids = self.ids.view(-1, *[1] * (values.ndim - 1)).expand_as(values)
                fused.scatter_reduce_(0, ids, values, how)
            self._averages[name] = fused
        return self._averages[name]

    @cached_property
    def boxes(self) -> Tensor:
        return self.mean(self.samples.boxes)

    @cached_property
    def unanimous(self) -> Tensor:
        """[K] whether every sample gave the very same box."""
        moved = (self.samples.boxes - self.boxes[self.ids]).abs().sum(1)
        return (self.support == 1) & (self.mean(moved) == 0)

    @cached_property
    def class_probs(self) -> Tensor:
        """[K, C] the mean over the boxes, without the samples that missed the object."""
        if "class_probs" in self.samples.optional:
            return self.average("class_probs")
        return self.mean(self.samples.class_vectors(self.samples.class_count))

    @cached_property
    def epistemic_cov(self) -> Tensor:
        """[K, 4, 4] of the edges. The mean of its diagonal is eq. 4.3."""
        offsets = self.samples.boxes - self.boxes[self.ids]
        between = self.mean(offsets[:, :, None] * offsets[:, None, :])
        predicted = "epistemic_cov" in self.samples.optional
        return between + self.average("epistemic_cov") if predicted else between

    @cached_property
    def entropies(self) -> "Entropies":
        """Of the class, in nats. Equations 4.5 and 4.6 divide by n, the cluster's size."""
        probs, weight = self.samples.class_vectors(self.samples.class_count), self.weight
        if self.config.entropy == "softmax":
            odds = probs / (1 - probs).clamp(min=torch.finfo(probs.dtype).eps / 2)
            probs = odds / odds.sum(1, keepdim=True)
            expected, of_boxes = self.mean(_entropy(probs)), _entropy(self.mean(probs))
            # A miss is certain of one more class, the background.
            total = weight * of_boxes + bernoulli_entropy(weight[:, None])
        else:
            known = "class_entropy" in self.samples.optional
            expected = (
                self.average("class_entropy") if known else self.mean(bernoulli_entropy(probs))
            )
            of_boxes = bernoulli_entropy(self.class_probs)
            total = bernoulli_entropy(weight[:, None] * self.class_probs)
        if "epistemic_share" in self.samples.optional:
            expected = expected * (1 - self.average("epistemic_share"))
        aleatoric = weight * expected
        return Entropies(aleatoric, (total - aleatoric).relu(), (of_boxes - expected).relu())


class Entropies(NamedTuple):
    aleatoric: Tensor  # [K] the expected entropy (eq. 4.5)
    epistemic: Tensor  # [K] the mutual information (eq. 4.6)
    between_boxes: Tensor  # [K] the same without the samples that missed the object


class Measure(NamedTuple):
    """One number for each detection, which is higher where the detection is more uncertain."""

    compute: Callable[[Clusters], Tensor]
    title: str = ""
    """For figures; by default the measure's name."""
    covariance: str | None = None
    """For a variance in px^2: the field that it summarises, by which it is related to size."""

    def of(self, clusters: Clusters) -> Tensor:
        """[K], and NaN if it needs a field that the detector did not supply."""
        try:
            return self.compute(clusters).float()
        except MissingFieldError:
            return torch.full_like(clusters.support, torch.nan)


MEASURES = {
    "aleatoric_box": Measure(
        lambda c: variances(c.average("aleatoric_cov"), c.config.aleatoric_coordinates).mean(1),
        "Aleatoric box (px²)",
        covariance="aleatoric_cov",
    ),
    "epistemic_box": Measure(
        lambda c: variances(c.epistemic_cov).mean(1),
        "Epistemic box (px²)",
        covariance="epistemic_cov",
    ),
    "aleatoric_class": Measure(lambda c: c.entropies.aleatoric, "Aleatoric class (nats)"),
    "epistemic_class": Measure(lambda c: c.entropies.epistemic, "Epistemic class (nats)"),
}


def comparable(found: Detections, name: str) -> Tensor:
    """A measure to rank boxes by. A variance in px would mostly tell large boxes from small."""
    covariance = found.get(MEASURES[name].covariance or "")
    if covariance is None:
        return found.optional[name]
    return relative_variance(variances(covariance), found.boxes)


def bernoulli_entropy(probs: Tensor) -> Tensor:
    """[N] the sum over classes of the entropy of each one's yes or no."""
    return _entropy(probs) + _entropy(1 - probs)


def _entropy(probs: Tensor) -> Tensor:
    # Several times faster than `torch.special.entr`, which is not vectorised.
    return 0 - probs.clamp(min=torch.finfo(probs.dtype).tiny).log_().mul_(probs).sum(1)
