"""Figures that check scores and uncertainty against the ground truth of clean images."""

from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import numpy as np
import pandas as pd
import torch
from matplotlib.ticker import MaxNLocator
from scipy.stats import binomtest
from torch import Tensor

from yolov8_uq.data.corruptions import CLEAN
from yolov8_uq.metrics.average_precision import resampled_map
from yolov8_uq.metrics.bootstrap import Bootstrap
from yolov8_uq.metrics.calibration_error import score_bin
from yolov8_uq.metrics.judgement import Judgement
from yolov8_uq.ops.boxes import iou, sides
from yolov8_uq.outputs.fonts import font_for
from yolov8_uq.outputs.pictures import draw
from yolov8_uq.outputs.report import style
from yolov8_uq.outputs.report.sources import ReportData, ReportItem
from yolov8_uq.outputs.report.style import dots, gallery, label, lines, with_interval
from yolov8_uq.outputs.report.tables import Cell
from yolov8_uq.study.study import Method
from yolov8_uq.uncertainty.measures import MEASURES

_DRAWN_CLASSES = 20
_RANKS = np.linspace(0, 1, 201)
_SHOWN_RANKS = (0.45, 0.5, 0.55, 0.9, 0.97, 1.0)
_HALVES = {"Correct": ("low", "#0072B2"), "Wrong": ("high", "#D55E00")}
_VIOLIN: Any = dict(orientation="horizontal", widths=0.9, showextrema=False, showmedians=True)


def reliability(report: ReportData) -> Iterator[ReportItem]:
    bins, levels, y = [], [], ["Fraction correct", "Boxes in the bin", "True edges inside"]
    for name, judgement in report.judgements.items():
        matches, scores = judgement.matches, judgement.found.scores
        number = score_bin(scores, 10).masked_fill(matches.ignored, -1)
        for own in (number == n for n in range(10) if n in number):
            test = binomtest(int(matches.correct[own].sum()), int(own.sum()))
            interval = test.proportion_ci(method="wilson")
            bins.append((name, scores[own].mean().item(), test.statistic, *interval, test.n))
        if spread := judgement.spreads()[""]:
            errors = judgement.errors_px()[matches.correct].abs()
            for level in np.linspace(0.05, 0.95, 10):
                inside = (errors <= spread.half_width(level)).float().mean().item()
                levels.append({"method": name, "interval_level": level, y[2]: inside})
    table = pd.DataFrame(bins, columns=["method", "score", *with_interval(y[0]), y[1]])
    table = pd.concat([table, pd.DataFrame(levels)])
    figure = lines(table, ["score", "score", "interval_level"], y, report.styles)
    style.diagonals(figure.axes[::2])
    caption = """The fraction of correct boxes in ten bins of the score (Wilson intervals), the size
        of each bin, and how often an edge's interval holds the true edge. A calibrated method lies
        on the diagonal, and an overconfident one below it."""
    yield ReportItem("reliability", "Reliability and coverage", caption, figure)


def finding_errors(report: ReportData) -> Iterator[ReportItem]:
    calibrated, parts = [method.name for method in report.study.methods if method.calibration], []
    for name in (*report.rankers("auroc_"), "confidence", "dfl", "size"):
        rows = report.clean.reindex(columns=with_interval(f"auroc_{name}"))
        rows = rows.loc[calibrated] if name == "confidence" else rows  # Else it is the score.
        parts.append(rows.set_axis(with_interval("AUROC"), axis=1).assign(by=label(name, False)))
    figure = dots(pd.concat(parts).reset_index(), "by", ["AUROC"], report.styles)
    figure.axes[0].axvline(0.5, **style.REFERENCE)
    caption = """How well each measure tells wrong boxes from correct ones; 0.5 is chance. The raw
        score, the DFL variance and the box size are baselines that cost nothing."""
    yield ReportItem("auroc", "Which measure finds the errors?", caption, figure)


