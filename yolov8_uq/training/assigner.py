"""The Task-Aligned assigner (Feng et al. 2021): which anchors learn which object.

Each object nominates the `TOP_K` anchors inside it whose predictions are already best. All shapes
follow from the number of objects, so nothing here waits for the device.
"""

from dataclasses import dataclass

import torch
from torch import Tensor

from yolov8_uq.model.head import HeadOutput
from yolov8_uq.ops.boxes import complete_iou, from_xywh, to_xywh
from yolov8_uq.ops.rows import Rows
from yolov8_uq.structures import Targets
from yolov8_uq.tuning import tuning

TOP_K = 10
SCORE_POWER = 0.5
OVERLAP_POWER = 6.0
PAIR_BUDGET = 2**21
"""Object-anchor pairs held at once: about 250 MB at worst."""


@dataclass(frozen=True, eq=False)
class Assignment(Rows):
    """One row per nomination. Unsuccessful ones stay, so that the shapes are fixed."""

    image: Tensor  # [N]
    anchor: Tensor  # [N]
    target: Tensor  # [N] row of `Targets`
    positive: Tensor  # [N] true for at most one row per anchor
    quality: Tensor  # [N] the score that the anchor should predict; 0 unless positive

    def select(self, output: HeadOutput) -> HeadOutput:
        """The output at each row's anchor."""
        cell = self.image * output.strides.shape[1] + self.anchor
        return output.map(lambda values: values.flatten(0, 1).index_select(0, cell))


@torch.no_grad()
def assign(output: HeadOutput, targets: Targets, min_side_px: float = 16) -> Assignment:
    """Assign anchors to targets, widening sides below `min_side_px` to look for anchors inside."""
    boxes = output.boxes_px()
    nominees, inside, best_target = _nominate(output, boxes, targets, min_side_px)

    row = torch.arange(nominees.numel(), device=boxes.device)
    nominator, anchor, inside = row // TOP_K, nominees.flatten(), inside.flatten()
    image = targets.image[nominator]
    cell = image * boxes.shape[1] + anchor
    votes = torch.zeros_like(best_target).scatter_add_(0, cell, inside.long())
    last_vote = torch.full_like(best_target, -1)
    last_vote.scatter_reduce_(0, cell, row.where(inside, -1), "amax")
    positive = last_vote[cell] == row
    # An anchor with several nominations goes to the object that its box overlaps most.
    target = torch.where(votes[cell] > 1, best_target[cell], nominator)

    logits = output.class_logits[image, anchor, targets.labels[target]]
    truth = targets.boxes[target]
    eligible = positive & _holds(truth, output.anchors_px[image, anchor], min_side_px)
    overlap, alignment = _alignment(truth, boxes[image, anchor], logits, eligible)

    def best_of_target(values: Tensor) -> Tensor:
        return values.new_zeros(len(targets)).scatter_reduce_(0, target, values, "amax")[target]

    # An object's best-aligned anchor learns a score equal to the object's best overlap.
    quality = alignment * best_of_target(overlap) / (best_of_target(alignment) + 1e-9)
    return Assignment(image, anchor, target, positive, quality)


def _nominate(
    output: HeadOutput, boxes: Tensor, targets: Targets, min_side_px: float
) -> tuple[Tensor, Tensor, Tensor]:
    """Each target's best anchors, whether they lie inside it, and each anchor's best target."""
    batch, anchors, _ = boxes.shape
    device, count = boxes.device, len(targets)
    nominees = torch.empty(count, TOP_K, dtype=torch.long, device=device)
    nominees_inside = torch.empty_like(nominees, dtype=torch.bool)
    # Non-negative floats sort as their bits do. With an overlap in the high half of an integer and
    # this countdown in the low half, one maximum finds the best target, and the first of equals.
    countdown = count - torch.arange(count, device=device)
    first = countdown.new_zeros(batch).scatter_reduce_(0, targets.image, countdown, "amax")
    best = first[:, None].repeat(1, anchors).flatten()

    chunk = max(1, PAIR_BUDGET // anchors)
    for start in range(0, count, chunk):
        rows = slice(start, start + chunk)
        part = targets[rows]
        inside = _holds(part.boxes[:, None], output.anchors_px[0], min_side_px)
        # A CPU gains by leaving out the pairs that cannot count; a GPU would wait to learn which.
        if tuning(device).asynchronous:
            pairs = torch.arange(inside.numel(), device=device)
        else:
            pairs = inside.flatten().nonzero()[:, 0]
        target, anchor = pairs // anchors, pairs % anchors
        cell = part.image[target] * anchors + anchor
        overlap, alignment = _alignment(
            part.boxes.index_select(0, target),
            boxes.flatten(0, 1).index_select(0, cell),
            output.class_logits.flatten(0, 1)[cell, part.labels[target]],
            inside.flatten()[pairs],
        )
        table = alignment.new_zeros(inside.numel()).scatter_(0, pairs, alignment)
        nominees[rows] = table.view_as(inside).topk(TOP_K).indices
        nominees_inside[rows] = inside.gather(1, nominees[rows])
        key = overlap.view(torch.int32).long() << 32 | countdown[rows][target]
        best.scatter_reduce_(0, cell, key, "amax")
    return nominees, nominees_inside, count - (best & 0xFFFFFFFF)


def _holds(boxes: Tensor, points: Tensor, min_side_px: float) -> Tensor:
    centres, sides = to_xywh(boxes).split(2, dim=-1)
    x1, y1, x2, y2 = from_xywh(torch.cat([centres, sides.clamp(min=min_side_px)], -1)).unbind(-1)
    x, y = points[..., 0].contiguous(), points[..., 1].contiguous()
    return torch.minimum(torch.minimum(x - x1, x2 - x), torch.minimum(y - y1, y2 - y)) > 0


def _alignment(
    truth: Tensor, boxes: Tensor, logits: Tensor, eligible: Tensor
) -> tuple[Tensor, Tensor]:
    """The overlap of predictions with the truth, and how well score and overlap are aligned."""
    overlap = complete_iou(truth, boxes).clamp_(min=0).mul_(eligible)
    return overlap, logits.float().sigmoid().pow(SCORE_POWER) * overlap.pow(OVERLAP_POWER)
