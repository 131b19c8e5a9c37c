"""Detections as PDQ and its RVC1 files take them: two Gaussian corners."""

import torch
from torch import Tensor

from yolov8_uq.ops.boxes import variances
from yolov8_uq.structures import Detections

_INSET_PX = 0.5
_SIGMAS_INSIDE = 2.5


def gaussian_corners(found: Detections, size: Tensor) -> tuple[Tensor, Tensor]:
    """The edges and their standard deviations, with all probability inside the image.

    PDQ discards probability outside the image, so an edge on the border would halve the whole
    box. As no true edge lies outside, such an edge's spread is narrowed to fit.
    """
    size = size.tile(2)
    boxes = found.boxes.clamp(min=_INSET_PX).minimum(size - _INSET_PX)
    room = torch.minimum(boxes, size - boxes)
    return boxes, variances(found.total_cov).sqrt().minimum(room / _SIGMAS_INSIDE)
