"""Figures that check uncertainty against the ground truth of clean images."""

from collections.abc import Iterator

import numpy as np
import pandas as pd

from yolov8_uq.metrics.calibration_error import score_bin
from yolov8_uq.outputs.report.sources import ReportData, ReportItem
from yolov8_uq.outputs.report.style import label, legend, method_styles, panels, plain_log_ticks
from yolov8_uq.study.sampling import seconds_per_image
from yolov8_uq.uncertainty.measures import MEASURES

_LEAST_IN_BIN = 5
_BASELINES = {
    "confidence": "Free: 1 - raw\nconfidence",
    "dfl": "Free: DFL\nvariance",
    "size": "Free: small\nsize",
}


def reliability(report: ReportData) -> Iterator[ReportItem]:
    styles, levels = method_styles(report.names), np.linspace(0.05, 0.95, 10)
    figure, ((left, right),) = panels(1, 2, height=3)
    for name, judgement in report.judgements.items():
        matches, scores = judgement.matches, judgement.found.scores
        rows = pd.DataFrame({"score": scores.numpy(), "correct": matches.correct.numpy()})
        rows = rows.assign(bin=score_bin(scores, 10).numpy())
        bins = rows[~matches.ignored.numpy()].groupby("bin")
        means = bins.mean()[bins.size() >= _LEAST_IN_BIN]
        left.plot(means.score, means.correct, **styles[name])
        errors, spread = judgement.errors_px()[matches.correct].abs(), judgement.spreads()[""]
        if spread:
            covered = [(errors <= spread.half_width(level)).float().mean() for level in levels]
            right.plot(levels, covered, **styles[name])
    left.set(title="Reliability", xlabel="Score", ylabel="Share correct")
    right.set(title="Coverage", xlabel="Level of the interval", ylabel="Share of true edges inside")
    for axes in (left, right):
        axes.plot([0, 1], [0, 1], ":", color="grey", zorder=0)
    caption = "A method is calibrated on the diagonal, and too cautious above it."
    yield ReportItem(
        "reliability", "Do the numbers mean what they say?", caption, legend(figure, styles)
    )


def finding_errors(report: ReportData) -> Iterator[ReportItem]:
    styles = method_styles(report.names)
    measures = {name: label(name).partition(" (")[0] for name in MEASURES}
    rankers = {"score": "1 - score", **measures, **_BASELINES}
    figure, ((axes,),) = panels(1, 1, height=2.8)
    figure.set_figwidth(1 + len(rankers))
    for index, (name, style) in enumerate(styles.items()):
        rows = report.clean.loc[name].reindex([f"auroc_{ranker}" for ranker in rankers])
        x = np.arange(len(rows)) + 0.8 * ((index + 0.5) / len(styles) - 0.5)
        axes.vlines(x, rows.low, rows.high, color=style["color"], linewidth=0.8)
        axes.plot(x, rows.value, linestyle="none", **style)
    axes.axhline(0.5, linestyle=":", color="grey")
    axes.set_xticks(range(len(rankers)), list(rankers.values()))
    axes.set_ylabel("AUROC")
    caption = (
        "How well each measure puts wrong detections first; 0.5 is chance. Bars are 95% intervals."
    )
    yield ReportItem("auroc", "Finding errors", caption, legend(figure, styles))


def cost(report: ReportData) -> Iterator[ReportItem]:
    if np.isnan([seconds_per_image(method.store) for method in report.study.methods]).all():
        return
    styles, metrics = method_styles(report.names), ("map", "pdq", "box_nll", "auroc_score")
    figure, (row,) = panels(1, len(metrics), height=2.2)
    for axes, metric in zip(row, metrics, strict=True):
        for method in report.study.methods:
            score, style = report.clean.loc[method.name, metric], styles[method.name]
            milliseconds = 1000 * seconds_per_image(method.store)
            axes.vlines(milliseconds, score.low, score.high, color=style["color"], linewidth=0.8)
            axes.plot(milliseconds, score.value, **style)
        axes.set(title=label(metric), xlabel="Milliseconds per image", xscale="log")
        plain_log_ticks(axes.xaxis)
    caption = "Time to predict, measured roughly on a few images. Training is not counted."
    yield ReportItem("cost", "Cost against quality", caption, legend(figure, styles))
