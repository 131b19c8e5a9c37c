"""From detections and labels to the probability of each label error, and its correction."""

import numpy as np
import pandas as pd
import torch
import torch.nn.functional as F
from torch import Tensor
from torch.autograd import grad

from yolov8_uq.audit.evidence import Overlaps, detection_evidence, label_evidence
from yolov8_uq.audit.planting import KINDS, MISPLACED, MISSING, SPURIOUS, WRONG_CLASS, plant
from yolov8_uq.calibration.features import box_features, edge_features, unit_px
from yolov8_uq.data.dataset import Dataset
from yolov8_uq.errors import require
from yolov8_uq.ops.boxes import area
from yolov8_uq.ops.matching import CORRECT_IOU, Matcher
from yolov8_uq.structures import Boxes, Detections, Truth
from yolov8_uq.study.results import BOX

_FOLDS, _EXAMPLES, _MOST_COPIES, _LEAST_PROBABILITY = 5, 50_000, 30, 0.005
_HIDDEN, _STEPS, _BATCH, _LEARNING_RATE, _PRIOR, _LEAST_L2 = 24, 400, 384, 0.01, 0.1, 1e-4


def find_issues(dataset: Dataset, found: Detections, weak: Boxes) -> pd.DataFrame:
    """The rows of `issues.csv`, indexed by image. `weak` has the boxes down to a very low score."""
    truth, sizes, labelled = dataset.truth, dataset.sizes, dataset.labelled_classes()
    unknown = Overlaps(found, dataset.unknown or truth[:0], CORRECT_IOU)
    found = found[labelled[found.labels] & (unknown.most(unknown.iou) == 0)]
    weak, matches = weak[labelled[weak.labels]], Matcher(found, truth).at(CORRECT_IOU)
    hits = found.image[matches.correct].bincount(minlength=len(dataset))
    cause = f"the detector finds a labelled object in only {hits.count_nonzero()} images"
    require(hits.count_nonzero() >= _FOLDS, f"{cause}; an audit needs {_FOLDS} to learn from")
    fold, l2 = hits.argsort(stable=True).argsort() % _FOLDS, max(_PRIOR / len(truth), _LEAST_L2)
    own = box_features(found, sizes, edge_features(found, sizes, unit_px(found, sizes, 640), {}))

    def unmatched(labels: Truth) -> tuple[Tensor, Boxes]:
        matches = Matcher(found, labels, CORRECT_IOU).at(CORRECT_IOU)
        columns = *own.values(), detection_evidence(found, labels, matches.target)
        rows = ~matches.correct & ~matches.ignored
        return torch.column_stack(columns)[rows], found.bare()[rows]

    features, other_class, better_box = label_evidence(truth, weak, sizes)
    of_labels, of_boxes = [], []
    for _ in range(min(_EXAMPLES // len(truth) + 1, _MOST_COPIES)):
        spoiled, kind, removed = plant(dataset, other_class)
        columns = label_evidence(spoiled, weak, sizes)[0], kind, fold[spoiled.image]
        of_labels.append([column[~spoiled.crowd] for column in columns])
        of_box, boxes = unmatched(spoiled)
        is_removed = Matcher(boxes, removed, CORRECT_IOU).at(CORRECT_IOU).correct
        of_boxes.append([of_box, is_removed.long(), fold[boxes.image]])
    by_kind = _learn(of_labels, SPURIOUS, features, fold[truth.image], l2) * ~truth.crowd[:, None]
    by_kind[area(truth.boxes) == 0, SPURIOUS - 1] = 1
    features, boxes = unmatched(truth)
    missing = _learn(of_boxes, 1, features, fold[boxes.image], l2)[:, 0]
    twins = Overlaps(boxes, boxes, CORRECT_IOU)  # One object can have boxes of several classes.
    missing *= missing >= twins.most(missing[twins.j])

    kind, names = by_kind.argmax(1) + 1, np.array([*dataset.classes, ""])
    other_class = other_class.where(kind == WRONG_CLASS, truth.labels.where(kind == MISPLACED, -1))
    better_box = truth.boxes.where((kind == WRONG_CLASS)[:, None], better_box)
    better_box[kind == SPURIOUS] = torch.nan
    image, blank = torch.cat([truth.image, boxes.image]).numpy(), [""] * len(boxes)
    files = np.char.encode([dataset.paths, dataset.label_files], "utf-8", "backslashreplace")
    table = pd.DataFrame({"file": np.char.decode(files[0])[image]}, index=image)
    table["kind"] = [KINDS[index] for index in kind.tolist() + [MISSING] * len(boxes)]
    table["probability"] = torch.cat([by_kind.sum(1).clamp(max=1), missing]).numpy()
    table[BOX] = torch.cat([truth.boxes, boxes.boxes]).numpy()
    table["label"] = [*names[truth.labels.numpy()], *blank]
    table["label_file"] = np.char.decode(files[1])[image]
    table["annotation"] = [*map(str, dataset.origins), *blank]
    table["suggested_label"] = names[torch.cat([other_class, boxes.labels]).numpy()]
    table[[f"suggested_{edge}" for edge in BOX]] = torch.cat([better_box, boxes.boxes]).numpy()
    return table[table.probability >= _LEAST_PROBABILITY].nlargest(len(table), "probability")


@torch.enable_grad()
def _learn(parts: list[list[Tensor]], kinds: int, rows: Tensor, fold: Tensor, l2: float) -> Tensor:
    """[rows, kinds] the probability of each kind of real error, from one network for each fold.

    Each part has features, the planted kind or 0, and the fold. Some with 0 are real errors. So a
    network gives the odds of a planted error against a right label, and the ratio of real errors
    to planted ones is fitted beside it, on the fold that the network does not learn from.
    """
    table, planted, own_fold = map(torch.cat, zip(*parts, strict=True))
    table, rows = ((x - table.mean(0)) / (table.std(0) + 1e-3) for x in (table, rows))
    shapes = (table.shape[1], _HIDDEN), (_HIDDEN, kinds), (1, _HIDDEN), (1, kinds)
    w1, w2, b1, b2 = parameters = [0.1 * torch.randn(_FOLDS, *shape) for shape in shapes]
    parameters.append(log_ratio := torch.full((kinds,), -3.0))
    moments = [(p.requires_grad_(), p.data * 0, p.data * 0) for p in parameters]
    never_planted = planted.bincount(minlength=kinds + 1)[1:] == 0

    def log_odds(features: Tensor) -> Tensor:
        return F.silu(features @ w1 + b1) @ w2 + b2 - 50 * never_planted

    # Planted errors are drawn more often, which changes the odds and the ratio by inverse factors.
    draws = torch.where(planted > 0, 4.0, 1.0).multinomial(_STEPS * _BATCH, replacement=True)
    for step, batch in enumerate(draws.split(_BATCH)):
        odds, held_out = log_odds(table[batch]), F.one_hot(own_fold[batch], _FOLDS).T[..., None] > 0
        odds, ratio = odds.detach().where(held_out, odds), log_ratio.where(held_out, log_ratio.data)
        logits = torch.cat([F.softplus((odds + ratio).logsumexp(2, keepdim=True)), odds], 2)
        loss = F.cross_entropy(logits.flatten(0, 1), planted[batch].tile(_FOLDS))
        gradients = grad(loss + l2 * (w1.square().sum() + w2.square().sum()), parameters)
        for (p, mean, square), gradient in zip(moments, gradients, strict=True):
            # Adam. The first use of `torch.optim` takes longer than this whole fit.
            change = mean.lerp_(gradient, 0.1) / (square.lerp_(gradient**2, 0.01).sqrt() + 1e-8)
            p.data -= _LEARNING_RATE * (1 - step / _STEPS) * change
    real = log_odds(rows)[fold, torch.arange(len(rows))] + log_ratio
    return F.pad(real.detach(), (1, 0)).softmax(1)[:, 1:]
