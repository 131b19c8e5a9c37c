"""What a calibration may look at. A calibration file names the features that it uses."""

import torch
from torch import Tensor

from yolov8_uq.ops.boxes import area, edge_sides, variances
from yolov8_uq.ops.overlaps import overlaps_between
from yolov8_uq.structures import Detections

# Relative spreads are floored here before their logarithm, so that exact zeros are ordinary.
_LEAST_SHARE = 0.003
_BORDER_SHARE = 0.004
_LEAST_RIVAL_IOU = 0.01
_UNCROWDED = 6  # Where an image has more boxes of one class, labels tend to leave some out.


def edge_features(found: Detections, sizes: Tensor) -> dict[str, Tensor]:
    """[N, 4] predictors of the logarithm of each edge's error. `sizes` is per image."""
    side = edge_sides(found.boxes).clamp(min=1)
    size = sizes[found.image]
    to_border = torch.cat([found.boxes[:, :2], size - found.boxes[:, 2:]], dim=1)
    return {
        "size": side.log(),
        "dfl": _log_sigma(found.dfl_variance),
        "aleatoric": _log_sigma(variances(found.aleatoric_cov)),
        "epistemic": (variances(found.epistemic_cov).sqrt() / side + _LEAST_SHARE).log(),
        "anchors": (found.anchor_spread / side + _LEAST_SHARE).log(),
        "border": (to_border < _BORDER_SHARE * size.amax(1, keepdim=True)).float(),
        "confidence": found.scores.logit(1e-4)[:, None].expand(-1, 4),
    }


def box_features(found: Detections, sizes: Tensor) -> dict[str, Tensor]:
    """[N] predictors of whether a detection is correct."""
    edges = edge_features(found, sizes)
    dfl, aleatoric = edges["dfl"] - edges["size"], edges["aleatoric"] - edges["size"]
    group = (found.image * found.class_probs.shape[1] + found.labels).unique(return_inverse=True)[1]
    stronger, weaker = _rivals(found, group)
    return {
        "confidence": edges["confidence"][:, 0],
        "other_classes": (found.class_probs.sum(1) - found.scores + 1e-3).log(),
        "size": (area(found.boxes) / sizes[found.image].prod(1) + 1e-6).log(),
        "dfl_worst": dfl.amax(1),
        "aleatoric_mean": aleatoric.mean(1),
        "epistemic_box": edges["epistemic"].mean(1),
        "epistemic_class": (found.epistemic_class + 1e-3).log(),
        "support": found.support,
        "anchor_spread": (edges["anchors"].exp().mean(1)).log(),
        "anchor_spread_worst": edges["anchors"].amax(1),
        "anchor_score": found.anchor_score / found.scores,
        "stronger_rival": stronger.square(),
        "weaker_rival": weaker,
        "crowding": (group.bincount()[group] - _UNCROWDED).relu().log1p(),
    }


def _log_sigma(variance: Tensor) -> Tensor:
    return (variance + 1e-4).log() / 2


def _rivals(found: Detections, group: Tensor) -> tuple[Tensor, Tensor]:
    """Each box's greatest IoU with a stronger and with a weaker box of its class."""
    stronger, weaker = torch.zeros_like(found.scores), torch.zeros_like(found.scores)
    for i, j, overlap in overlaps_between(found.boxes, found.boxes, group, group, _LEAST_RIVAL_IOU):
        stronger.scatter_reduce_(0, i, overlap * (found.scores[j] > found.scores[i]), "amax")
        weaker.scatter_reduce_(0, i, overlap * (found.scores[j] < found.scores[i]), "amax")
    return stronger, weaker
