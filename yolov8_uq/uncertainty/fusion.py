"""Samples to detections: cluster, ask for consensus, and average."""

from dataclasses import dataclass
from typing import Literal

import torch
from torch import Tensor

from yolov8_uq.errors import require
from yolov8_uq.ops.boxes import Coordinates, iou, variances
from yolov8_uq.ops.groups import top_within
from yolov8_uq.structures import Boxes, Detections, Samples
from yolov8_uq.uncertainty.measures import Clusters, Entropy
from yolov8_uq.uncertainty.rules import RULES


@dataclass(frozen=True)
class FusionConfig:
    rule: str = "matching"
    """Which boxes are one object: matching, bayesod, or the thesis's union_find."""
    iou: float = 0.5
    """The least overlap of two boxes of one object."""
    consensus: float = 0.5
    """The least share of samples that must have seen an object."""
    absent: Literal["zero", "ignored"] = "zero"
    """Whether a sample that missed the object counts as score 0, or is left out of the mean."""
    entropy: Entropy = "bernoulli"
    """Class uncertainty from the sigmoids that were trained, or from the thesis's softmax."""
    aleatoric_coordinates: Coordinates = "edges"
    """Which four variances aleatoric_box is the mean of."""

    def __post_init__(self) -> None:
        require(self.rule in RULES, f"fusion.rule must be one of {list(RULES)}: {self.rule!r}")
        require(0 < self.iou <= 1, "fusion.iou must be above 0 and at most 1")
        require(0 <= self.consensus <= 1, "fusion.consensus must lie from 0 to 1")

    def sample_threshold(self, confidence: float) -> float:
        """The score above which a sample has seen an object.

        Where a miss counts as 0, samples report down to half the confidence threshold.
        Otherwise scores of 0.26 and 0.24 would average to 0.13.
        """
        return confidence / 2 if self.absent == "zero" else confidence


THESIS_FUSION = FusionConfig(
    "union_find", absent="ignored", entropy="softmax", aleatoric_coordinates="xywh"
)


def fuse(
    samples: Samples, config: FusionConfig, confidence: float, max_boxes: int = 300
) -> Detections:
    """One detection, with its uncertainty, for each object that enough samples agree on."""
    samples = samples[samples.scores > config.sample_threshold(confidence)]
    clusters, support = _cluster(samples, samples.image, config)
    class_probs = clusters.mean(samples.class_probs)
    if config.absent == "zero":
        class_probs = class_probs * support[:, None]
    scores, labels = class_probs.max(1)
    aleatoric_cov = clusters.mean(samples.aleatoric_cov)
    epistemic_cov = clusters.covariance(samples.boxes) + clusters.mean(samples.epistemic_cov)
    expected, between = clusters.class_uncertainty(samples.class_probs, config.entropy)
    within = clusters.mean(samples.epistemic_share) * expected
    found = Detections(
        image=samples.image[clusters.leaders],
        boxes=clusters.mean(samples.boxes),
        labels=labels,
        scores=scores,
        class_probs=class_probs,
        support=support,
        aleatoric_cov=aleatoric_cov,
        epistemic_cov=epistemic_cov,
        dfl_variance=clusters.mean(samples.dfl_variance),
        anchor_spread=clusters.mean(samples.anchor_spread),
        anchor_score=clusters.mean(samples.anchor_score),
        aleatoric_box=variances(aleatoric_cov, config.aleatoric_coordinates).mean(1),
        epistemic_box=variances(epistemic_cov).mean(1),
        aleatoric_class=expected - within,
        epistemic_class=between + within,
    )
    found = found[scores > confidence] if config.absent == "zero" else found
    return with_consensus(found, config.consensus, max_boxes)


def with_consensus(found: Detections, consensus: float, max_boxes: int) -> Detections:
    """The best of the detections that enough samples saw, by image and falling score."""
    return found[_best(found, found.support >= consensus, max_boxes)]


def fuse_by_label(samples: Samples, config: FusionConfig, max_boxes: int = 300) -> Boxes:
    """Fuse samples in which a box may stand for several labels, as mAP wants them."""
    group = samples.image * samples.class_probs.shape[1] + samples.labels
    clusters, support = _cluster(samples, group, config)
    scores = clusters.mean(samples.scores)
    found = Boxes(
        image=samples.image[clusters.leaders],
        boxes=clusters.mean(samples.boxes),
        labels=samples.labels[clusters.leaders],
        scores=scores * support if config.absent == "zero" else scores,
    )
    return found[_best(found, support >= config.consensus, max_boxes)]


def cluster_faults(samples: Samples, config: FusionConfig, confidence: float) -> tuple[Tensor, ...]:
    """For each cluster with consensus: its image, and whether it has single linkage's two faults.

    These are holding several boxes of one sample, and reaching a box only by way of others.
    """
    samples = samples[samples.scores > config.sample_threshold(confidence)]
    clusters, support = _cluster(samples, samples.image, config)
    far = iou(samples.boxes, samples.boxes[clusters.leaders][clusters.ids]) < config.iou
    repeated = clusters.sizes > (support * samples.count).round()
    chained = clusters.ids[far].bincount(minlength=len(support)) > 0
    columns = samples.image[clusters.leaders], repeated, chained
    return tuple(column[support >= config.consensus] for column in columns)


def _cluster(samples: Samples, group: Tensor, config: FusionConfig) -> tuple[Clusters, Tensor]:
    """The clusters, and for each the share of samples that have a box in it."""
    if samples.count == 1:
        ids = torch.arange(len(samples), device=group.device)
    else:
        ids = RULES[config.rule].cluster(samples, group, config.iou)
    clusters = Clusters(ids, samples.scores)
    seen = torch.zeros(len(clusters.sizes), samples.count, dtype=torch.bool, device=ids.device)
    seen[ids, samples.sample] = True
    # Rounded once from float64, so that 3 of 10 meets a consensus of 0.3 on every device.
    return clusters, (seen.sum(1).double() / samples.count).float()


def _best(found: Boxes, keep: Tensor, max_boxes: int) -> Tensor:
    rows = keep.nonzero()[:, 0]
    return rows[top_within(found.image[rows], found.scores[rows], max_boxes)]
