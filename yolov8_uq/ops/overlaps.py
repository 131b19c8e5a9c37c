"""Finding all pairs of boxes that overlap, in many images at once, without trying every pair.

A sweep from left to right serves ordinary images. Where it would try too many pairs, as in a
column or a heap of boxes, a k-d tree finds the same ones. All thresholds are above 0.
"""

from collections.abc import Callable, Iterable, Iterator
from itertools import pairwise, repeat

import torch
from torch import Tensor

from yolov8_uq.ops.boxes import iou, sides
from yolov8_uq.ops.groups import pack
from yolov8_uq.tuning import tuning

Pairs = Iterator[tuple[Tensor, Tensor, Tensor]]
"""Pieces of (row, row, IoU), in no particular order."""
Part = Callable[[], Tensor] | None

# In pairs that could be tried instead: to sort a box, to store it in the tree, and to search there.
_SORT_COST, _STORE_COST, _SEARCH_COST = 16, 100, 300


def overlaps_within(boxes: Tensor, group: Tensor, threshold: float, part: Part = None) -> Pairs:
    """Each pair in a group with IoU >= `threshold`, once.

    `part` numbers the boxes from 0, and is asked again after each piece. Pairs of boxes with equal
    numbers may be left out.
    """
    order, keys, reach = _sweep_order(boxes, group, threshold)
    start = torch.arange(1, len(order) + 1, device=order.device)
    counts = (torch.searchsorted(keys, reach + 1) - start).clamp_(min=0)
    if (total := int(counts.sum())) <= (_STORE_COST + _SEARCH_COST) * len(boxes):
        yield from _sweep(boxes, order, start, counts, total, threshold)
        return
    tree = _Tree(boxes, group)
    for i, j, overlap in tree.search(boxes[tree.order], start, tree.group, threshold, part):
        yield tree.order[i], j, overlap


def overlaps_between(
    a: Tensor, b: Tensor, a_group: Tensor, b_group: Tensor, threshold: float
) -> Pairs:
    """Each row of `a` and row of `b` that are of one group and have IoU >= `threshold`."""
    find, (groups, b_order) = torch.searchsorted, b_group.sort()
    first = find(groups, a_group.contiguous())
    start, counts = first + len(a), find(groups, a_group + 1) - first
    order = torch.cat([torch.arange(len(a), device=a.device), b_order + len(a)])
    if (total := int(counts.sum())) > _SORT_COST * (len(a) + len(b)):
        # Only now is a sweep better than trying all pairs. Its keys need the groups' ranks.
        a_group, b_group = first.where(counts > 0, -1), find(groups, b_group.contiguous())
        a_order, a_keys, a_reach = _sweep_order(a, a_group, threshold)
        b_order, b_keys, b_reach = _sweep_order(b, b_group, threshold)
        order = torch.cat([a_order, b_order + len(a)])
        start = torch.cat([find(b_keys, a_keys) + len(a), find(a_keys, b_keys + 1)])
        stop = torch.cat([find(b_keys, a_reach + 1) + len(a), find(a_keys, b_reach + 1)])
        counts = (stop - start).clamp_(min=0)
        if (total := int(counts.sum())) > _SEARCH_COST * len(a) + _STORE_COST * len(b):
            yield from _Tree(b, b_group).search(a, first, a_group, threshold)
            return
    for i, j, overlap in _sweep(torch.cat([a, b]), order, start, counts, total, threshold):
        yield i.minimum(j), i.maximum(j) - len(a), overlap


def join_pairs(pieces: Iterable[tuple[Tensor, ...]], like: Tensor) -> tuple[Tensor, ...]:
    """The pieces of (i, j, value) as three tensors, with `like`'s device if there are none."""
    found = list(pieces) or [(like.new_empty(0, dtype=torch.long),) * 2 + (like.new_empty(0),)]
    return found[0] if len(found) == 1 else tuple(map(torch.cat, zip(*found, strict=True)))


def _sweep_order(boxes: Tensor, group: Tensor, threshold: float) -> tuple[Tensor, Tensor, Tensor]:
    """The order by group and left edge, each box's key in it, and the last key that it can match.

    An IoU of t needs an intersection at least t times as wide as either box. So a box can only
    match those later boxes whose left edge lies in the first 1 - t of its width.
    """
    left, right = boxes[:, 0], boxes[:, 2]
    keys, order = pack(group, left).sort(stable=True)
    # The slack, here and two floats further on, covers rounding in the IoU itself.
    limit = right - (right - left) * (threshold * 0.999)
    return order, keys, pack(group, limit).index_select(0, order) + 2


