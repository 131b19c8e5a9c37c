"""The anchor-free head: one class tower and one DFL box tower per stride."""

import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from yolov8_uq.model.blocks import ConvBlock, linear, patches
from yolov8_uq.model.dropout import Cells
from yolov8_uq.model.spec import DFL_BINS, STRIDES
from yolov8_uq.ops.rows import Rows


@dataclass(frozen=True, eq=False)
class HeadOutput(Rows):
    """What the detector says at each anchor. The leading dimensions are [B, A] or [N]."""

    class_logits: Tensor  # [..., C]
    box_logits: Tensor  # [..., 4, R] over the distance to the left, top, right and bottom edges
    box_features: Tensor  # [..., F] the box tower's last hidden layer
    anchors_px: Tensor  # [..., 2] x, y
    strides: Tensor  # [..., 1] px per grid unit

    def boxes_px(self) -> Tensor:
        """The boxes at the mean of each edge's distribution, [..., 4]."""
        probs, bins = self._distribution()
        reach_px = (probs * bins).sum(-1) * self.strides
        near, far = self.anchors_px - reach_px[..., :2], self.anchors_px + reach_px[..., 2:]
        return torch.cat([near, far], dim=-1)

    def dfl_variance_grid(self) -> Tensor:
        """The variance of each edge's distribution, [..., 4] (thesis 4.1.3)."""
        probs, bins = self._distribution()
        mean = (probs * bins).sum(-1, keepdim=True)
        return (probs * (bins - mean).square()).sum(-1)

    def _distribution(self) -> tuple[Tensor, Tensor]:
        probs = self.box_logits.float().softmax(-1)
        return probs, torch.arange(probs.shape[-1], dtype=probs.dtype, device=probs.device)


# Lets `torch.export` take a detector as it is.
torch.export.register_dataclass(HeadOutput, serialized_type_name="yolov8_uq.HeadOutput")


@dataclass(frozen=True, eq=False)
class Anchors:
    """The output at N chosen anchors of a batch."""

    image: Tensor  # [N]
    anchor: Tensor  # [N] below A
    output: HeadOutput

    def __len__(self) -> int:
        return len(self.image)

    def __getitem__(self, rows: Tensor) -> "Anchors":
        return Anchors(self.image[rows], self.anchor[rows], self.output[rows])


class Dense(NamedTuple):
    """What inference needs at every cell of one stride, as [B, F, H, W] maps."""

    class_logits: Tensor
    features: Tensor
    box_first: Tensor | None
    """The box tower's first layer before its dropout, where many samples share it."""


