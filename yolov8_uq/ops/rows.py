"""A table whose columns are tensors."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any, Self

import torch
from torch import Tensor

from yolov8_uq.tuning import tuning


@dataclass(frozen=True, eq=False)
class Rows:
    """Tensors that share their leading dimensions and are indexed, moved and joined together."""

    def tensors(self) -> dict[str, Tensor]:
        return {name: value for name, value in vars(self).items() if isinstance(value, Tensor)}

    def map(self, function: Callable[[Tensor], Tensor]) -> Self:
        return replace(self, **{name: function(value) for name, value in self.tensors().items()})

    def __len__(self) -> int:
        return len(next(iter(self.tensors().values())))

    def __getitem__(self, index: Any) -> Self:
        """Select rows by mask, indices or slice. One integer gives one row, still as rows."""
        index = [index] if isinstance(index, int) else index
        if isinstance(index, Tensor) and index.ndim == 1 and index.dtype == torch.bool:
            if len(index) != len(self):
                raise IndexError(f"a mask of {len(index)} does not fit {len(self)} rows")
            rows = index.nonzero()[:, 0]  # once, and not for each field
            return self.map(lambda value: value.index_select(0, rows.to(value.device)))
        return self.map(lambda value: value[index])

    def to(self, device: torch.device | str, non_blocking: bool = False) -> Self:
        column = next(iter(self.tensors().values()))
        to_host = torch.device(device).type == "cpu" and tuning(column.device).asynchronous
        if non_blocking or not to_host:
            return self.map(lambda value: value.to(device, non_blocking=non_blocking))
        moved = self.to(device, non_blocking=True)
        column[:1].to(device)  # A GPU copies in order, so this one wait serves all columns.
        return moved.map(Tensor.clone)  # out of pinned memory, which is scarce

    def pin_memory(self) -> Self:
        return self.map(Tensor.pin_memory)

    @classmethod
    def cat(cls, parts: Sequence[Self]) -> Self:
        """Join the rows of one or more parts; other fields come from the first."""
        if len(parts) == 1:
            return parts[0]
        tables = [part.tensors() for part in parts]
        return replace(parts[0], **{n: torch.cat([t[n] for t in tables]) for n in tables[0]})
