"""Choosing a threshold on the probability by conformal risk control (Angelopoulos et al. 2024).

An image's loss is target * objects - correct boxes for recall, and target * boxes - correct boxes
for precision. The threshold must keep the total loss at or below 0 even with one more image that is
as bad as the worst. The expected loss of a new image is then at most 0, so the target is met.
"""

import torch
from torch import Tensor

from yolov8_uq.errors import require
from yolov8_uq.ops.groups import position_within


def choose_threshold(
    probability: Tensor,
    correct: Tensor,
    image: Tensor,
    objects: Tensor,
    recall: float | None,
    precision: float | None,
) -> float:
    """The least probability to report. `objects` counts each image's labels.

    For recall alone it is as high as possible, and otherwise as low as precision allows.
    """
    probability, order = probability.sort(descending=True, stable=True)
    correct, image = correct[order], image[order]
    wrong, by_image = (~correct).nonzero()[:, 0], image[~correct].argsort(stable=True)
    wrong_so_far = torch.ones_like(image)
    wrong_so_far[wrong[by_image]] = position_within(image[wrong][by_image]) + 1
    hits, boxes = correct.cumsum(0), torch.arange(1, len(correct) + 1)
    sure_recall = hits / (objects.sum() + objects.max())
    sure_precision = hits / (boxes + wrong_so_far.cummax(0).values)

    allowed = probability.diff(append=torch.tensor([-1.0])) < 0  # Equal values pass together.
    if precision:
        best = sure_precision[allowed].max()
        require(best >= precision, _out_of_reach("precision", precision, best))
        allowed &= sure_precision >= precision
    if recall:
        best = sure_recall[allowed].max()
        remedy = "a lower " + ("target_precision" if precision else "confidence") + " reaches more"
        require(best >= recall, f"{_out_of_reach('recall', recall, best)}; {remedy}")
        allowed &= sure_recall >= recall
    return probability[allowed][-1 if precision else 0].item()


def _out_of_reach(name: str, target: float, best: Tensor) -> str:
    reachable = int(1000 * best) / 1000
    return f"target_{name} {target} is out of reach; the best that can be guaranteed is {reachable}"
