"""Selecting the anchors above a threshold in many passes, without waiting for a GPU after each.

To size its result, a selection must wait for the pass to end. But passes over the same images
select about as many anchors. So only the first waits; the others make room for twice as many, and
fill what is left with anchors below the threshold. A pass that needed more room is repeated.
"""

from collections.abc import Callable, Sequence
from contextvars import ContextVar
from dataclasses import dataclass
from typing import TypeVar

import torch
from torch import Tensor

from yolov8_uq.tuning import tuning

T = TypeVar("T")


@dataclass
class _Room:
    exceeded: Tensor
    fraction: float | None = None  # of all anchors


_ROOM: ContextVar[_Room | None] = ContextVar("room", default=None)


def at_least(wanted: Tensor) -> tuple[Tensor, ...]:
    """The places where `wanted` [B, A] is true. Within `run_passes`, others may follow."""
    room = _ROOM.get()
    if room is None or room.fraction is None:
        places = wanted.nonzero(as_tuple=True)
        if room:
            room.fraction = 2 * len(places[0]) / wanted.numel() + 0.005
        return places
    size = int(room.fraction * wanted.numel())
    room.exceeded = room.exceeded | (wanted.sum() > size)
    first = wanted.flatten().byte().argsort(descending=True, stable=True)[:size]
    return first // wanted.shape[1], first % wanted.shape[1]


def run_passes(run: Callable[[int], T], numbers: Sequence[int], device: torch.device) -> list[T]:
    """The result of `run` for each of `numbers`. It may be called twice with one."""
    if not tuning(device).asynchronous or len(numbers) == 1 or _ROOM.get():
        return list(map(run, numbers))
    no = torch.zeros((), dtype=torch.bool, device=device)
    results, exceeded, token = [], [], _ROOM.set(room := _Room(no))
    try:
        for number in numbers:
            room.exceeded = no
            results.append(run(number))
            exceeded.append(room.exceeded)
    finally:
        _ROOM.reset(token)
    outcomes = zip(numbers, results, torch.stack(exceeded).tolist(), strict=True)
    return [run(number) if again else result for number, result, again in outcomes]
