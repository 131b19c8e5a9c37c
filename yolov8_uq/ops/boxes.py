"""Box geometry. Boxes are (x1, y1, x2, y2) in the last dimension; the others broadcast."""

import math
from typing import Literal

import torch
from torch import Tensor

Coordinates = Literal["edges", "xywh"]
"""The four numbers that describe a box: its edges, or its centre and size."""

_EPS = 1e-7


def sides(boxes: Tensor) -> Tensor:
    """Width and height, [..., 2]."""
    return boxes[..., 2:] - boxes[..., :2]


def edge_sides(boxes: Tensor) -> Tensor:
    """The side along which each edge moves, (w, h, w, h): the yardstick of an edge's error."""
    return sides(boxes).tile(2)


def relative_variance(variance_px: Tensor, boxes: Tensor) -> Tensor:
    """The mean of four edges' variances, each as a fraction of its side squared."""
    return (variance_px / edge_sides(boxes).clamp(min=1).square()).mean(-1)


def area(boxes: Tensor) -> Tensor:
    x1, y1, x2, y2 = boxes.unbind(-1)
    return (x2 - x1) * (y2 - y1)


def diameter(boxes: Tensor) -> Tensor:
    """The length of the diagonal."""
    return sides(boxes).norm(dim=-1)


def clip(boxes: Tensor, size: Tensor) -> Tensor:
    """The part inside an image of `size`, (width, height)."""
    return boxes.clamp(min=0).minimum(size.tile(2))


def intersection(a: Tensor, b: Tensor) -> Tensor:
    (ax1, ay1, ax2, ay2), (bx1, by1, bx2, by2) = a.unbind(-1), b.unbind(-1)
    width, height = ax2.minimum(bx2) - ax1.maximum(bx1), ay2.minimum(by2) - ay1.maximum(by1)
    return width.clamp(min=0) * height.clamp(min=0)


def iou(a: Tensor, b: Tensor) -> Tensor:
    """Intersection over union. A box without area overlaps nothing, itself included."""
    shared = intersection(a, b)
    return shared / (area(a) + area(b) - shared).clamp(min=torch.finfo(shared.dtype).tiny)


def complete_iou(a: Tensor, b: Tensor) -> Tensor:
    """IoU less penalties for distance and aspect ratio (Zheng et al. 2020, eq. 9 to 11)."""
    ax1, ay1, ax2, ay2 = a.unbind(-1)
    bx1, by1, bx2, by2 = b.unbind(-1)
    a_width, a_height = ax2 - ax1, ay2 - ay1 + _EPS
    b_width, b_height = bx2 - bx1, by2 - by1 + _EPS
    shared = intersection(a, b)
    overlap = shared / (a_width * a_height + b_width * b_height - shared + _EPS)

    hull_width = torch.maximum(ax2, bx2) - torch.minimum(ax1, bx1)
    hull_height = torch.maximum(ay2, by2) - torch.minimum(ay1, by1)
    centre_gap = ((bx1 + bx2 - ax1 - ax2).square() + (by1 + by2 - ay1 - ay2).square()) / 4
    distance = centre_gap / (hull_width.square() + hull_height.square() + _EPS)

    angle_gap = torch.atan(b_width / b_height) - torch.atan(a_width / a_height)
    aspect = 4 / math.pi**2 * angle_gap.square()
    trade_off = (aspect / (1 - overlap + aspect + _EPS)).detach()
    return overlap - (distance + aspect * trade_off)


def to_xywh(boxes: Tensor) -> Tensor:
    """Edges to centre and size. The map is linear, so it also serves for errors."""
    return torch.cat([(boxes[..., :2] + boxes[..., 2:]) / 2, sides(boxes)], dim=-1)


def to_corner_and_size(boxes: Tensor) -> Tensor:
    """Edges to COCO's (x1, y1, width, height)."""
    return torch.cat([boxes[..., :2], sides(boxes)], dim=-1)


def from_xywh(boxes: Tensor) -> Tensor:
    centre, half = boxes[..., :2], boxes[..., 2:] / 2
    return torch.cat([centre - half, centre + half], dim=-1)


def edge_covariance(variance: Tensor, coordinates: Coordinates) -> Tensor:
    """The covariance of the edges, [..., 4, 4], given independent variances in `coordinates`."""
    covariance = torch.diag_embed(variance)
    return covariance if coordinates == "edges" else from_xywh(from_xywh(covariance).mT)


def variances(covariance: Tensor, coordinates: Coordinates = "edges") -> Tensor:
    """The variances in `coordinates`, [..., 4], given the covariance of the edges."""
    if coordinates == "xywh":
        covariance = to_xywh(to_xywh(covariance).mT)
    return covariance.diagonal(dim1=-2, dim2=-1)
