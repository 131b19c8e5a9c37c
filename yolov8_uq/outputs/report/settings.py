"""Figures of how the results depend on the settings of fusion."""

from collections.abc import Iterator

import pandas as pd
from matplotlib import colormaps
from matplotlib.figure import Figure

from yolov8_uq.data.corruptions import CLEAN
from yolov8_uq.outputs.report.sources import ReportData, ReportItem, along_severity
from yolov8_uq.outputs.report.style import label, legend, method_styles, panels, whole_numbers
from yolov8_uq.study.sweeps import THRESHOLDS
from yolov8_uq.uncertainty.measures import MEASURES

_KNOBS = {"iou": "IoU threshold", "consensus": "Consensus"}


def thresholds(report: ReportData) -> Iterator[ReportItem]:
    for number, method in enumerate(report.swept, 1):
        if method.samples_per_image == 1:
            continue
        rows = report.sweeps[report.sweeps.method == method.name]
        yield ReportItem(
            f"convergence_{number}",
            f"{method.name}: convergence in the number of samples",
            "Clean images, averaged over random subsets of the samples. Counterpart of the "
            "thesis's figures 5.3, 5.4, 5.10 and 5.11.",
            _by_threshold(rows[rows.corruption == CLEAN.corruption], "samples"),
        )
        rows = rows[rows.samples == method.samples_per_image]
        for corruption in report.swept_corruptions:
            yield ReportItem(
                f"thresholds_{number}_{corruption}",
                f"{method.name}: clustering thresholds under {label(corruption).lower()}",
                "Counterpart of the thesis's figures 5.5, 5.6, 5.12 and 5.13.",
                _by_threshold(along_severity(rows, corruption), "severity"),
            )


def confidence(report: ReportData) -> Iterator[ReportItem]:
    metrics = ("precision", "recall", "detections_per_image", *MEASURES)
    styles = method_styles(report.names)
    figure, grid = panels(2, len(MEASURES))
    for unused in grid[0, 3:]:
        unused.remove()
    for method, rows in report.sweeps[report.sweeps.knob == "confidence"].groupby("method"):
        for axes, metric in zip([*grid[0, :3], *grid[1]], metrics, strict=True):
            axes.plot(rows.setting.astype(float), rows[metric], **styles[method])
            axes.set(title=label(metric), xlabel="Confidence threshold")
    caption = "Clean images, uncalibrated. Evaluate at a lower confidence to sweep further down."
    swept = {method.name: styles[method.name] for method in report.swept}
    yield ReportItem("confidence", "The confidence threshold", caption, legend(figure, swept))


def fusion_rules(report: ReportData) -> Iterator[ReportItem]:
    sweeps = report.sweeps
    rows = sweeps[(sweeps.knob == "fusion") & (sweeps.corruption == CLEAN.corruption)]
    table = rows[["method", "setting", "detections_per_image", "precision", "recall", *MEASURES]]
    caption = "The same samples of clean images, under the default fusion and under the thesis's."
    yield ReportItem(
        "fusion", "The fusion rule", caption, table.rename(columns={"setting": "fusion"})
    )


def _by_threshold(rows: pd.DataFrame, x: str) -> Figure:
    figure, grid = panels(len(THRESHOLDS), len(MEASURES), sharex=True)
    for row, (knob, settings) in zip(grid, THRESHOLDS.items(), strict=True):
        for index, setting in enumerate(settings):
            own = rows[(rows.knob == knob) & (rows.setting == str(setting))].sort_values(x)
            shade = colormaps["cividis"](0.9 * index / (len(settings) - 1))
            for axes, measure in zip(row, MEASURES, strict=True):
                axes.plot(own[x], own[measure], ".-", color=shade, label=str(setting))
        row[-1].legend(title=_KNOBS[knob], loc="center left", bbox_to_anchor=(1, 0.5))
    for top, bottom, measure in zip(grid[0], grid[-1], MEASURES, strict=True):
        top.set_title(label(measure))
        bottom.set_xlabel(label(x))
        whole_numbers(bottom)
    return figure
