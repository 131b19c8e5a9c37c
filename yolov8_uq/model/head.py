"""The anchor-free head: one class tower and one DFL box tower per stride."""

import math
from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from yolov8_uq.model.blocks import ConvBlock
from yolov8_uq.model.spec import DFL_BINS, STRIDES
from yolov8_uq.structures import HeadOutput


class Tower(nn.Module):
    def __init__(self, inputs: int, width: int, outputs: int, bias: float) -> None:
        super().__init__()
        self.first = ConvBlock(inputs, width, 3)
        self.second = ConvBlock(width, width, 3)
        self.out = nn.Conv2d(width, outputs, 1)
        self.out.bias = nn.Parameter(torch.full((outputs,), bias))

    def forward(self, x: Tensor) -> Tensor:
        return self.out(self.second(self.first(x)))


class Head(nn.Module):
    def __init__(self, widths: Sequence[int], classes: int, class_width: int | None) -> None:
        super().__init__()
        self.box_width = max(widths[0] // 4, 4 * DFL_BINS)
        self.class_width = class_width or max(widths[0], min(classes, 100))
        self.boxes = nn.ModuleList(Tower(w, self.box_width, 4 * DFL_BINS, 2.0) for w in widths)
        # The class bias starts at the odds of five objects in a 640 px image.
        self.classes = nn.ModuleList(
            Tower(w, self.class_width, classes, math.log(5 / classes / (640 / stride) ** 2))
            for w, stride in zip(widths, STRIDES, strict=True)
        )

    def forward(self, features: Sequence[Tensor]) -> HeadOutput:
        levels = [self._level(level, x) for level, x in enumerate(features)]
        class_logits, box_logits, hidden, anchors, strides = (
            torch.cat(parts, dim=1) for parts in zip(*levels, strict=True)
        )
        box_logits = box_logits.unflatten(-1, (4, DFL_BINS))
        return HeadOutput(class_logits, box_logits, hidden, anchors, strides)

    def _level(self, level: int, x: Tensor) -> tuple[Tensor, ...]:
        tower = self.box_tower(level)
        hidden = tower.second(tower.first(x))
        maps = (self.classes[level](x), tower.out(hidden), hidden)
        batch, _, height, width = x.shape
        cell = torch.arange(height * width, device=x.device).expand(batch, -1)
        grid = _anchors(cell // width, cell % width, STRIDES[level])
        return *(m.permute(0, 2, 3, 1).flatten(1, 2) for m in maps), *grid

    def dense_part(self, features: Sequence[Tensor]) -> list[tuple[Tensor, Tensor]]:
        """Per stride, the class logits and the box tower's first layer; `sparse_part` follows."""
        return [
            (self.classes[level](features[level]), self.box_tower(level).first(features[level]))
            for level in range(len(STRIDES))
        ]

    def sparse_part(
        self, dense: Sequence[tuple[Tensor, Tensor]], min_logit: float
    ) -> tuple[Tensor, HeadOutput]:
        """`forward` at just the anchors with a class logit above `min_logit`, and their images."""
        images, outputs = [], []
        for level, (class_logits, hidden) in enumerate(dense):
            tower, class_logits = self.box_tower(level), class_logits.permute(0, 2, 3, 1)
            cells = (class_logits.amax(-1).float() > min_logit).nonzero(as_tuple=True)
            hidden = tower.second.forward_at(hidden, cells)
            box_logits = F.linear(hidden, tower.out.weight.flatten(1), tower.out.bias)
            box_logits = box_logits.unflatten(-1, (4, DFL_BINS))
            grid = _anchors(cells[1], cells[2], STRIDES[level])
            outputs.append(HeadOutput(class_logits[cells], box_logits, hidden, *grid))
            images.append(cells[0])
        return torch.cat(images), HeadOutput.cat(outputs)

    def box_tower(self, level: int) -> Tower:
        tower = self.boxes[level]
        assert isinstance(tower, Tower)
        return tower


def _anchors(row: Tensor, column: Tensor, stride: int) -> tuple[Tensor, Tensor]:
    """The centres of cells in px, [..., 2], and their stride, [..., 1]."""
    centres = (torch.stack([column, row], dim=-1) + 0.5) * stride
    return centres, torch.full_like(centres[..., :1], stride)