class Tower(nn.Module):
    def __init__(self, inputs: int, width: int, outputs: int, bias: float) -> None:
        super().__init__()
        self.first = ConvBlock(inputs, width, 3)
        self.second = ConvBlock(width, width, 3)
        self.out = nn.Conv2d(width, outputs, 1)
        self.out.bias = nn.Parameter(torch.full((outputs,), bias))

    def hidden(self, x: Tensor) -> Tensor:
        return self.second(self.first(x))

    def read_rows(self, hidden: Tensor) -> Tensor:
        """The last layer, for hidden features [..., F] that are not laid out as a map."""
        return linear(hidden, self.out.weight.flatten(1), self.out.bias)

    def hidden_at(self, x: Tensor, wanted: Tensor, first: Tensor | None) -> Tensor:
        """`hidden` where `wanted` [B, H, W] is true, as [N, F], from those cells' neighbours."""
        near = F.max_pool2d(wanted.float(), 3, stride=1, padding=1)
        cells = near.nonzero(as_tuple=True)
        rows = self.first.forward_at(x, cells, first)
        known = rows.new_zeros(*wanted.shape, rows.shape[1]).index_put_(cells, rows)
        return self.second.forward_at(known.permute(0, 3, 1, 2), wanted.nonzero(as_tuple=True))

    def hidden_with_masks(
        self, x: Tensor, cells: Cells, masks: Mapping[nn.Module, Tensor]
    ) -> Tensor:
        """T samples of `hidden` at `cells`, [N, T, F], from the 5 x 5 patch of `x` around each.

        `masks` holds, for each block with dropout, the factors [B, T, 3, 3, F] about any one cell.
        """
        image, row, column = (index[:, None, None] for index in cells)
        step = torch.arange(-1, 2, device=x.device)
        image, row, column = torch.broadcast_tensors(image, row + step[:, None], column + step)
        inside = (row >= 0) & (row < x.shape[2]) & (column >= 0) & (column < x.shape[3])
        neighbours = image.flatten(), row.flatten(), column.flatten()
        rows = self.first.on_patches(patches(x, neighbours, 3))
        rows = (rows.unflatten(0, inside.shape) * inside[..., None])[:, None]
        if self.first in masks:
            rows = rows * masks[self.first][cells[0]]
        rows = self.second.on_patches(rows.flatten(2))
        return rows * masks[self.second][cells[0], :, 1, 1] if self.second in masks else rows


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
        return self.read(self.hidden(features), self.last_layers())

    def hidden(self, features: Sequence[Tensor]) -> dict[str, Tensor]:
        """What each tower's last layer sees, by the tower's name."""
        return {name: tower.hidden(features[int(name[-1])]) for name, tower in self._towers()}

    def last_layers(self) -> dict[str, Tensor]:
        """The weights and biases of the towers' last layers, by their names in the head."""
        return {name: tensor for name, tensor in self.named_parameters() if ".out." in name}

    def read(self, hidden: Mapping[str, Tensor], layers: Mapping[str, Tensor]) -> HeadOutput:
        """The output that `layers`, in the place of `last_layers`, make of `hidden`."""

        def out(tower: str) -> Tensor:
            weight, bias = layers[f"{tower}.out.weight"], layers[f"{tower}.out.bias"]
            return F.conv2d(hidden[tower], weight, bias)

        return _all_anchors(
            (out(f"classes.{level}"), out(f"boxes.{level}"), hidden[f"boxes.{level}"])
            for level in range(len(STRIDES))
        )

    def dense_part(self, features: Sequence[Tensor], box_first: bool = False) -> list[Dense]:
        """The part of inference that every cell needs; `sparse_part` or `rest` follows."""
        towers, dense = dict(self._towers()), []
        for level in range(len(STRIDES)):
            x, classes = features[level], towers[f"classes.{level}"]
            first = towers[f"boxes.{level}"].first.before_dropout(x) if box_first else None
            dense.append(Dense(classes.out(classes.hidden(x)), x, first))
        return dense

    def rest(self, dense: Sequence[Dense]) -> HeadOutput:
        """`forward` at every anchor, which needs no knowledge of where the objects are."""
        towers, levels = dict(self._towers()), []
        for level, (class_logits, x, first) in enumerate(dense):
            tower = towers[f"boxes.{level}"]
            hidden = tower.hidden(x) if first is None else tower.second(tower.first.drop(first))
            levels.append((class_logits, tower.out(hidden), hidden))
        return _all_anchors(levels)

    def sparse_part(self, dense: Sequence[Dense], wanted: Tensor) -> Anchors:
        """`forward` at just the anchors where `wanted` [B, A] is true."""
        towers, places, outputs, first_anchor = dict(self._towers()), [], [], 0
        for level, (class_logits, x, first) in enumerate(dense):
            tower, (height, width) = towers[f"boxes.{level}"], x.shape[2:]
            own = wanted[:, first_anchor : first_anchor + height * width].view(-1, height, width)
            image, row, column = cells = own.nonzero(as_tuple=True)
            hidden = tower.hidden_at(x, own, first)
            box_logits = tower.read_rows(hidden).unflatten(-1, (4, DFL_BINS))
            class_logits = class_logits.permute(0, 2, 3, 1)[cells]
            grid = _anchors(row, column, STRIDES[level])
            outputs.append(HeadOutput(class_logits, box_logits, hidden, *grid))
            places.append(torch.stack([image, first_anchor + row * width + column]))
            first_anchor += height * width
        image, anchor = torch.cat(places, dim=1)
        return Anchors(image, anchor, HeadOutput.cat(outputs))

    def sample_at(
        self, dense: Sequence[Dense], anchors: Anchors, masks: Mapping[nn.Module, Tensor]
    ) -> HeadOutput:
        """The output [N, T] at `anchors` under dropout's `masks`; see `Tower.hidden_with_masks`."""
        towers, output = dict(self._towers()), anchors.output
        count = next(iter(masks.values())).shape[1]
        drawn = output.map(lambda values: values[:, None].repeat_interleave(count, 1))
        column, row = (output.anchors_px / output.strides).long().T
        for level, stride in enumerate(STRIDES):
            own = (output.strides[:, 0] == stride).nonzero()[:, 0]
            x, cells = dense[level].features, (anchors.image[own], row[own], column[own])
            classes, boxes = towers[f"classes.{level}"], towers[f"boxes.{level}"]
            drawn.class_logits[own] = classes.read_rows(classes.hidden_with_masks(x, cells, masks))
            drawn.box_features[own] = hidden = boxes.hidden_with_masks(x, cells, masks)
            drawn.box_logits[own] = boxes.read_rows(hidden).unflatten(-1, (4, DFL_BINS))
        return drawn

    def _towers(self) -> list[tuple[str, Tower]]:
        return [
            (f"{kind}.{level}", tower)
            for level in range(len(STRIDES))
            for kind in ("boxes", "classes")
            if isinstance(tower := getattr(self, kind)[level], Tower)
        ]


def _all_anchors(levels: Iterable[tuple[Tensor, Tensor, Tensor]]) -> HeadOutput:
    """From each stride's maps of class logits, box logits and box features."""
    parts = []
    for maps, stride in zip(levels, STRIDES, strict=True):
        batch, _, height, width = maps[0].shape
        cell = torch.arange(height * width, device=maps[0].device).expand(batch, -1)
        grid = _anchors(cell // width, cell % width, stride)
        parts.append((*(m.permute(0, 2, 3, 1).flatten(1, 2) for m in maps), *grid))
    class_logits, box_logits, *rest = (torch.cat(p, dim=1) for p in zip(*parts, strict=True))
    return HeadOutput(class_logits, box_logits.unflatten(-1, (4, DFL_BINS)), *rest)


def _anchors(row: Tensor, column: Tensor, stride: int) -> tuple[Tensor, Tensor]:
    """The centres of cells in px, [..., 2], and their stride, [..., 1]."""
    centres = (torch.stack([column, row], dim=-1) + 0.5) * stride
    return centres, torch.full_like(centres[..., :1], stride)
