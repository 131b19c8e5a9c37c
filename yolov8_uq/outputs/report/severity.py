"""Figures of scores against the severity of corruption."""

from collections.abc import Callable, Iterator, Sequence

import numpy as np
import pandas as pd
from matplotlib.axes import Axes

from yolov8_uq.outputs.report.sources import ReportData, ReportItem, along_severity
from yolov8_uq.outputs.report.style import (
    label,
    legend,
    method_styles,
    pages,
    panels,
    whole_numbers,
)
from yolov8_uq.uncertainty.measures import MEASURES

Curve = Callable[[pd.DataFrame, str], tuple[pd.Series, ...]]
"""From one method's rows under one corruption and a metric, to x, y and perhaps y's interval."""


def detection_counts(report: ReportData) -> Iterator[ReportItem]:
    caption = "Counterpart of the thesis's figure 5.8. Bands are 95% intervals."
    metrics = ("detections_per_image", "mean_diameter", "recall", "precision")
    return _grid(report, "counts", "What is still detected", caption, metrics)


def measures(report: ReportData) -> Iterator[ReportItem]:
    caption = (
        "Plain means over all detections, ensembles beside dropout: the counterpart of the "
        "thesis's figures 5.7 and 5.14 to 5.19. Bands are 95% intervals."
    )
    yield from _grid(report, "measures", "The measures against severity", caption, [*MEASURES])
    caption = "The same samples under the thesis's union-find, softmax entropy and xywh variances."
    thesis = report.sweeps[report.sweeps.setting == "thesis"]
    yield from _grid(
        report,
        "measures_thesis",
        "The measures as the thesis defines them",
        caption,
        [*MEASURES],
        lambda rows, metric: (rows.severity, rows[metric]),
        thesis,
    )


def scores(report: ReportData) -> Iterator[ReportItem]:
    caption = (
        "Higher is better for mAP, PDQ and AUROC; lower for NLL and D-ECE. Bands are 95% intervals."
    )
    metrics = ("map", "pdq", "box_nll", "dece", "auroc_score")
    return _grid(report, "scores", "Scores under corruption", caption, metrics)


def survivorship(report: ReportData) -> Iterator[ReportItem]:
    caption = (
        "Only the objects found at every severity so far, as a multiple of the same objects' mean "
        "on clean images. Unlike a plain mean, this cannot rise because small objects dropped out."
    )
    metrics: Sequence[str] = (*MEASURES, "followed_share")
    yield from _grid(report, "followed", "The same objects, followed", caption, metrics, _followed)
    caption = (
        "Severities of different corruptions are not comparable; the recall that they cost is."
    )
    metrics = [f"{name}_relative" if m.covariance else name for name, m in MEASURES.items()]
    title = "Size-relative measures against recall lost"
    yield from _grid(
        report, "recall_lost", title, caption, metrics, _by_recall, x_label="Share of recall lost"
    )
    caption = "Detections below 32² px, up to 96² px, and above."
    metrics = tuple(f"aleatoric_box_{size}" for size in ("small", "medium", "large"))
    yield from _grid(report, "strata", "Aleatoric box variance (px²) by size", caption, metrics)


def _with_interval(rows: pd.DataFrame, metric: str) -> tuple[pd.Series, ...]:
    rows = rows[rows.metric == metric]
    return rows.severity, rows.value, rows.low, rows.high


def _followed(rows: pd.DataFrame, metric: str) -> tuple[pd.Series, ...]:
    if metric not in MEASURES:
        return _with_interval(rows, metric)
    wide = rows.pivot(index="severity", columns="metric", values="value")
    wide = wide.reindex(columns=[f"{metric}_followed", f"{metric}_followed_clean"])
    return wide.index.to_series(), wide.iloc[:, 0] / wide.iloc[:, 1]


def _by_recall(rows: pd.DataFrame, metric: str) -> tuple[pd.Series, ...]:
    wide = rows.pivot(index="severity", columns="metric", values="value")
    wide = wide.reindex(columns=["recall_lost", metric])
    return wide.recall_lost, wide[metric]


def _grid(
    report: ReportData,
    name: str,
    title: str,
    caption: str,
    metrics: Sequence[str],
    curve: Curve = _with_interval,
    table: pd.DataFrame | None = None,
    x_label: str = "Severity",
) -> Iterator[ReportItem]:
    """A row for each corruption, a column for each metric, and a line for each method."""
    styles = method_styles(report.names)
    for page, corruptions in pages(name, report.corruptions):
        figure, grid = panels(len(corruptions), len(metrics), sharex=True)
        for row, corruption in zip(grid, corruptions, strict=True):
            rows = along_severity(report.results if table is None else table, corruption)
            row[0].set_ylabel(label(corruption), fontweight="bold")
            for method, own in rows.groupby("method", sort=False):
                for axes, metric in zip(row, metrics, strict=True):
                    _line(axes, curve(own, metric), styles[method], 0.45 / (2 + len(styles)))
        for axes in grid.flat:
            if not np.isfinite(axes.dataLim.intervaly).all():
                axes.text(0.5, 0.5, "no value", ha="center", transform=axes.transAxes)
                axes.set_yticks([])
        for top, bottom, metric in zip(grid[0], grid[-1], metrics, strict=True):
            top.set_title(label(metric).partition(" (")[0] if curve is _followed else label(metric))
            bottom.set_xlabel(x_label)
            if curve is not _by_recall:
                whole_numbers(bottom)
        yield ReportItem(page, title, caption, legend(figure, styles))


def _line(axes: Axes, curve: tuple[pd.Series, ...], style: dict[str, str], opacity: float) -> None:
    x, y, *interval = curve
    axes.plot(x, y, color=style["color"], marker=style["marker"])
    if interval:
        axes.fill_between(x, *interval, color=style["color"], alpha=opacity, linewidth=0)
