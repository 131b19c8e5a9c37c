"""How far scores are from the frequencies they claim. Bins are equal and closed on the left."""

import torch
from torch import Tensor

from yolov8_uq.metrics.bootstrap import Bootstrap, Estimate
from yolov8_uq.structures import Boxes


def dece(found: Boxes, correct: Tensor, bootstrap: Bootstrap, bins: int = 10) -> Estimate:
    """Detection ECE (Küppers et al. 2020): score against precision, with classes pooled."""
    key = score_bin(found.scores, bins)
    gaps = bootstrap.totals_by(key, bins, found.image, correct.double() - found.scores)
    return gaps.abs().sum(1) / bootstrap.total(found.image)


def laece(found: Boxes, iou: Tensor, bootstrap: Bootstrap, bins: int = 25) -> Estimate:
    """Localisation-aware ECE (Kuzucu et al. 2024): score against IoU, for each class detected."""
    present, label = found.labels.unique(return_inverse=True)
    key = label * bins + score_bin(found.scores, bins)
    gaps = bootstrap.totals_by(key, len(present) * bins, found.image, iou - found.scores)
    counts = bootstrap.totals_by(label, len(present), found.image, torch.ones(len(found)))
    return (gaps.abs().unflatten(1, (len(present), bins)).sum(2) / counts).nanmean(1)


def score_bin(scores: Tensor, bins: int) -> Tensor:
    return (scores.double() * bins).long().clamp(max=bins - 1)
