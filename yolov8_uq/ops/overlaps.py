"""Finding all pairs of boxes that overlap, in many images at once, without trying every pair."""

from collections.abc import Iterable, Iterator

import torch
from torch import Tensor

from yolov8_uq.ops.boxes import iou
from yolov8_uq.ops.groups import pack
from yolov8_uq.tuning import tuning


def overlaps_within(
    boxes: Tensor, group: Tensor, threshold: float
) -> Iterator[tuple[Tensor, Tensor, Tensor]]:
    """Yield (row, row, IoU), in pieces, once for each pair in a group with IoU >= `threshold`."""
    order, stop = _sweep_order(boxes, group, threshold)
    start = torch.arange(1, len(order) + 1, device=order.device)
    for i, j, overlap in _overlapping_pairs(boxes.index_select(0, order), start, stop, threshold):
        yield order.index_select(0, i), order.index_select(0, j), overlap


def overlaps_between(
    a: Tensor, b: Tensor, a_group: Tensor, b_group: Tensor, threshold: float
) -> Iterator[tuple[Tensor, Tensor, Tensor]]:
    """Yield (row of a, row of b, IoU), in pieces and in order, for the pairs within each group."""
    groups, order = b_group.sort(stable=True)
    start = torch.searchsorted(groups, a_group) + len(a)
    stop = torch.searchsorted(groups, a_group, right=True) + len(a)
    for i, j, overlap in _overlapping_pairs(torch.cat([a, b[order]]), start, stop, threshold):
        yield i, order[j - len(a)], overlap


def join_pairs(pieces: Iterable[tuple[Tensor, ...]], like: Tensor) -> tuple[Tensor, ...]:
    """The pieces of (i, j, value) as three tensors, with `like`'s device if there are none."""
    none = like.new_empty(0)
    return tuple(map(torch.cat, zip((none.long(), none.long(), none), *pieces, strict=True)))


def _sweep_order(boxes: Tensor, group: Tensor, threshold: float) -> tuple[Tensor, Tensor]:
    """Sort boxes by group and left edge, and find how far along that order each can reach.

    An IoU of t needs an intersection at least t times as wide as either box. So a box can only
    match those later boxes whose left edge lies in the first 1 - t of its width: the rows from
    its own up to, but not including, its entry of the second tensor.
    """
    keys, order = pack(group, boxes[:, 0]).sort(stable=True)
    left, right = boxes[order, 0], boxes[order, 2]
    # The slack, here and two floats further on, covers rounding in the IoU itself.
    limit = right - (right - left) * (threshold * 0.999)
    return order, torch.searchsorted(keys, pack(group[order], limit) + 2, right=True)


def _overlapping_pairs(
    boxes: Tensor, start: Tensor, stop: Tensor, threshold: float
) -> Iterator[tuple[Tensor, Tensor, Tensor]]:
    """Yield (i, j, IoU), in pieces, for all start[i] <= j < stop[i] with IoU >= `threshold`."""
    counts = (stop - start).clamp_(min=0)
    ends = counts.cumsum(0)
    shift = start - (ends - counts)  # from a pair's number to its j
    budget = tuning(boxes.device).box_pairs
    marks = torch.arange(1, int(counts.sum()) // budget + 2, device=boxes.device) * budget
    cuts = torch.searchsorted(ends, marks, right=True).unique()
    cuts = cuts[cuts > 0]
    edges = boxes.T.contiguous()
    first_row = first_pair = 0
    for last_row, last_pair in zip(cuts.tolist(), ends[cuts - 1].tolist(), strict=True):
        i = torch.repeat_interleave(counts[first_row:last_row], output_size=last_pair - first_pair)
        i += first_row
        j = torch.arange(first_pair, last_pair, device=boxes.device) + shift.index_select(0, i)
        overlap = iou(_columns(edges, i), _columns(edges, j))
        hits = (overlap >= threshold).nonzero()[:, 0]
        yield i.index_select(0, hits), j.index_select(0, hits), overlap.index_select(0, hits)
        first_row, first_pair = last_row, last_pair


def _columns(edges: Tensor, index: Tensor) -> Tensor:
    """Boxes [N, 4] from `edges` [4, all], with each edge still contiguous in memory."""
    return edges.gather(1, index.expand(4, -1)).T
