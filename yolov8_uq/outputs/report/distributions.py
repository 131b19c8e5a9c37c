"""Whole distributions and their tails, which means hide."""

from collections.abc import Iterator
from dataclasses import replace
from typing import Literal

import numpy as np
import torch
from matplotlib.axes import Axes
from torch import Tensor

from yolov8_uq.metrics.judgement import Judgement
from yolov8_uq.ops.boxes import iou, sides
from yolov8_uq.outputs.pictures import draw
from yolov8_uq.outputs.report.sources import ReportData, ReportItem
from yolov8_uq.outputs.report.style import label, legend, method_styles, panels
from yolov8_uq.uncertainty.measures import MEASURES

_MOST_POINTS = 2000
_SHOWN = (0.45, 0.5, 0.55, 0.9, 0.97, 1.0)


def violins(report: ReportData) -> Iterator[ReportItem]:
    styles = method_styles(report.names)
    figure, grid = panels(-(-len(MEASURES) // 2), 2, height=2.2)
    figure.set_figwidth(9)
    for unused in grid.flat[len(MEASURES) :]:
        unused.remove()
    for axes, measure in zip(grid.flat, MEASURES, strict=False):
        for position, (name, judgement) in enumerate(report.judgements.items()):
            values, matches = getattr(judgement.found, measure), judgement.matches
            wrong, colour = ~matches.correct & ~matches.ignored, styles[name]["color"]
            _half_violin(axes, values[matches.correct], position, "low", colour)
            _half_violin(axes, values[wrong], position, "high", colour)
        axes.set(title=label(measure), ylabel="log10", xticks=[], xlim=(-0.6, len(styles) - 0.4))
    caption = (
        "Clean images: correct detections on the left of each violin, wrong ones on the right, "
        "with their medians. Exact zeros, such as a single pass's epistemic ones, are not drawn."
    )
    yield ReportItem("violins", "Distributions of the measures", caption, legend(figure, styles))


def sorted_errors(report: ReportData) -> Iterator[ReportItem]:
    styles = method_styles(report.names)
    errors = {name: _errors(judgement) for name, judgement in report.judgements.items()}
    figure, ((axes,),) = panels(1, 1, height=2.6)
    for name, error in errors.items():
        if len(error):
            ranks = np.linspace(0, 1, 400)
            axes.plot(100 * ranks, np.quantile(error.numpy(), ranks), **styles[name], markevery=40)
    axes.set(xlabel="Percentile of detections", ylabel="1 - best IoU in its class")
    caption = "Every detection on clean images, from best to worst."
    yield ReportItem("sorted_errors", "Sorted errors", caption, legend(figure, styles))

    name = report.clean.xs("map", level="metric").value.fillna(0).idxmax()
    judgement, error = report.judgements[name], errors[name]
    if len(error):
        figure, grid = panels(2, 3, height=2.5)
        order = np.lexsort((judgement.found.scores.numpy(), error.numpy()))
        for axes, rank in zip(grid.flat, _SHOWN, strict=True):
            row = int(order[round(rank * (len(order) - 1))])
            axes.imshow(_close_up(judgement, row))
            axes.set_title(f"Percentile {100 * rank:.0f}: IoU {1 - error[row]:.2f}")
            axes.set_axis_off()
        caption = (
            "Above, the middle of that curve; below, its tail, ending in the most confident of the "
            "worst. Green boxes are labels; blue bars are aleatoric and orange ones epistemic."
        )
        yield ReportItem("examples", f"{name}: typical detections and the worst", caption, figure)


def _half_violin(
    axes: Axes, values: Tensor, position: int, side: Literal["low", "high"], colour: str
) -> None:
    logs = values[(values > 0) & values.isfinite()].log10()
    if len(logs.unique()) < 2:
        return
    points = np.quantile(logs.numpy(), np.linspace(0.005, 0.995, min(len(logs), _MOST_POINTS)))
    parts = axes.violinplot(
        points, [position], widths=0.85, showextrema=False, showmedians=True, side=side
    )
    parts["cmedians"].set(color=colour)
    for body in parts["bodies"]:  # type: ignore[attr-defined]
        body.set(facecolor=colour, alpha=0.6 if side == "low" else 0.25)


def _errors(judgement: Judgement) -> Tensor:
    matcher = judgement.matcher
    best = torch.zeros(len(judgement.raw), dtype=torch.float64)
    return 1 - best.scatter_reduce(0, matcher.detection, matcher.overlap, "amax")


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
