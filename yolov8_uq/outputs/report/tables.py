"""The report's tables, and their forms as text."""

from collections.abc import Iterator, Sequence

import pandas as pd

from yolov8_uq.outputs.report.sources import ReportData, ReportItem, along_severity
from yolov8_uq.outputs.report.style import label
from yolov8_uq.study.results import HEADLINE, number
from yolov8_uq.study.scoring import BENCHMARK_MEAN
from yolov8_uq.text import latex_text

_BASELINES = {
    "box_nll": "NLL",
    "box_nll_aleatoric": "NLL, aleatoric only",
    "box_nll_dfl": "NLL, DFL",
    "box_nll_size": "NLL, size",
    "coverage_50": "Coverage 50%",
    "coverage_90": "Coverage 90%",
    "coverage_95": "Coverage 95%",
}


def headline(report: ReportData) -> Iterator[ReportItem]:
    table = _with_intervals(report.clean, report.names, {name: label(name) for name in HEADLINE})
    caption = (
        "Higher is better for mAP, PDQ and AUROC; lower for the others. In brackets, 95% intervals."
    )
    yield ReportItem("clean_scores", "Scores on clean images", caption, table)
    caption = (
        "NLL in nats per edge on correct detections, beside the free baselines of the same boxes."
    )
    table = _with_intervals(report.clean, report.names, _BASELINES)
    yield ReportItem("box_scores", "Box spread on clean images", caption, table)
    rows = report.results[report.results.corruption == BENCHMARK_MEAN.corruption]
    if len(rows):
        table = _with_intervals(
            rows.set_index(["method", "metric"]), report.names, {"mpc": "mPC", "rpc": "rPC"}
        )
        yield ReportItem(
            "robustness",
            "Robustness",
            "Over the 15 benchmark corruptions at five severities.",
            table,
        )


def counts_and_diameters(report: ReportData) -> Iterator[ReportItem]:
    rows = []
    for method in report.names:
        for corruption in report.corruptions:
            own = along_severity(report.results[report.results.method == method], corruption)
            wide = own.pivot(index="severity", columns="metric", values="value")
            row = {"method": method, "corruption": corruption}
            for severity, scores in wide.iterrows():
                row |= {
                    f"Boxes {severity}": scores.detections_per_image,
                    f"Diam. {severity}": scores.mean_diameter,
                }
            rows.append(row)
    if rows:
        caption = "Boxes per image and their mean diagonal in px, by severity (thesis Table 5.1)."
        yield ReportItem("counts_table", "Detections and their size", caption, pd.DataFrame(rows))


def as_text(table: pd.DataFrame) -> list[list[str]]:
    """The header and then each row."""
    header = [label(name) if name.islower() else name for name in table.columns]
    return [header, *([_cell(value) for value in row] for row in table.itertuples(index=False))]


def as_latex(table: pd.DataFrame) -> str:
    """A tabular that needs the booktabs package."""
    header, *rows = (" & ".join(map(latex_text, row)) + r" \\" for row in as_text(table))
    columns = "".join("r" if pd.api.types.is_numeric_dtype(kind) else "l" for kind in table.dtypes)
    lines = [
        rf"\begin{{tabular}}{{{columns}}}",
        r"\toprule",
        header,
        r"\midrule",
        *rows,
        r"\bottomrule",
    ]
    return "\n".join([*lines, r"\end{tabular}", ""])


def interval_text(value: float, low: float, high: float) -> str:
    return _cell(value) if pd.isna(low) else f"{number(value)} [{number(low)}, {number(high)}]"


def _cell(value: object) -> str:
    return "-" if pd.isna(value) else number(value) if isinstance(value, float) else str(value)


def _with_intervals(
    rows: pd.DataFrame, methods: Sequence[str], metrics: dict[str, str]
) -> pd.DataFrame:
    cells = {
        title: [
            interval_text(*rows.loc[(method, metric), ["value", "low", "high"]])
            for method in methods
        ]
        for metric, title in metrics.items()
    }
    return pd.DataFrame({"method": methods, **cells})
