"""The scores of one method under one condition.

To add one, write a function like these and list it in `SCORES`; it reaches `results.csv` with its
interval. Detections in a crowd count as detections, but neither as right nor as wrong.
"""

from collections.abc import Callable

import torch

from yolov8_uq.metrics.bootstrap import Bootstrap, Estimate
from yolov8_uq.metrics.box_scores import box_scores
from yolov8_uq.metrics.calibration_error import dece, laece
from yolov8_uq.metrics.judgement import Judgement
from yolov8_uq.metrics.ranking import Ranking
from yolov8_uq.ops.boxes import area, diameter
from yolov8_uq.ops.matching import CORRECT_IOU
from yolov8_uq.ops.overlaps import join_pairs, overlaps_between
from yolov8_uq.structures import CalibratedDetections
from yolov8_uq.uncertainty.measures import MEASURES

Scores = dict[str, Estimate]
STRATA = {"small": (0, 32**2), "medium": (32**2, 96**2), "large": (96**2, float("inf"))}
"""COCO's ranges of area, in px^2."""


def counts(judgement: Judgement, bootstrap: Bootstrap) -> Scores:
    found = judgement.found
    return judgement.counts(bootstrap.total).rates(bootstrap.images) | {
        "mean_diameter": bootstrap.mean(found.image, diameter(found.boxes)),
        "support": bootstrap.mean(found.image, found.support),
    }


def mean_measures(judgement: Judgement, bootstrap: Bootstrap) -> Scores:
    """The thesis's plain means, and the same within each range of size."""
    image, size, measures = judgement.found.image, area(judgement.found.boxes), judgement.measures()
    scores = {name: bootstrap.mean(image, values) for name, values in measures.items()}
    for stratum, (low, high) in STRATA.items():
        rows = (low <= size) & (size < high)
        for name in MEASURES:
            scores[f"{name}_{stratum}"] = bootstrap.mean(image[rows], measures[name][rows])
    return scores


def box_spread(judgement: Judgement, bootstrap: Bootstrap) -> Scores:
    correct = judgement.matches.correct
    found, errors = judgement.found[correct], judgement.errors_px()[correct]
    scores = {
        f"{name}_{source}".rstrip("_"): estimate
        for source, spread in judgement.spreads().items()
        for name, estimate in box_scores(spread, errors, found.image, bootstrap).items()
    }
    if isinstance(found, CalibratedDetections):
        inside = (errors.abs() <= found.margin).all(1)
        scores["conformal_coverage"] = bootstrap.mean(found.image, inside)
        scores["conformal_width"] = bootstrap.mean(found.image, 2 * found.margin.mean(1))
    return scores


def score_calibration(judgement: Judgement, bootstrap: Bootstrap) -> Scores:
    matches, loose, scores = judgement.matches, judgement.matcher.at(0), {}
    judged, counted = ~matches.ignored, ~loose.ignored
    for suffix, found in (("", judgement.found), ("_confidence", judgement.raw)):
        scores[f"dece{suffix}"] = dece(found[judged], matches.correct[judged], bootstrap)
        scores[f"laece0{suffix}"] = laece(found[counted], loose.iou[counted], bootstrap)
    return scores


def finding_errors(judgement: Judgement, bootstrap: Bootstrap) -> Scores:
    judged = ~judgement.matches.ignored
    matches, scores = judgement.matches[judged], {}
    ranking = Ranking(judgement.found.image[judged], ~matches.correct, 1 - matches.iou, bootstrap)
    for name, uncertainty in judgement.uncertainties().items():
        scores[f"auroc_{name}"], scores[f"ause_{name}"] = ranking(uncertainty[judged])
    return scores


def expectations(judgement: Judgement, bootstrap: Bootstrap) -> Scores:
    """What a calibration expects of these images without seeing their labels."""
    found, images = judgement.found, judgement.images
    if not isinstance(found, CalibratedDetections):
        return {}
    hits = bootstrap.total(found.image, found.scores)
    scores = {"expected_precision": hits / bootstrap.total(found.image)}
    if images is not None:
        misses = bootstrap.total(images.image, images.expected_misses)
        scores["expected_recall"] = hits / (hits + misses)
        scores["unfamiliar"] = bootstrap.mean(images.image, images.unfamiliar)
        scores["out_of_range"] = bootstrap.mean(images.image, images.out_of_range)
    return scores


def unknown_objects(judgement: Judgement, bootstrap: Bootstrap) -> Scores:
    """How often an unknown object is taken for a known one, and which measure gives that away."""
    found, unknown, correct = judgement.found, judgement.dataset.unknown, judgement.matches.correct
    if unknown is None:
        return {}
    pieces = overlaps_between(found.boxes, unknown.boxes, found.image, unknown.image, CORRECT_IOU)
    row, target, _ = join_pairs(pieces, found.scores)
    on_unknown = torch.zeros_like(correct).index_fill_(0, row, True) & ~correct
    mistaken = torch.zeros_like(unknown.crowd).index_fill_(0, target[on_unknown[row]], True)
    rows = on_unknown | correct
    ranking = Ranking(found.image[rows], on_unknown[rows], on_unknown[rows].float(), bootstrap)
    return {"unknown_mistaken": bootstrap.mean(unknown.image, mistaken)} | {
        f"unknown_auroc_{name}": ranking(values[rows])[0]
        for name, values in judgement.uncertainties().items()
    }


SCORES: list[Callable[[Judgement, Bootstrap], Scores]] = [
    counts,
    mean_measures,
    box_spread,
    score_calibration,
    finding_errors,
    expectations,
    unknown_objects,
]
