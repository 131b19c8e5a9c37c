"""The consumer: from the store to every score of a method, with its bootstrap."""

from collections.abc import Sequence

import torch

from yolov8_uq.data.corruptions import CLEAN, Condition
from yolov8_uq.metrics.average_precision import resampled_map
from yolov8_uq.metrics.bootstrap import Bootstrap
from yolov8_uq.metrics.coco_map import Backend, coco_map
from yolov8_uq.metrics.pdq import pdq
from yolov8_uq.metrics.regions import Region
from yolov8_uq.metrics.scores import SCORES, Scores
from yolov8_uq.metrics.shift import Cohort, robustness, shift_detection
from yolov8_uq.study.study import Method
from yolov8_uq.uncertainty.fusion import cluster_faults

BENCHMARK_MEAN = Condition("benchmark", 0)
"""Where mPC and rPC are listed."""


def score_method(
    method: Method,
    conditions: Sequence[Condition],
    regions: Sequence[Region],
    bootstrap: Bootstrap,
    backend: Backend,
) -> dict[Condition, Scores]:
    """`conditions` starts with clean images, and lists each corruption's severities in order."""
    dataset, clean = method.dataset, method.judge(CLEAN)
    cohorts = {condition.corruption: Cohort(clean) for condition in conditions}
    results: dict[Condition, Scores] = {}
    for condition in conditions:
        judgement = clean if condition == CLEAN else method.judge(condition)
        results[condition] = scores = _accuracy(method, condition, bootstrap, backend)
        for score in SCORES:
            scores |= score(judgement, bootstrap)
        scores |= pdq(judgement.found, dataset.truth, regions, dataset.sizes, bootstrap)
        scores |= _faults(method, condition, bootstrap)
        scores |= cohorts[condition.corruption].follow(judgement, bootstrap)
        scores["recall_lost"] = 1 - scores["recall"] / results[CLEAN]["recall"]
        if condition != CLEAN:
            scores |= shift_detection(clean, judgement, bootstrap)
    if summary := robustness(results):
        results[BENCHMARK_MEAN] = summary
    return results


def _accuracy(
    method: Method, condition: Condition, bootstrap: Bootstrap, backend: Backend
) -> Scores:
    """The values are the COCO evaluator's; only the resamples are computed here."""
    ranked = method.store.ranked(condition)
    truth, classes = method.dataset.truth, len(method.dataset.classes)
    resampled = resampled_map(ranked, truth, classes, bootstrap)
    scores = {}
    for name, value in coco_map(ranked, truth, bootstrap.images, classes, backend).items():
        scores[name] = resampled.get(name, torch.full_like(resampled["map"], torch.nan))
        scores[name][0] = value
    return scores


def _faults(method: Method, condition: Condition, bootstrap: Bootstrap) -> Scores:
    if method.config.fusion.rule != "union_find":
        return {}
    parts = [
        cluster_faults(s, method.config.fusion, method.fusion_confidence)
        for s in method.store.samples(condition)
    ]
    image, repeated, chained = (torch.cat(column) for column in zip(*parts, strict=True))
    return {
        "clusters_repeating_a_sample": bootstrap.mean(image, repeated),
        "clusters_chained": bootstrap.mean(image, chained),
    }
