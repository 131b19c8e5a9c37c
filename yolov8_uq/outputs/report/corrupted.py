"""What corruption does to the scores and to the uncertainty."""

from collections.abc import Iterator, Sequence

import pandas as pd

from yolov8_uq.data.corruptions import corrupt
from yolov8_uq.outputs.report.sources import ReportData, ReportItem, along_severity
from yolov8_uq.outputs.report.style import REFERENCE, diagonals, gallery, label, lines
from yolov8_uq.uncertainty.measures import MEASURES

_MOST_PANELS = 20
_KEYS = "^(method|corruption|severity)$"


def examples(report: ReportData) -> Iterator[ReportItem]:
    dataset = report.study.dataset
    size = max(method.config.image_size or 0 for method in report.study.methods)
    pictures = {"Clean": dataset.image(0)}
    for name in report.corruptions:
        run = sorted(c for c in report.study.conditions if c.corruption == name)
        title = f"{label(name)} at severity {(middle := run[len(run) // 2]).severity}"
        pictures[title] = corrupt(dataset.image(0), middle, dataset.name(0), size)
    if report.corruptions:
        caption = "One image under each corruption, at the study's middle severity (thesis 4.3)."
        yield ReportItem("corruptions", "The corruptions", caption, gallery(pictures))


def scores(report: ReportData) -> Iterator[ReportItem]:
    caption = "Higher is better for mAP, PDQ and AUROC, and lower is better for NLL and D-ECE."
    metrics = ["map", "pdq", "box_nll", "dece", "auroc_score"]
    yield from _grid(report, "scores", "Scores under corruption", caption, metrics)
    caption = "How many boxes are left, how large they are, and how many are right (thesis 5.8)."
    metrics = ["detections_per_image", "mean_diameter", "recall", "precision"]
    yield from _grid(report, "counts", "What is still detected", caption, metrics)

    names = {"detections_per_image": "Boxes", "mean_diameter": "Diam."}
    if parts := [along_severity(report.scores, c).assign(corruption=c) for c in report.corruptions]:
        table = pd.concat(parts).pivot_table([*names], ["method", "corruption"], "severity")
        table = table.reindex(list(report.styles), level="method")
        table.columns = [f"{names[name]} {severity}" for name, severity in table.columns]
        caption = "Boxes per image and their mean diagonal in px, by severity (thesis Table 5.1)."
        yield ReportItem("counts_table", "Detections and their size", caption, table.reset_index())


def noticing_shift(report: ReportData) -> Iterator[ReportItem]:
    caption = """The AUROC with which an image's novelty, or the mean of a measure over its boxes,
        tells corrupted images from clean ones. 1 is perfect and 0.5 is chance."""
    table = report.scores.query("severity > 0").filter(regex=f"{_KEYS}|^shift_auroc_")
    table = table.rename(columns=lambda name: name.removeprefix("shift_auroc_"))
    metrics = report.rankers("shift_auroc_")
    for item in _grid(report, "shift", "Shift detection", caption, metrics, table, unit=False):
        for axes in item.content.axes:
            axes.axhline(0.5, **REFERENCE)
            axes.set_ylim(min(0.4, table[metrics].min(axis=None) - 0.05), 1.03)
        yield item

    if names := [n for n in ("recall", "precision") if f"expected_{n}" in report.scores]:
        expected = [f"expected_{name}" for name in names]
        styles = {name: style | {"linestyle": "none"} for name, style in report.styles.items()}
        figure = lines(report.scores[["method", *names, *expected]], names, expected, styles)
        diagonals(figure.axes)
        caption = """What each calibration expects without labels, against the truth. Each point is
            one corruption at one severity, or the clean images. The diagonal is perfect."""
        yield ReportItem("expected", "Expected recall and precision", caption, figure)


def measures(report: ReportData) -> Iterator[ReportItem]:
    caption = "The mean of each measure over all detections (thesis 5.7 and 5.14 to 5.19)."
    yield from _grid(report, "measures", "The measures against severity", caption, [*MEASURES])
    caption = "The same means with the thesis's union-find, softmax entropy and xywh variances."
    thesis, title = report.sweeps.query("setting == 'thesis'"), "The thesis's measures"
    yield from _grid(report, "measures_thesis", title, caption, [*MEASURES], thesis)


def survivorship(report: ReportData) -> Iterator[ReportItem]:
    caption = """Each measure on the objects that were found at every severity so far, as a multiple
        of its value on clean images. It cannot rise only because small objects dropped out."""
    scores, metrics = report.scores, [*MEASURES, "followed_share"]
    ratios = {m: scores[f"{m}_followed"] / scores[f"{m}_followed_clean"] for m in MEASURES}
    table = scores.filter(regex=f"{_KEYS}|^followed_share").assign(**ratios)
    yield from _grid(report, "followed", "The same objects", caption, metrics, table, unit=False)
    caption = "Each measure against the fraction of recall lost, a scale common to all corruptions."
    metrics = [f"{name}_relative" if m.covariance else name for name, m in MEASURES.items()]
    yield from _grid(report, "recall_lost", "By recall lost", caption, metrics, x="recall_lost")
    caption = "The aleatoric box variance in px², for boxes below 32² px, up to 96² px, and above."
    metrics = [f"aleatoric_box_{size}" for size in ("small", "medium", "large")]
    yield from _grid(report, "strata", "By size", caption, metrics)


def _grid(
    report: ReportData,
    name: str,
    title: str,
    caption: str,
    metrics: Sequence[str],
    table: pd.DataFrame | None = None,
    x: str = "severity",
    unit: bool = True,
) -> Iterator[ReportItem]:
    """A row for each corruption, on as many pages as they need."""
    table = report.scores if table is None else table
    size = min(4, max(1, _MOST_PANELS // len(metrics)))
    for start in range(0, len(report.corruptions), size):
        rows = {label(c): along_severity(table, c) for c in report.corruptions[start:][:size]}
        page = f"{name}_{start // size + 1}" if start else name
        yield ReportItem(page, title, caption, lines(rows, x, metrics, report.styles, unit))
