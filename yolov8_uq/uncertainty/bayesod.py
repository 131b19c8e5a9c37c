"""BayesOD (Harakeh et al. 2019; thesis 3.2): fusing the anchors that NMS would discard.

Each anchor counts as an independent measurement of its object, under a flat prior. Their Gaussians
multiply, and their class probabilities add up as the counts of a Beta distribution do.
"""

import torch
from torch import Tensor

from yolov8_uq.errors import require
from yolov8_uq.structures import Samples
from yolov8_uq.uncertainty.suppression import Votes

# Samples reach down to half the confidence threshold, so a box above the threshold has all of
# these voters, whatever the threshold is.
_LEAST_SCORE_SHARE = 0.5
_LEAST_VARIANCE_PX = 1e-6


def merge_anchors(kept: Samples, votes: Votes) -> Samples:
    """Replace each box, its aleatoric covariance and its scores by the posterior of its votes."""
    needed = {"aleatoric_cov", "class_probs"}
    require(needed <= kept.optional.keys(), "bayesod needs a detector that predicts box variances")
    anchors, boxes = votes.anchors[votes.anchor], len(kept)
    counts = (votes.score >= _LEAST_SCORE_SHARE * kept.scores[votes.box]).float()
    class_probs = votes.total(counts[:, None] * anchors.class_probs, boxes)
    class_probs /= votes.total(counts, boxes)[:, None]

    precision = counts[:, None, None] * _inverse(anchors.aleatoric_cov)
    offset = (anchors.boxes - kept.boxes[votes.box]).double()
    covariance = torch.linalg.inv(votes.total(precision, boxes))
    shift = covariance @ votes.total(precision @ offset[..., None], boxes)
    return kept.with_fields(
        boxes=kept.boxes + shift[..., 0].float(),
        aleatoric_cov=covariance.float(),
        class_probs=class_probs,
        scores=class_probs.gather(1, kept.labels[:, None])[:, 0],
    )


def _inverse(covariance: Tensor) -> Tensor:
    floor = _LEAST_VARIANCE_PX * torch.eye(4, device=covariance.device)
    return torch.linalg.inv((covariance + floor).double())
