"""The report's opening answer: which method is best at what, and whether that is beyond noise."""

from collections.abc import Iterator
from typing import NamedTuple

import pandas as pd

from yolov8_uq.data.corruptions import CLEAN
from yolov8_uq.outputs.report.sources import ReportData
from yolov8_uq.outputs.report.style import label
from yolov8_uq.study.results import CORRUPTED_MEAN, HEADLINE, number
from yolov8_uq.uncertainty.measures import MEASURES


class Finding(NamedTuple):
    score: str
    on_clean: str
    on_corrupted: str


def findings(report: ReportData) -> list[Finding]:
    return [
        Finding(label(metric), *(_best(report, metric, corrupted) for corrupted in (False, True)))
        for metric in HEADLINE
    ]


def against_baselines(report: ReportData) -> Iterator[str]:
    """On clean images, who beats what a plain detector gives for free."""
    rows = report.comparisons
    rows = rows[(rows.corruption == CLEAN.corruption) & (rows.method == rows.other_method)]
    nll = rows[rows.metric == "box_nll"]
    beat = (nll.high < 0).groupby(nll.method, sort=False).all()
    yield f"Box NLL beats both DFL variance and box size beyond noise for: {_listed(beat)}."
    auroc = rows[rows.metric.isin([f"auroc_{name}" for name in ("score", *MEASURES)])]
    beat = (auroc.low > 0).groupby(auroc.method, sort=False).any()
    yield f"Some measure finds errors better than 1 - confidence beyond noise for: {_listed(beat)}."


def _listed(chosen: pd.Series) -> str:
    return ", ".join(chosen.index[chosen]) or "no method"


def _best(report: ReportData, metric: str, corrupted: bool) -> str:
    rows = report.results[report.results.metric == metric]
    rows = rows[(rows.corruption != CLEAN.corruption) == corrupted]
    # Methods are compared on the conditions in which all of them have the score.
    values = rows.pivot(index=["corruption", "severity"], columns="method", values="value")
    ranking = values.dropna().mean().dropna().sort_values(ascending=HEADLINE[metric] == "lower")
    if len(ranking) == 0:
        return "-"
    best = f"{ranking.index[0]} ({number(ranking.iloc[0])})"
    if len(ranking) == 1:
        return best
    condition = CORRUPTED_MEAN if corrupted else CLEAN
    rivals = ranking.index[1:]
    tied = [
        r for r in rivals if not _differ(report, ranking.index[0], r, metric, condition.corruption)
    ]
    if tied:
        return f"{best}; within noise of {', '.join(tied)}"
    return f"{best}, beyond noise; next is {rivals[0]} ({number(ranking.iloc[1])})"


def _differ(report: ReportData, a: str, b: str, metric: str, corruption: str) -> bool:
    rows = report.comparisons
    pair = (
        rows.method.isin([a, b])
        & rows.other_method.isin([a, b])
        & (rows.method != rows.other_method)
    )
    row = rows[pair & (rows.metric == metric) & (rows.corruption == corruption)].iloc[0]
    return bool(row.low > 0 or row.high < 0)