def curves(report: ReportData) -> Iterator[ReportItem]:
    rankers, parts = report.rankers("auroc_"), []
    for name, judgement in report.judgements.items():
        for ranker, uncertainty in judgement.uncertainties().items():
            if ranker in rankers:
                curve = selection_curve(judgement, uncertainty).assign(method=name)
                parts.append(curve.assign(**{ranker: 1 - curve.precision}))
    table = pd.concat(parts)
    figure = lines({"Risk": table}, "coverage", rankers, report.styles, unit=False)
    for axes in figure.axes:
        axes.set(xlim=(0, 1.05), ylim=(0, 0.02 + 1 - min([1, *table.precision])))
    caption = """The boxes with the least uncertainty are kept first. Coverage is the fraction that
        is kept, and risk is the fraction of those that are wrong. Lower is better."""
    yield ReportItem("risk_coverage", "Risk and coverage", caption, figure)
    figure = lines(table.dropna(subset="score"), "recall", ["precision"], report.styles)
    caption = "All classes together at IoU 0.5, as the score falls to the study's threshold."
    yield ReportItem("precision_recall", "Precision and recall", caption, figure)


def selection_curve(judgement: Judgement, uncertainty: Tensor) -> pd.DataFrame:
    """What each percentile of `uncertainty` keeps as a threshold. Ties are kept together."""
    rows = ~judgement.matches.ignored & ~uncertainty.isnan()
    values, order = uncertainty[rows].sort()
    thresholds = values.flip(0)[:: max(1, len(values) // 100)].contiguous()
    kept = torch.searchsorted(values, thresholds, right=True).unique()
    correct = judgement.matches.correct[rows][order].cumsum(0)[kept - 1]
    recall = correct / (~judgement.dataset.truth.crowd).sum()
    return pd.DataFrame(dict(coverage=kept / len(values), precision=correct / kept, recall=recall))


def by_class(report: ReportData) -> Iterator[ReportItem]:
    rows = [row for m in report.study.methods for row in _classes(m, report.judgements[m.name])]
    if rows:
        table = pd.DataFrame(rows).sort_values(["objects", "class"], ascending=[False, True])
        shown = table[table["class"].isin(table["class"].unique()[:_DRAWN_CLASSES])]
        figure = dots(shown, "by", ["AP", "precision", "recall"], report.styles)
        caption = f"The {_DRAWN_CLASSES} most frequent classes at most, with their object counts."
        yield ReportItem("classes", "Results by class", caption, figure)
        for name in ("AP", "precision", "recall"):
            best = table[name] == table.groupby("class")[name].transform("max")
            table[name] = [Cell(v, best=b) for v, b in zip(table[name], best, strict=True)]
        caption = "COCO's AP, precision and recall (bold is highest), and each measure's mean."
        yield ReportItem("classes_table", "All classes", caption, table.drop(columns="by"))


def _classes(method: Method, judgement: Judgement) -> Iterator[dict[str, Any]]:
    ranked, truth, found = method.store.ranked(CLEAN), method.dataset.truth, judgement.found
    once = Bootstrap(len(method.dataset), resamples=0)
    for number, objects in zip(*truth.labels[~truth.crowd].unique(return_counts=True), strict=True):
        boxes, labels = ranked[ranked.labels == number], truth[truth.labels == number]
        own, name = found.labels == number, method.dataset.classes[number]
        correct, judged = judgement.matches.correct[own].sum(), ~judgement.matches.ignored[own]
        ap = resampled_map(boxes, labels, int(number) + 1, once)["map"]
        values = dict(objects=objects, AP=ap, precision=correct / judged.sum())
        values["recall"] = correct / objects
        values |= {measure: found.optional[measure][own].mean() for measure in MEASURES}
        shown = name if font_for(name) == font_for("") else f"#{number}"  # never empty squares
        names = {"class": name, "method": method.name, "by": f"{shown:.30} ({objects})"}
        yield names | {column: value.item() for column, value in values.items()}


def violins(report: ReportData) -> Iterator[ReportItem]:
    figure, row = style.categories(list(report.styles), [*MEASURES], inches_each=0.35)
    for axes, measure in zip(row, MEASURES, strict=True):
        signed = any((j.found.optional[measure] < 0).any() for j in report.judgements.values())
        for place, judgement in enumerate(report.judgements.values()):
            values, matches = judgement.found.optional[measure], judgement.matches
            values = values if signed else values.log10()
            halves = matches.correct, ~matches.correct & ~matches.ignored
            for rows, (side, colour) in zip(halves, _HALVES.values(), strict=True):
                if len((own := values[rows & values.isfinite()]).unique()) > 1:
                    points = np.quantile(own.numpy(), _RANKS[1:-1])
                    parts: Any = axes.violinplot(points, [place], **_VIOLIN | {"side": side})
                    parts["cmedians"].set(color=colour)
                    parts["bodies"][0].set(facecolor=colour, alpha=0.5)
        if not signed:
            axes.xaxis.set_major_locator(MaxNLocator(3, integer=True))
            axes.xaxis.set_major_formatter(lambda log, _: f"{float(f'{10**log:.2g}'):g}")
    style.legend(figure, {name: dict(color=c, lw=5, alpha=0.5) for name, (_, c) in _HALVES.items()})
    caption = """Each measure for correct and wrong boxes, with its medians. Unless a measure has
        negative values, its axis is logarithmic and leaves out zeros, such as a single pass has."""
    yield ReportItem("violins", "Distributions of the measures", caption, figure)


def sorted_errors(report: ReportData) -> Iterator[ReportItem]:
    errors = {name: _errors(own) for name, own in report.judgements.items() if len(own.raw)}
    if not errors:
        return
    x, y = "Percentile of detections", "1 - best IoU in its class"
    parts = ({"method": n, x: 100 * _RANKS, y: np.quantile(e, _RANKS)} for n, e in errors.items())
    figure = lines(pd.concat(map(pd.DataFrame, parts)), x, [y], report.styles)
    caption = "The error of every detection, from the best to the worst."
    yield ReportItem("sorted_errors", "Sorted errors", caption, figure)

    name = report.clean["map"][list(errors)].fillna(0).idxmax()
    judgement, error, pictures = report.judgements[name], errors[name], {}
    order = np.lexsort((judgement.found.scores.numpy(), error))
    for rank in _SHOWN_RANKS:
        row = int(order[round(rank * (len(order) - 1))])
        pictures[f"At {rank:.0%}: IoU {1 - error[row]:.2f}"] = _close_up(judgement, row)
    caption = """Detections from the middle of that curve (above) and from its end (below). Green
        boxes are labels. Blue bars show aleatoric and orange bars epistemic uncertainty."""
    yield ReportItem("examples", f"{name}: typical and worst boxes", caption, gallery(pictures))


def _errors(judgement: Judgement) -> np.ndarray:
    matcher, best = judgement.matcher, torch.zeros(len(judgement.raw), dtype=torch.float64)
    return 1 - best.scatter_reduce(0, matcher.detection, matcher.overlap, "amax").numpy()


def _close_up(judgement: Judgement, row: int) -> np.ndarray:
    found, dataset = judgement.found[row], judgement.dataset
    image, box = int(found.image), found.boxes[0]
    reach = max(0.9 * float(sides(box).max()), 24)
    centre = (box[:2] + box[2:]) / 2
    window = torch.cat([centre - reach, centre + reach]).clamp(min=0).round()
    left, top, right, bottom = window.long().tolist()
    objects, shift = dataset.objects(image), window[:2].tile(2)
    labels = objects.boxes[(objects.labels == found.labels) & (iou(objects.boxes, window) > 0)]
    pixels = dataset.image(image)[top:bottom, left:right]
    found = replace(found, boxes=found.boxes - shift)
    return np.asarray(draw(pixels, found, dataset.classes, labels - shift, close_up=True))
