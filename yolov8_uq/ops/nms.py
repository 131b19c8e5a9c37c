"""Greedy non-maximum suppression (NMS) of many groups at once, with no time limit.

torchvision's is the tests' oracle. This one also returns the overlapping pairs, and it is faster on
many groups, because it never compares boxes that lie far apart.
"""

from typing import NamedTuple

import torch
from torch import Tensor

from yolov8_uq.ops.overlaps import join_pairs, overlaps_within
from yolov8_uq.tuning import tuning


class Suppression(NamedTuple):
    keep: Tensor  # the rows that survive, ascending
    first: Tensor  # [pairs] and
    second: Tensor  # [pairs] the rows that overlap by at least the threshold


def nms(
    boxes: Tensor, group: Tensor, threshold: float, exempt: Tensor | None = None
) -> Suppression:
    """A box suppresses the later boxes of its group that it overlaps by more than `threshold`.

    Two boxes that are both `exempt` leave each other alone.
    """
    i, j, overlap = join_pairs(overlaps_within(boxes, group, threshold), boxes)
    above = overlap > threshold
    if exempt is not None:
        above &= ~(exempt[i] & exempt[j])
    weak = i.maximum(j).where(above, len(boxes))
    return Suppression(_survivors(i.minimum(j), weak, len(boxes)), i, j)


def _survivors(strong: Tensor, weak: Tensor, count: int) -> Tensor:
    """The rows, ascending, that greedy NMS keeps, given all pairs in which one could suppress.

    A box that no living box threatens is safe, and a box that no safe box threatens lives on: each
    round takes both steps. A pair that does not count has the spare row `count` as its weak box.
    """
    spare = strong.new_full((), count)
    alive = torch.arange(count + 1, device=strong.device) < spare
    while len(strong):
        acting = alive
        for _ in range(2 * tuning(strong.device).rounds):
            acting = alive.index_fill(0, weak.where(acting.index_select(0, strong), spare), False)
        alive = acting
        rest = (alive.index_select(0, strong) & alive.index_select(0, weak)).nonzero()[:, 0]
        strong, weak = strong.index_select(0, rest), weak.index_select(0, rest)
    return alive.nonzero()[:, 0]
