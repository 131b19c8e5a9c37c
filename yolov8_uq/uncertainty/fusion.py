"""Samples to detections: cluster, average, ask for consensus, and suppress duplicates."""

from dataclasses import dataclass
from typing import Generic, TypeVar

from torch import Tensor

from yolov8_uq.ops.boxes import iou
from yolov8_uq.ops.groups import position_within, sort_within
from yolov8_uq.ops.nms import nms
from yolov8_uq.structures import Boxes, Detections, Samples
from yolov8_uq.uncertainty.measures import MEASURES, Clusters
from yolov8_uq.uncertainty.rules import FusionConfig

NMS_IOU = 0.7
BoxesT = TypeVar("BoxesT", bound=Boxes)


@dataclass(frozen=True)
class Averaged(Generic[BoxesT]):
    """One box for each cluster, from which `select` takes the detections."""

    found: BoxesT
    clusters: Clusters
    min_score: float = 0

    def select(self, consensus: float, nms_iou: float, max_boxes: int | None) -> BoxesT:
        """The boxes that enough samples saw and that NMS leaves, by image and falling score."""
        found, samples = self.found, self.clusters.samples
        agreed = (self.clusters.support >= consensus) & (found.scores > self.min_score)
        rows = agreed.nonzero()[:, 0]
        rows = rows[sort_within(found.image[rows], found.scores[rows])]
        if samples.count > 1:
            # Averaging can move two boxes of one label onto each other. Boxes that it did not move
            # stay as the single model has them.
            group = (found.image * samples.class_count + found.labels)[rows]
            rows = rows[nms(found.boxes[rows], group, nms_iou, self.clusters.unanimous[rows]).keep]
        return found[rows[position_within(found.image[rows]) < max_boxes] if max_boxes else rows]


def fuse(
    samples: Samples,
    config: FusionConfig,
    confidence: float,
    max_boxes: int | None = None,
    nms_iou: float = NMS_IOU,
) -> Detections:
    """One detection, with its uncertainty, for each object that enough samples agree on."""
    return average(samples, config, confidence).select(config.consensus, nms_iou, max_boxes)


def average(samples: Samples, config: FusionConfig, confidence: float) -> Averaged[Detections]:
    """The part of `fuse` that does not depend on the consensus."""
    samples = samples[samples.scores > config.sample_threshold(confidence)]
    clusters = Clusters(samples, samples.image, config)
    fields = {name: clusters.average(name) for name in samples.optional}
    class_probs = clusters.class_probs * clusters.weight[:, None]
    if "class_probs" in fields:
        fields["class_probs"] = class_probs
    scores, labels = (samples.scores, samples.labels) if samples.count == 1 else class_probs.max(1)
    fields["epistemic_cov"] = clusters.epistemic_cov
    fields["class_disagreement"] = clusters.entropies.between_boxes
    fields.pop("epistemic_share", None)
    found = Detections(
        fields | {name: measure.of(clusters) for name, measure in MEASURES.items()},
        image=samples.image[clusters.leaders],
        boxes=clusters.boxes,
        labels=labels,
        scores=scores,
        support=clusters.support,
    )
    return Averaged(found, clusters, confidence if config.absent == "zero" else 0)


def fuse_by_label(
    samples: Samples, config: FusionConfig, max_boxes: int | None = None, nms_iou: float = NMS_IOU
) -> Boxes:
    """Fuse samples in which a box may stand for several labels, as mAP wants them."""
    clusters = Clusters(samples, samples.image * samples.class_count + samples.labels, config)
    found = Boxes(
        image=samples.image[clusters.leaders],
        boxes=clusters.boxes,
        labels=samples.labels[clusters.leaders],
        scores=clusters.mean(samples.scores) * clusters.weight,
    )
    return Averaged(found, clusters, -1).select(config.consensus, nms_iou, max_boxes)


def cluster_faults(samples: Samples, config: FusionConfig, confidence: float) -> tuple[Tensor, ...]:
    """For each cluster with consensus: its image, and whether it has single linkage's two faults.

    These are holding several boxes of one sample, and reaching a box only by way of others.
    """
    samples = samples[samples.scores > config.sample_threshold(confidence)]
    clusters = Clusters(samples, samples.image, config)
    far = iou(samples.boxes, samples.boxes[clusters.leaders][clusters.ids]) < config.iou
    repeated = clusters.sizes > (clusters.support * samples.count).round()
    chained = clusters.ids[far].bincount(minlength=len(clusters.sizes)) > 0
    columns = samples.image[clusters.leaders], repeated, chained
    return tuple(column[clusters.support >= config.consensus] for column in columns)
