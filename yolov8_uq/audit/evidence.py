"""What the detector and the other labels say of each label, and of each box that has none."""

import torch
from torch import Tensor

from yolov8_uq.ops.boxes import area, edge_sides, intersection, sides
from yolov8_uq.ops.groups import top_within
from yolov8_uq.ops.overlaps import join_pairs, overlaps_between
from yolov8_uq.structures import Boxes, Targets

_TWIN_IOU = 0.5


class Overlaps:
    """The pairs of a row `i` of `a` and a row `j` of `b` that overlap."""

    def __init__(self, a: Targets, b: Targets, min_iou: float) -> None:
        pieces = overlaps_between(a.boxes, b.boxes, a.image, b.image, min_iou)
        self.rows, (self.i, self.j, self.iou) = len(a), join_pairs(pieces, a.boxes)
        self.same_class = a.labels[self.i] == b.labels[self.j]
        shared = intersection(a.boxes[self.i], b.boxes[self.j])
        self.inside, self.covers = shared / area(a.boxes)[self.i], shared / area(b.boxes)[self.j]

    def most(self, values: Tensor) -> Tensor:
        """For each row of `a`, the greatest of its pairs' values, or 0."""
        return torch.zeros(self.rows).scatter_reduce_(0, self.i, values, "amax")

    def best(self, merit: Tensor, values: Tensor, default: float = 0) -> Tensor:
        """For each row of `a`, the value of its pair with the greatest positive merit."""
        pairs = top_within(self.i, merit, 1)
        pairs = pairs[merit[pairs] > 0]
        result = values.new_full((self.rows, *values.shape[1:]), default)
        return result.index_put_((self.i[pairs],), values[pairs])


def label_evidence(truth: Targets, weak: Boxes, sizes: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """[N, F] features, and for each label the best other class and box; -1 and NaN for none."""
    near, size = Overlaps(truth, weak, 0.1), sizes[truth.image]
    same, overlap, score, boxes = near.same_class, near.iou, weak.scores[near.j], weak.boxes[near.j]
    # A box is free for a label unless a label of the box's class fits it better.
    fit = torch.zeros(len(weak)).scatter_reduce_(0, near.j, overlap * same, "amax")
    free = overlap >= fit[near.j]
    voters = [same & (overlap > least) for least in (0.5, 0.1, 0.3, 0.7, 0.85)] + [overlap > 0.5]
    voters += [side & free & (overlap > least) for side in (same, ~same) for least in (0.35, 0.65)]
    features = [near.most(score * pairs).logit(1e-3) for pairs in voters]
    support, merit = features[0], score * overlap.square() * (free + 0.05)

    # How well the box that the label most probably stands for fits it.
    errors = ((truth.boxes[near.i] - boxes) / edge_sides(boxes).clamp(min=1)).abs().clamp(max=1)
    of_pair = torch.stack([overlap, near.inside, near.covers, free, (score / 1e-3).log1p()], 1)
    features += [(near.best(merit * same, errors, 1) + 0.02).log().sort(1).values]
    features += [near.best(merit * same, of_pair), near.most(overlap), near.most(overlap * same)]

    # Of two labels on one object, the later counts as the spurious one.
    features.append((earlier_twins(truth)[1] - _TWIN_IOU).relu())

    # How easily it is overlooked, and how it compares with the labels of its class and image.
    shape = (sides(truth.boxes) / size.amax(1, keepdim=True) + 1e-3).log()
    to_border = torch.cat([truth.boxes[:, :2], size - truth.boxes[:, 2:]], 1) / size.tile(2)
    features += [log_area := shape.sum(1), shape.amin(1), (to_border < 0.004).sum(1)]
    for key in _keys(truth):
        features += [(count := _count(key, key)).log(), count == 1]
        features += [_mean_of_others(key, support, 2), log_area - _mean_of_others(key, log_area)]
        for values in (shape.diff()[:, 0], to_border[:, 3]):
            features.append((values - _mean_of_others(key, values)).abs())
    other_class = near.best(merit * ~same, weak.labels[near.j], -1)
    return torch.column_stack(features), other_class, near.best(merit * same, boxes, torch.nan)


def earlier_twins(truth: Targets) -> tuple[Tensor, Tensor]:
    """For each label, the row and IoU of the closest earlier label of its class; or -1 and 0."""
    near = Overlaps(truth, truth, _TWIN_IOU)
    overlap = near.iou * (near.same_class & (near.j < near.i))
    return near.best(overlap, near.j, -1), near.most(overlap)


def detection_evidence(found: Boxes, truth: Targets, matched_rows: Tensor) -> Tensor:
    """[N, F] how each detection lies among the labels, and how many of them are like it."""
    near = Overlaps(found, truth, 0.01)
    same, taken = near.same_class, torch.isin(near.j, matched_rows)
    overlaps = near.iou * taken, near.iou * ~taken, near.inside, near.covers
    features = [near.most(values * side) for values in overlaps for side in (same, ~same)]
    features += [_count(*keys).log1p() for keys in zip(_keys(found), _keys(truth), strict=True)]
    return torch.column_stack(features)


def _keys(rows: Targets) -> list[Tensor]:
    return [rows.labels, rows.image, rows.image << 20 | rows.labels]


def _count(keys: Tensor, among: Tensor) -> Tensor:
    among = among.sort().values
    return torch.searchsorted(among, keys, right=True) - torch.searchsorted(among, keys)


def _mean_of_others(key: Tensor, values: Tensor, prior: float = 0.01) -> Tensor:
    """The mean over the other rows with each row's key, and `prior` rows of the overall mean."""
    group = key.unique(return_inverse=True)[1]
    total = group.bincount(values)[group] - values + prior * values.mean()
    return total / (group.bincount()[group] - 1 + prior)
