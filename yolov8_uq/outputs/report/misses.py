"""What a calibration expects without labels, and what is made of unknown objects."""

from collections.abc import Iterator

from yolov8_uq.outputs.report.sources import ReportData, ReportItem
from yolov8_uq.outputs.report.style import label, legend, method_styles, panels


def expectations(report: ReportData) -> Iterator[ReportItem]:
    wide = report.results.pivot(
        index=["method", "corruption", "severity"], columns="metric", values="value"
    )
    if "expected_precision" not in wide:
        return
    wide = wide.reindex(columns=["recall", "expected_recall", "precision", "expected_precision"])
    wide, styles = wide[wide.expected_precision.notna()], method_styles(report.names)
    figure, (row,) = panels(1, 2, height=3)
    for axes, name in zip(row, ("recall", "precision"), strict=True):
        axes.plot([0, 1], [0, 1], ":", color="grey")
        for method, own in wide.groupby("method"):
            axes.plot(own[name], own[f"expected_{name}"], linestyle="none", **styles[method])
        axes.set(xlabel=f"True {name}", ylabel=f"Expected {name}", aspect="equal")
    caption = (
        "What each calibration expects without seeing any label, against the truth. Each point is "
        "one corruption at one severity, or the clean images. The diagonal is perfect."
    )
    shown = {name: style for name, style in styles.items() if name in wide.index}
    yield ReportItem("expected", "Expected and true recall", caption, legend(figure, shown))


def unknown_objects(report: ReportData) -> Iterator[ReportItem]:
    rows = report.clean.value.unstack("method").reindex(columns=report.names)
    aurocs = rows[rows.index.str.startswith("unknown_auroc_")]
    if len(aurocs):
        names = [f"AUROC: {label(name.removeprefix('unknown_auroc_'))}" for name in aurocs.index]
        table = rows.loc[["unknown_mistaken", *aurocs.index]].reset_index(drop=True)
        table.insert(0, "", ["Taken for a known object", *names])
        caption = (
            "Clean images. The fraction of unknown objects that get a box, and how well each "
            "measure tells those boxes from correct ones. An AUROC of 0.5 is chance."
        )
        yield ReportItem("unknown", "Unknown objects", caption, table)
