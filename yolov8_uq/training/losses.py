"""The losses, all in float32."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Literal

import torch
import torch.nn.functional as F
from torch import Tensor

from yolov8_uq.errors import require
from yolov8_uq.model.head import HeadOutput
from yolov8_uq.model.uncertainty_heads import AleatoricHead
from yolov8_uq.ops.boxes import complete_iou, iou, to_xywh
from yolov8_uq.structures import Targets
from yolov8_uq.training.assigner import Assignment


@dataclass(frozen=True)
class LossConfig:
    box: float = 7.5
    """Weight of the CIoU loss."""
    classes: float = 0.5
    """Weight of the binary cross-entropy."""
    dfl: float = 1.5
    """Weight of the distribution focal loss."""
    min_side_px: float = 16.0
    """Smaller objects are widened to this when anchors are assigned; 0 leaves them unmatched."""

    def __post_init__(self) -> None:
        for name, value in vars(self).items():
            require(0 <= value < float("inf"), f"loss.{name} must be 0 or more, not {value}")


@dataclass(frozen=True)
class AleatoricConfig:
    head: Literal["edges", "xywh", "none"] | None = None
    """What the head predicts variances of, or none for no head; by default as weights, or edges."""
    coupled: bool = False
    """Let its loss shape the detector's features and be clipped with them, as in the thesis."""
    weight: float = 0.1
    """Weight of the heteroscedastic loss."""
    anneal_epochs: float = 0.0
    """Raise the weight linearly from 0 over this many epochs."""
    min_iou: float = 0.5
    """Learn only from boxes that overlap their object this much: a miss is not label noise."""

    def __post_init__(self) -> None:
        require(0 < self.weight < float("inf"), "aleatoric.weight must be above 0")
        require(self.anneal_epochs >= 0, "aleatoric.anneal_epochs cannot be negative")
        require(0 <= self.min_iou < 1, "aleatoric.min_iou must be at least 0 and below 1")
        require(self.head != "none" or not self.coupled, "aleatoric.coupled needs a head")

    def weight_at(self, epoch: float) -> float:
        return self.weight * (min(1, epoch / self.anneal_epochs) if self.anneal_epochs else 1)


Average = Callable[[Tensor], Tensor]
"""The mean over all ranks, with which each rank divides by the same normaliser."""


def detection_losses(
    output: HeadOutput, targets: Targets, assignment: Assignment, average: Average = lambda x: x
) -> dict[str, Tensor]:
    """The unweighted box, class and DFL losses."""
    chosen, truth = assignment.select(output), targets[assignment.target]
    quality = assignment.quality
    normaliser = average(quality.sum()).clamp(min=1)

    # BCE(x, t) = BCE(x, 0) - t x, and t is 0 except at the assigned anchors' own class.
    logits = output.class_logits.float()
    zero = logits.new_zeros(()).expand_as(logits)
    own_logits = chosen.class_logits.gather(1, truth.labels[:, None])[:, 0].float()
    classes = F.binary_cross_entropy_with_logits(logits, zero, reduction="sum")
    classes = classes - (quality * own_logits).sum()

    overlap = complete_iou(chosen.boxes_px() / chosen.strides, truth.boxes / chosen.strides)
    reach_px = [chosen.anchors_px - truth.boxes[:, :2], truth.boxes[:, 2:] - chosen.anchors_px]
    dfl = distribution_focal(chosen.box_logits, torch.cat(reach_px, dim=1) / chosen.strides)
    return {
        "box": (quality * (1 - overlap)).sum() / normaliser,
        "classes": classes / normaliser,
        "dfl": (quality * dfl.mean(1)).sum() / normaliser,
    }


def aleatoric_loss(
    head: AleatoricHead,
    output: HeadOutput,
    targets: Targets,
    assignment: Assignment,
    config: AleatoricConfig,
    average: Average = lambda x: x,
) -> Tensor:
    """Eq. 4.7, averaged over the assigned anchors. It never moves the predicted boxes directly."""
    chosen = assignment.select(output)
    features = chosen.box_features if config.coupled else chosen.box_features.detach()
    chosen = replace(chosen.map(Tensor.detach), box_features=features)
    truth, boxes = targets.boxes[assignment.target], chosen.boxes_px()
    residual_grid = (truth - boxes) / chosen.strides
    if head.coordinates == "xywh":
        residual_grid = to_xywh(residual_grid)
    loss = heteroscedastic(residual_grid, head(chosen)).mean(1)
    weights = (assignment.positive & (iou(truth, boxes) >= config.min_iou)).float()
    return (weights * loss).sum() / average(weights.sum()).clamp(min=1)


def distribution_focal(logits: Tensor, distance: Tensor) -> Tensor:
    """Cross-entropy against the two bins around `distance`, mixed to have it as their mean."""
    distance = distance.clamp(0, logits.shape[-1] - 1.01)
    below = distance.long()
    log_probs = logits.float().log_softmax(-1).gather(-1, torch.stack([below, below + 1], dim=-1))
    return -torch.lerp(log_probs[..., 0], log_probs[..., 1], distance - below)


def heteroscedastic(residual: Tensor, log_variance: Tensor) -> Tensor:
    """The Gaussian negative log-likelihood without its constant (thesis eq. 4.7)."""
    return 0.5 * (residual.square() * torch.exp(-log_variance) + log_variance)
