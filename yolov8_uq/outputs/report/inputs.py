"""Figures of what went into the study: the corruptions and the trained models."""

from collections.abc import Iterator
from pathlib import Path

import numpy as np
import pandas as pd
import torch
from scipy.stats import gaussian_kde

from yolov8_uq.data.corruptions import CLEAN, Condition, corrupt
from yolov8_uq.model.checkpoint import load_model
from yolov8_uq.model.runs import RunFacts
from yolov8_uq.outputs.report.sources import ReportData, ReportItem
from yolov8_uq.outputs.report.style import legend, method_styles, panels, whole_numbers

_CURVES = {
    "map": "Validation mAP",
    "box": "Box loss",
    "classes": "Class loss",
    "aleatoric": "Aleatoric loss",
}
_LAYER = "head.boxes.0.first.conv.weight"


def corruption_examples(report: ReportData) -> Iterator[ReportItem]:
    if not report.corruptions:
        return
    dataset = report.study.dataset
    shown = [CLEAN, *(Condition(name, 2) for name in report.corruptions)]
    columns = min(len(shown), 5)
    figure, grid = panels(-(-len(shown) // columns), columns, height=1.6)
    for axes in grid.flat:
        axes.set_axis_off()
    for axes, condition in zip(grid.flat, shown, strict=False):
        axes.imshow(corrupt(dataset.image(0), condition, dataset.name(0)))
        axes.set_title(condition.corruption)
    caption = "The study's corruptions at severity 2. Counterpart of the thesis's figure 4.3."
    yield ReportItem("corruptions", "The corruptions", caption, figure)


def training_curves(report: ReportData) -> Iterator[ReportItem]:
    styles, shown = method_styles(report.names), {}
    figure, (row,) = panels(1, len(_CURVES), height=2.3)
    for method in report.study.methods:
        runs = (RunFacts.read(file) for file in map(Path, method.checkpoints) if file.is_file())
        for history in (pd.DataFrame(run.history) for run in runs if run):
            shown[method.name] = styles[method.name]
            for axes, column in zip(row, _CURVES, strict=True):
                points = history.reindex(columns=["epoch", column]).dropna()
                size = 2.5 if column == "map" else 0
                axes.plot(
                    points.epoch,
                    points[column],
                    **styles[method.name],
                    linewidth=0.7,
                    markersize=size,
                )
    for axes, title in zip(row, _CURVES.values(), strict=True):
        axes.set(title=title, xlabel="Epoch")
        whole_numbers(axes)
    if shown:
        caption = "One line for each run. Counterpart of the thesis's figures 4.1, 5.1 and 5.9."
        yield ReportItem("training", "Training", caption, legend(figure, shown))


def weight_diversity(report: ReportData) -> Iterator[ReportItem]:
    styles, shown = method_styles(report.names), {}
    figure, ((axes,),) = panels(1, 1)
    for method in report.study.methods:
        if len(method.checkpoints) < 2 or not all(Path(f).is_file() for f in method.checkpoints):
            continue
        weights = [load_model(file).state_dict()[_LAYER] for file in method.checkpoints]
        if len({w.shape for w in weights}) > 1 or not (spread := torch.stack(weights).std(0)).any():
            continue
        grid = np.linspace(0, float(spread.max()), 150)
        axes.plot(
            grid, gaussian_kde(spread.flatten().numpy())(grid), color=styles[method.name]["color"]
        )
        largest = max(float(w.abs().max()) for w in weights)
        shown[f"{method.name} (largest weight {largest:.2f})"] = {
            "color": styles[method.name]["color"]
        }
    axes.set(xlabel="Standard deviation of a weight across members", ylabel="Density")
    if shown:
        caption = (
            "The box tower's first convolution at stride 8. Counterpart of the thesis's figure 5.2."
        )
        yield ReportItem("diversity", "Weight diversity", caption, legend(figure, shown))
