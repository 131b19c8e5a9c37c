"""The scores of one method under one condition.

To add one, write a function like these and list it in `SCORES`; it reaches `results.csv` with its
interval. Detections in a crowd count as detections, but neither as right nor as wrong.
"""

from collections.abc import Callable

from yolov8_uq.metrics.bootstrap import Bootstrap, Estimate
from yolov8_uq.metrics.box_scores import box_scores
from yolov8_uq.metrics.calibration_error import dece, laece
from yolov8_uq.metrics.judgement import Judgement
from yolov8_uq.metrics.ranking import Ranking
from yolov8_uq.ops.boxes import area, diameter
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
        scores |= {
            f"{m}_{stratum}": bootstrap.mean(image[rows], measures[m][rows]) for m in MEASURES
        }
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
        scores["conformal_coverage"] = bootstrap.mean(
            found.image, (errors.abs() <= found.margin).all(1)
        )
        scores["conformal_width"] = bootstrap.mean(found.image, 2 * found.margin.mean(1))
    return scores


def score_calibration(judgement: Judgement, bootstrap: Bootstrap) -> Scores:
    matches, loose, scores = judgement.matches, judgement.matcher.at(0), {}
    for suffix, found in (("", judgement.found), ("_confidence", judgement.raw)):
        judged, loosely_judged = ~matches.ignored, ~loose.ignored
        scores[f"dece{suffix}"] = dece(found[judged], matches.correct[judged], bootstrap)
        scores[f"laece0{suffix}"] = laece(
            found[loosely_judged], loose.iou[loosely_judged], bootstrap
        )
    return scores


def finding_errors(judgement: Judgement, bootstrap: Bootstrap) -> Scores:
    judged = ~judgement.matches.ignored
    matches, scores = judgement.matches[judged], {}
    ranking = Ranking(judgement.found.image[judged], ~matches.correct, 1 - matches.iou, bootstrap)
    for name, uncertainty in judgement.uncertainties().items():
        scores[f"auroc_{name}"], scores[f"ause_{name}"] = ranking(uncertainty[judged])
    return scores


SCORES: list[Callable[[Judgement, Bootstrap], Scores]] = [
    counts,
    mean_measures,
    box_spread,
    score_calibration,
    finding_errors,
]
