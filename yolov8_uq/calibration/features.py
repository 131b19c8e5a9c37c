"""What a calibration may look at. A calibration file names the features that it uses."""

from itertools import product

import torch
from torch import Tensor

from yolov8_uq.calibration.regression import Features
from yolov8_uq.ops.boxes import area, edge_sides, variances
from yolov8_uq.ops.overlaps import overlaps_between
from yolov8_uq.structures import Detections

# Relative spreads are floored here before their logarithm, so that exact zeros are ordinary.
_LEAST_FRACTION = 0.003
_BORDER_FRACTION = 0.004
_LEAST_RIVAL_IOU = 0.01
_UNCROWDED = 6  # Where an image has more boxes of one class, labels tend to leave some out.


def predicted_variances(found: Detections) -> dict[str, Tensor]:
    """[N, 4] each variance of the edges that the detector supplied, in px^2."""
    covariance = found.get("aleatoric_cov")
    aleatoric = None if covariance is None else variances(covariance)
    predicted = {"dfl": found.get("dfl_variance"), "aleatoric": aleatoric}
    return {name: values for name, values in predicted.items() if values is not None}


def edge_features(
    found: Detections, sizes: Tensor, unit_px: Tensor, of_image: Features
) -> Features:
    """[N, 4] predictors of the logarithm of each edge's error.

    `sizes` and `of_image` are per image. Lengths are measured in `unit_px`, [N, 1].
    """
    side, size = edge_sides(found.boxes).maximum(unit_px), sizes[found.image]
    to_border = torch.cat([found.boxes[:, :2], size - found.boxes[:, 2:]], dim=1)
    features = {
        "size": (side / unit_px).log(),
        "epistemic": (variances(found.epistemic_cov).sqrt() / side + _LEAST_FRACTION).log(),
        "border": (to_border < _BORDER_FRACTION * size.amax(1, keepdim=True)).float(),
        "confidence": found.scores.logit(1e-4)[:, None].expand(-1, 4),
    }
    for name, variance in predicted_variances(found).items():
        features[name] = (variance / unit_px.square() + 1e-4).log() / 2
        features[f"{name}_relative"] = features[name] - features["size"]
    if (anchor_spread := found.get("anchor_spread")) is not None:
        features["anchors"] = (anchor_spread / side + _LEAST_FRACTION).log()
    if of_image:
        for name in ("harm", "distance", "looseness"):
            features[name] = of_image[name][found.image, None].expand(-1, 4)
        # Blur costs a small box as many pixels as a large one.
        for a, b in product(("harm", "looseness"), ("size", "confidence")):
            features[f"{a} x {b}"] = features[a] * features[b]
    return features


def box_features(found: Detections, sizes: Tensor, edges: Features) -> Features:
    """[N] predictors of whether a detection is correct."""
    group = (found.image * found.class_count + found.labels).unique(return_inverse=True)[1]
    stronger, weaker = _rivals(found, group)
    features = {
        "confidence": edges["confidence"][:, 0],
        "size": (area(found.boxes) / sizes[found.image].prod(1) + 1e-6).log(),
        "epistemic_box": edges["epistemic"].mean(1),
        "epistemic_class": (found.class_disagreement + 1e-3).log(),
        "support": found.support,
        "stronger_rival": stronger.square(),
        "weaker_rival": weaker,
        "crowding": (group.bincount()[group] - _UNCROWDED).relu().log1p(),
    }
    if "class_probs" in found.optional:
        features["other_classes"] = (found.class_probs.sum(1) - found.scores + 1e-3).log()
    if "dfl" in edges:
        features["dfl_worst"] = edges["dfl_relative"].amax(1)
    if "aleatoric" in edges:
        features["aleatoric_mean"] = edges["aleatoric_relative"].mean(1)
    if "anchors" in edges:
        features["anchor_spread"] = edges["anchors"].exp().mean(1).log()
        features["anchor_spread_worst"] = edges["anchors"].amax(1)
        features["anchor_score"] = found.anchor_score / found.scores
    if "harm" in edges:
        features |= {name: edges[name][:, 0] for name in ("harm", "distance", "harm x confidence")}
    return features


def _rivals(found: Detections, group: Tensor) -> tuple[Tensor, Tensor]:
    """Each box's greatest IoU with a stronger and with a weaker box of its class."""
    stronger, weaker = torch.zeros_like(found.scores), torch.zeros_like(found.scores)
    for i, j, overlap in overlaps_between(found.boxes, found.boxes, group, group, _LEAST_RIVAL_IOU):
        stronger.scatter_reduce_(0, i, overlap * (found.scores[j] > found.scores[i]), "amax")
        weaker.scatter_reduce_(0, i, overlap * (found.scores[j] < found.scores[i]), "amax")
    return stronger, weaker


def unit_px(found: Detections, sizes: Tensor, reference_size: int | None) -> Tensor:
    """[N, 1] what one px would be if the longer side of each box's image had `reference_size`."""
    longer_side = sizes[found.image].amax(1, keepdim=True).float()
    return longer_side / reference_size if reference_size else torch.ones_like(longer_side)
