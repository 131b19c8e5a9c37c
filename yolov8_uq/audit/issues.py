"""From detections and labels to the probability of each label error, and its correction."""

from dataclasses import replace

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from yolov8_uq.audit.classifier import FOLDS, error_probabilities
from yolov8_uq.audit.evidence import Overlaps, detection_evidence, earlier_twins, label_evidence
from yolov8_uq.audit.planting import (
    DUPLICATE,
    KINDS,
    MISPLACED,
    MISSING,
    SPURIOUS,
    WRONG_CLASS,
    plant,
)
from yolov8_uq.calibration.features import box_features, edge_features, unit_px
from yolov8_uq.data.dataset import Dataset
from yolov8_uq.errors import require
from yolov8_uq.ops.boxes import area
from yolov8_uq.ops.matching import CORRECT_IOU, Matcher
from yolov8_uq.structures import Boxes, Detections, Truth
from yolov8_uq.study.results import BOX

_EXAMPLES, _MOST_COPIES = 50_000, 30  # labels to learn from, and copies of the data that hold them
_PRIOR_PRECISION, _LEAST_L2 = 0.1, 1e-4
_LEAST_PROBABILITY = 0.005


def find_issues(dataset: Dataset, found: Detections, weak: Boxes) -> pd.DataFrame:
    """The rows of `issues.csv`, indexed by image. `weak` has the boxes down to a very low score."""
    truth, sizes, labelled = dataset.truth, dataset.sizes, dataset.labelled_classes()
    unknown = Overlaps(found, dataset.unknown or truth[:0], CORRECT_IOU)
    found = found[labelled[found.labels] & (unknown.most(unknown.iou) == 0)]
    weak, matches = weak[labelled[weak.labels]], Matcher(found, truth).at(CORRECT_IOU)
    hits = found.image[matches.correct].bincount(minlength=len(dataset))
    cause = f"the detector finds a labelled object in only {hits.count_nonzero()} images"
    require(hits.count_nonzero() >= FOLDS, f"{cause}; an audit needs {FOLDS} to learn from")
    fold = hits.argsort(stable=True).argsort() % FOLDS
    l2 = max(_PRIOR_PRECISION / len(truth), _LEAST_L2)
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
    by_kind = error_probabilities(of_labels, DUPLICATE, features, fold[truth.image], l2)
    by_kind[truth.crowd] = 0
    by_kind[area(truth.boxes) == 0, SPURIOUS - 1] = 1
    features, boxes = unmatched(truth)
    missing = error_probabilities(of_boxes, 1, features, fold[boxes.image], l2)[:, 0]
    twins = Overlaps(boxes, boxes, CORRECT_IOU)  # One object can have boxes of several classes.
    missing *= missing >= twins.most(missing[twins.j])

    kind = by_kind.argmax(1) + 1
    other_class = other_class.where(kind == WRONG_CLASS, truth.labels.where(kind == MISPLACED, -1))
    better_box = truth.boxes.where((kind == WRONG_CLASS)[:, None], better_box)
    better_box[kind >= SPURIOUS] = torch.nan
    probability = torch.cat([by_kind.sum(1).clamp(max=1), missing])
    suggested = replace(truth, boxes=better_box, labels=other_class)
    table = _table(dataset, kind, suggested, boxes, probability)
    return table[table.probability >= _LEAST_PROBABILITY].nlargest(len(table), "probability")


def _table(
    dataset: Dataset, kind: Tensor, suggested: Truth, boxes: Boxes, probability: Tensor
) -> pd.DataFrame:
    """A row for each label, and then one for each of the `boxes` that have none."""
    truth, names = dataset.truth, np.array([*dataset.classes, ""])
    image, blank = torch.cat([truth.image, boxes.image]).numpy(), [""] * len(boxes)
    files = np.char.encode([dataset.paths, dataset.label_files], "utf-8", "backslashreplace")
    table = pd.DataFrame({"file": np.char.decode(files[0])[image]}, index=image)
    table["kind"] = [KINDS[index] for index in kind.tolist() + [MISSING] * len(boxes)]
    table["probability"] = probability.numpy()
    table[BOX] = torch.cat([truth.boxes, boxes.boxes]).numpy()
    table["label"] = [*names[truth.labels.numpy()], *blank]
    table["label_file"] = np.char.decode(files[1])[image]
    table["annotation"] = [*map(str, dataset.origins), *blank]
    table["suggested_label"] = names[torch.cat([suggested.labels, boxes.labels]).numpy()]
    corrected = torch.cat([suggested.boxes, boxes.boxes])
    table[[f"suggested_{edge}" for edge in BOX]] = corrected.numpy()
    twin = earlier_twins(truth)[0].where(kind == DUPLICATE, -1).numpy()
    table["duplicate_of"] = [*np.append(dataset.origins.astype(str), "")[twin], *blank]
    return table
