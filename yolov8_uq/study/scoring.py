"""The consumer: from the store to every score of a method, with its bootstrap."""

from contextlib import suppress

import pyarrow as pa
import torch

from yolov8_uq.data.corruptions import CLEAN, Condition
from yolov8_uq.metrics.average_precision import resampled_map
from yolov8_uq.metrics.bootstrap import Bootstrap
from yolov8_uq.metrics.coco_map import Backend, coco_map
from yolov8_uq.metrics.pdq import pdq
from yolov8_uq.metrics.regions import Regions
from yolov8_uq.metrics.scores import SCORES, Scores
from yolov8_uq.metrics.shift import Cohort, robustness, shift_detection
from yolov8_uq.process import reusing_freed_memory
from yolov8_uq.structures import MissingFieldError
from yolov8_uq.study.results import match_rows
from yolov8_uq.study.study import Method
from yolov8_uq.uncertainty.fusion import cluster_faults

BENCHMARK_MEAN = Condition("benchmark", 0)
"""Where mPC and rPC are listed."""


@reusing_freed_memory()
def score_method(
    method: Method, regions: Regions, bootstrap: Bootstrap, backend: Backend = "hotcoco"
) -> tuple[dict[Condition, Scores], list[pa.Buffer]]:
    """Each condition's scores and `match_rows`. Clean images come first, then rising severities."""
    dataset, conditions, clean = method.dataset, method.conditions, method.judge(CLEAN)
    cohorts = {condition.corruption: Cohort(clean) for condition in conditions}
    results, matches = dict[Condition, Scores](), []
    for condition in conditions:
        judgement = clean if condition == CLEAN else method.judge(condition)
        matches.append(match_rows(method.name, condition, judgement))
        results[condition] = scores = _accuracy(method, condition, bootstrap, backend)
        for score in SCORES:
            with suppress(MissingFieldError):  # Its cells stay empty.
                scores |= score(judgement, bootstrap)
        scores |= pdq(judgement.found, dataset.truth, regions, dataset.sizes, bootstrap)
        scores |= _faults(method, condition, bootstrap)
        scores |= cohorts[condition.corruption].follow(judgement, bootstrap)
        scores["recall_lost"] = 1 - scores["recall"] / results[CLEAN]["recall"]
        if condition != CLEAN:
            scores |= shift_detection(clean, judgement, bootstrap)
    if summary := robustness(results):
        results[BENCHMARK_MEAN] = summary
    return results, matches


def _accuracy(
    method: Method, condition: Condition, bootstrap: Bootstrap, backend: Backend
) -> Scores:
    """The values are the COCO evaluator's; only the resamples are computed here."""
    ranked = method.store.ranked(condition)
    truth, classes = method.dataset.truth, len(method.dataset.classes)
    resampled = resampled_map(ranked, truth, classes, bootstrap)
    scores = {}
    # COCO breaks ties between scores by the images' ids.
    ids = method.dataset.ids.tolist()
    by_id = sorted(range(len(ids)), key=lambda index: (len(ids[index]), ids[index]))
    rank = torch.tensor(by_id).argsort()
    ranked, truth = ranked.renumbered(rank), truth.renumbered(rank)
    for name, value in coco_map(ranked, truth, bootstrap.images, classes, backend).items():
        scores[name] = resampled.get(name, torch.full_like(resampled["map"], torch.nan))
        scores[name][0] = value
    return scores


def _faults(method: Method, condition: Condition, bootstrap: Bootstrap) -> Scores:
    if method.config.fusion.rule != "union_find":
        return {}
    fusion, confidence = method.config.fusion, method.fusion_confidence
    parts = method.store.apply(lambda s: cluster_faults(s, fusion, confidence), condition)
    image, repeated, chained = (torch.cat(column) for column in zip(*parts, strict=True))
    return {
        "clusters_repeating_a_sample": bootstrap.mean(image, repeated),
        "clusters_chained": bootstrap.mean(image, chained),
    }