def _sweep(
    boxes: Tensor, order: Tensor, start: Tensor, counts: Tensor, total: int, threshold: float
) -> Pairs:
    """Try each box order[i] with the counts[i] boxes from order[start[i]] on."""
    budget = tuning(boxes.device).box_pairs
    firsts = counts.cumsum(0) - counts
    shift = start - firsts  # from a pair's number to its j
    cuts = [[0, 0], [len(counts), total]]  # each a row and its first pair
    if total > budget:
        marks = torch.arange(budget, total, budget, device=boxes.device)
        rows = (torch.searchsorted(firsts, marks, right=True) - 1).unique()
        cuts[1:1] = torch.stack([rows, firsts[rows]], dim=1).tolist()
    edges = boxes.index_select(0, order).T.contiguous()
    for (first_row, first_pair), (last_row, last_pair) in pairwise(cuts):
        i = torch.repeat_interleave(counts[first_row:last_row], output_size=last_pair - first_pair)
        i += first_row
        j = torch.arange(first_pair, last_pair, device=boxes.device) + shift.index_select(0, i)
        overlap = iou(_columns(edges, i).T, _columns(edges, j).T)
        hits = (overlap >= threshold).nonzero()[:, 0]
        i, j = (order.index_select(0, rows.index_select(0, hits)) for rows in (i, j))
        yield i, j, overlap.index_select(0, hits)


class _Tree:
    """Each node is halved along the edge that varies most, until no leaf has two boxes.

    The N boxes have places, which `order` and `group` follow. Place p is in node p * 2**depth // N.
    """

    def __init__(self, boxes: Tensor, group: Tensor) -> None:
        self.group, self.order = group.sort()
        first = torch.searchsorted(self.group, self.group)
        values, place = _describe(boxes), torch.arange(len(boxes), device=boxes.device)
        self.levels = []
        for depth in range(len(boxes).bit_length() + 1):
            node, own = (place << depth) // len(boxes), _columns(values, self.order)
            least, most = _extremes(own, node, 2**depth)
            self.levels.append((node, torch.cat([least[:2], most[2:6], least[6:]])))
            axis = ((most - least)[:4] / most[4:6].repeat(2, 1)).nan_to_num(0).max(0).indices
            self.order = self.order[pack(node + first, own[axis[node], place]).argsort()]

    def search(
        self, boxes: Tensor, start: Tensor, group: Tensor, threshold: float, part: Part = None
    ) -> Pairs:
        """Each of `boxes` descends to its matches in its group, from the place `start` on.

        With a `part`, they are the tree's own boxes, in its order.
        """
        values, size = _describe(boxes), len(self.order)
        places = torch.stack([start, torch.searchsorted(self.group, group, right=True) - 1])
        budget = max(tuning(boxes.device).box_pairs // 2, size)
        row = torch.arange(len(boxes), device=boxes.device)
        waiting = [(1, row, torch.zeros_like(row))]
        while waiting:
            depth, i, node = waiting.pop()
            (node_of, bounds), node = self.levels[depth], torch.stack([2 * node, 2 * node + 1])
            overlap = _greatest_iou(_columns(values, i[None]), _columns(bounds, node))
            first, last = _columns((places << depth) // size, i)
            wanted = (overlap >= threshold) & (first <= node) & (node <= last)
            if part:
                own = part().index_select(0, self.order)[None]
                least, most = _extremes(own, node_of, 2**depth)
                wanted &= _columns(least.where(least == most, -1), node)[0] != _columns(own, i)
            hits = wanted.flatten().nonzero()[:, 0]
            i, node = i.repeat(2).index_select(0, hits), node.take(hits)
            if depth == len(self.levels) - 1:
                leaves = self.order.new_zeros(2**depth).scatter_(0, node_of, self.order)
                yield i, leaves.index_select(0, node), overlap.take(hits)
            elif len(hits):
                waiting += zip(repeat(depth + 1), i.split(budget), node.split(budget))


def _describe(boxes: Tensor) -> Tensor:
    """[7, N]: the edges, sides and area. A node has its hull, greatest sides and least area."""
    size = sides(boxes).clamp(min=0).T
    return torch.cat([boxes.T, size, size[:1] * size[1:]])


def _greatest_iou(a: Tensor, b: Tensor) -> Tensor:
    """It rounds as `iou` does, so it is never below that, and equal to it for two single boxes."""
    both = a[2:6].minimum(b[2:6])
    width, height = (both[:2] - a[:2].maximum(b[:2])).minimum(both[2:]).clamp_(min=0)
    shared = width * height
    return shared / (a[6] + b[6] - shared).clamp(min=torch.finfo(shared.dtype).tiny)


def _extremes(values: Tensor, node: Tensor, nodes: int) -> tuple[Tensor, Tensor]:
    """The least and the greatest of `values` [C, N] in each node, or 0 in an empty one."""
    zeros, index = values.new_zeros(len(values), nodes), node.expand_as(values)
    least = zeros.scatter_reduce(1, index, values, "amin", include_self=False)
    return least, zeros.scatter_reduce(1, index, values, "amax", include_self=False)


def _columns(table: Tensor, index: Tensor) -> Tensor:
    """`table[:, index]`, but faster."""
    return table.gather(1, index.flatten().expand(len(table), -1)).unflatten(1, index.shape)
