"""The methods themselves: their cost, their settings of fusion, and their training."""

from collections.abc import Iterator
from pathlib import Path

import numpy as np
import pandas as pd
import torch
from matplotlib.figure import Figure
from scipy.stats import gaussian_kde

from yolov8_uq.model.checkpoint import load_model
from yolov8_uq.model.runs import RunFacts
from yolov8_uq.outputs.report.sources import ReportData, ReportItem, along_severity
from yolov8_uq.outputs.report.style import distinct_styles, label, lines
from yolov8_uq.study.sampling import seconds_per_image
from yolov8_uq.uncertainty.measures import MEASURES

_KNOBS = {"iou": "IoU threshold", "consensus": "Consensus"}
_LOSSES = {"box": "Box loss", "classes": "Class loss", "aleatoric": "Aleatoric loss"}
_LAYER = "head.boxes.0.first.conv.weight"


def cost(report: ReportData) -> Iterator[ReportItem]:
    x, times = "Time per image (ms)", [seconds_per_image(m.store) for m in report.study.methods]
    if np.isfinite(times).any():
        table = report.clean.reset_index().assign(**{x: 1000 * np.array(times)})
        figure = lines(table, x, ["map", "pdq", "box_nll", "auroc_score"], report.styles)
        caption = "Scores on clean images against the time to predict, measured on a few images."
        yield ReportItem("cost", "Cost against quality", caption, figure)


def thresholds(report: ReportData) -> Iterator[ReportItem]:
    for number, method in enumerate(report.swept, 1):
        rows, count = report.sweeps[report.sweeps.method == method.name], method.samples_per_image
        if count > 2:
            figure = _by_threshold(rows[rows.severity == 0].sort_values("samples"), "samples")
            caption = """The mean of each measure on clean images, from random subsets of the
                samples, for each threshold of clustering (thesis 5.3, 5.4, 5.10 and 5.11)."""
            title = f"{method.name}: convergence in the number of samples"
            yield ReportItem(f"convergence_{number}", title, caption, figure)
        for name in report.swept_corruptions if count > 1 else ():
            figure = _by_threshold(along_severity(rows[rows.samples == count], name), "severity")
            title = f"{method.name}: clustering thresholds under {label(name).lower()}"
            caption = """The mean of each measure, for each IoU that joins two boxes and each
                fraction of samples that must agree (thesis 5.5, 5.6, 5.12 and 5.13)."""
            yield ReportItem(f"thresholds_{number}_{name}", title, caption, figure)


def confidence(report: ReportData) -> Iterator[ReportItem]:
    rows = report.sweeps.query("knob == 'confidence'")
    rows = rows.assign(confidence_threshold=rows.setting.astype(float))
    metrics = "precision", "recall", "detections_per_image", *MEASURES
    figure = lines(rows, "confidence_threshold", metrics, report.styles)
    caption = "What is left on clean images, before calibration, as the threshold rises."
    yield ReportItem("confidence", "The confidence threshold", caption, figure)

    rows = report.sweeps.query("knob == 'fusion' and severity == 0")
    table = rows.rename(columns={"setting": "fusion"})[["method", "fusion", *metrics]]
    caption = "The same samples of clean images, under the default fusion and under the thesis's."
    yield ReportItem("fusion", "The fusion rule", caption, table)


def _by_threshold(rows: pd.DataFrame, x: str) -> Figure:
    rows = rows[rows.knob.isin(_KNOBS)]
    rows = rows.assign(method=rows.knob.map(_KNOBS) + " " + rows.setting)
    tables = {title: rows[rows.knob == knob] for knob, title in _KNOBS.items()}
    return lines(tables, x, [*MEASURES], distinct_styles(sorted(set(rows.method))))


def training_curves(report: ReportData) -> Iterator[ReportItem]:
    histories = [
        pd.DataFrame(run.history).rename(columns=_LOSSES).assign(method=method.name, run=file)
        for method in report.study.methods
        for file in method.checkpoints
        if Path(file).is_file() and (run := RunFacts.read(Path(file)))
    ]
    if histories:
        figure = lines(pd.concat(histories), "epoch", ["map", *_LOSSES.values()], report.styles)
        caption = "The validation mAP and the losses of each run (thesis 4.1, 5.1 and 5.9)."
        yield ReportItem("training", "Training", caption, figure)


def weight_diversity(report: ReportData) -> Iterator[ReportItem]:
    curves, largest, x = [], [], "Standard deviation across members"
    for method in report.study.methods:
        if len(method.checkpoints) < 2 or not all(Path(f).is_file() for f in method.checkpoints):
            continue
        weights = [load_model(file).state_dict()[_LAYER] for file in method.checkpoints]
        if len({w.shape for w in weights}) == 1 and (spread := torch.stack(weights).std(0)).any():
            grid = np.linspace(0, float(spread.max()), 150)
            density = gaussian_kde(spread.flatten().numpy())(grid)
            curves.append(pd.DataFrame({"method": method.name, x: grid, "density": density}))
            largest.append(f"{torch.stack(weights).abs().max():.2f} in {method.name}")
    if curves:
        caption = f"""How much an ensemble's members differ in each weight of the box head's first
            convolution (thesis 5.2). The largest weight is {", ".join(largest)}."""
        figure = lines(pd.concat(curves), x, ["density"], report.styles)
        yield ReportItem("diversity", "Weight diversity", caption, figure)
