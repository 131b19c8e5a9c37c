"""Operations on rows that are grouped by an integer key."""

import torch
from torch import Tensor


def sort_within(group: Tensor, score: Tensor) -> Tensor:
    """The order that sorts rows by group, then by falling float32 score, then as they were."""
    return pack(group, -score).argsort(stable=True)


def pack(group: Tensor, value: Tensor) -> Tensor:
    """One int64 that sorts as (group, value) does; integers sort several times faster."""
    bits = value.float().view(torch.int32)
    ordered = (bits & 0x7FFFFFFF).mul_(bits.sign())  # A float is a sign and a magnitude.
    return ordered.add(group.long(), alpha=2**32)


def position_within(sorted_group: Tensor) -> Tensor:
    """For rows sorted by group: 0 for each group's first row, 1 for its second, and so on."""
    row = torch.arange(len(sorted_group), device=sorted_group.device)
    run = (sorted_group.diff(prepend=sorted_group[:1]) != 0).cumsum(0)
    return row - row.scatter_reduce(0, run, row, "amin", include_self=False).index_select(0, run)


def top_within(group: Tensor, score: Tensor, count: int) -> Tensor:
    """The `count` best rows of each group, in the order of `sort_within`."""
    order = sort_within(group, score)
    return order[position_within(group[order]) < count]
