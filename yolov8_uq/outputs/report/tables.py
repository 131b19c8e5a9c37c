"""Which method is best at what: the opening answer, the tables, and their forms as text."""

import math
import textwrap
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import takewhile
from typing import Any

import pandas as pd

from yolov8_uq.outputs.report.sources import ReportData, ReportItem
from yolov8_uq.outputs.report.style import PAGE_INCHES, label, with_interval
from yolov8_uq.study.results import BOX_SCORES, GOALS, HEADLINE, HIGH, LOW, number
from yolov8_uq.text import latex_text

_ARROWS = {HIGH: " ↑", LOW: " ↓"}
_HEADING_LETTERS, _PAGE_ROWS = 11, 55
_MARKS = "Bold is best, * differs significantly from the best, and ± is half the 95% interval."


@dataclass(frozen=True)
class Cell:
    value: Any
    low: float = math.nan
    high: float = math.nan
    best: bool = False
    significant: bool = False

    @property
    def text(self) -> str:
        value = self.value
        return "-" if pd.isna(value) else number(value) if isinstance(value, float) else str(value)

    @property
    def spread(self) -> str:
        return "" if pd.isna(self.low) else f"±{number((self.high - self.low) / 2, self.value)}"


def findings(report: ReportData) -> list[tuple[str, ...]]:
    """For each main score, which method is best on clean and on corrupted images."""
    return [(label(m), *(_best(report, m, c) for c in ("clean", "corrupted"))) for m in HEADLINE]


def conclusions(report: ReportData) -> Iterator[str]:
    """Which measure wins, and who beats what a plain detector gives for free."""
    for task, prefix in (("errors", "auroc_"), ("corrupted images", "shift_auroc_")):
        metrics = [prefix + name for name in report.rankers(prefix)]
        if len(means := _means(report, metrics, corrupted=task != "errors")):
            metric, method = means.idxmax()
            winner = f"{method} with “{label(metric.removeprefix(prefix), unit=False)}”"
            yield f"Best at detecting {task}: {winner} (AUROC {number(means.max())})."
    rows = report.tables[1].query("corruption == 'clean' and method == other_method")
    winners = ", ".join(
        f"{row.method} with “{label(row.metric.removeprefix('auroc_'), False)}” ({row.value:+.3f})"
        for row in rows.query("other_metric == 'auroc_confidence' and low > 0").itertuples()
    )
    yield f"Significantly better than the raw score at detecting errors: {winners or 'no measure'}."
    nll = rows[rows.metric == "box_nll"]
    beat = (nll.high < 0).groupby(nll.method, sort=False).all()
    winners = ", ".join(beat.index[beat]) or "no method"
    yield f"Significantly better in box NLL than both DFL variance and box size: {winners}."


def _best(report: ReportData, metric: str, corruption: str) -> str:
    means = _means(report, [metric], corruption != "clean").droplevel(0)
    if means.empty:
        return "-"
    best, *rivals = (means - GOALS[metric]).abs().sort_values(kind="stable").index
    text, worse = f"{best} ({number(means[best])})", _differ(report, best, metric, corruption)
    if tied := [name for name in rivals if name not in worse]:
        return f"{text}; not significantly better than {', '.join(tied)}"
    return f"{text}; significantly better than all others" if rivals else text


def _means(report: ReportData, metrics: list[str], corrupted: bool) -> pd.Series:
    """By metric and method, over the conditions in which all that have the score have it."""
    rows = report.scores[(report.scores.severity > 0) == corrupted]
    rows = rows.set_index(["corruption", "severity", "method"]).reindex(columns=metrics)
    return rows.unstack("method").dropna(axis=1, how="all").dropna().mean().dropna()


def _differ(report: ReportData, method: str, metric: str, corruption: str) -> set[str]:
    """The methods whose score differs significantly from that of `method`."""
    rows = report.tables[1].query("metric == @metric and corruption == @corruption")
    pairs = rows.query("low > 0 or high < 0")[["method", "other_method"]].to_numpy().tolist()
    return {name for pair in pairs if method in pair for name in pair} - {method}


def scores(report: ReportData) -> Iterator[ReportItem]:
    table, caption = _ranked(report, HEADLINE), f"AUROC is that of the score. {_MARKS}"
    yield ReportItem("clean_scores", "Scores on clean images", caption, table)
    caption = f"""The negative log-likelihood of the true edges of correct boxes, in nats per edge,
        and the fraction inside the 50, 90 and 95% intervals, which should match. {_MARKS}"""
    same = report.clean["box_nll"].equals(report.clean["box_nll_aleatoric"])
    goals = {m: goal for m, goal in BOX_SCORES.items() if not (same and m == "box_nll_aleatoric")}
    yield ReportItem("box_scores", "Edges on clean images", caption, _ranked(report, goals))
    if "mpc" in report.scores:
        table = _ranked(report, {"mpc": HIGH, "rpc": HIGH}, "benchmark")
        caption = f"The mean mAP over the benchmark, and its fraction of the clean mAP. {_MARKS}"
        yield ReportItem("robustness", "Robustness", caption, table)


def differences(report: ReportData) -> Iterator[ReportItem]:
    first = report.study.methods[0].name
    rows = report.tables[1].query("method == @first and other_method != @first and severity == 0")
    table: dict[tuple[str, str], dict[str, Any]] = {}
    for row in rows[rows.metric.isin(HEADLINE)].dropna(subset="value").itertuples():
        names = {"method": row.other_method, "images": row.corruption}
        cell = Cell(-row.value, -row.high, -row.low, significant=row.low > 0 or row.high < 0)
        table.setdefault((row.other_method, row.corruption), names)[_heading(row.metric)] = cell
    if table:
        caption = f"""Each method's score minus that of {first}, on clean images and on average over
            the corrupted ones. * marks a significant difference, and ± is half the 95% interval."""
        yield ReportItem("differences", "Paired differences", caption, pd.DataFrame(table.values()))


def unknown_objects(report: ReportData) -> Iterator[ReportItem]:
    if "unknown_mistaken" in report.scores:
        goals = {f"unknown_auroc_{name}": HIGH for name in report.rankers("unknown_auroc_")}
        table = _ranked(report, {"unknown_mistaken": LOW} | goals)
        caption = """The fraction of unknown objects that get a box, and the AUROC with which each
            measure tells those boxes from correct ones (0.5 is chance). Bold is best."""
        yield ReportItem("unknown", "Unknown objects", caption, table)


def _ranked(report: ReportData, goals: dict[str, float], corruption: str = "clean") -> pd.DataFrame:
    rows = report.scores[report.scores.corruption == corruption].set_index("method")
    table = {"method": list(rows.index)}
    for metric in (metric for metric in goals if metric in rows and rows[metric].notna().any()):
        distance = (rows[metric] - goals[metric]).abs()
        best = distance.index[(distance == distance.min()) & (len(rows) > 1)]
        worse = _differ(report, distance.idxmin(), metric, corruption) - set(best)
        table[_heading(metric, goals)] = [
            Cell(value, low, high, best=method in best, significant=method in worse)
            for method, value, low, high in rows[with_interval(metric)].itertuples()
        ]
    return pd.DataFrame(table)


def _heading(metric: str, goals: dict[str, float] = GOALS) -> str:
    return label(metric.removeprefix("unknown_auroc_"), False) + _ARROWS.get(goals[metric], "")


def as_numbers(table: pd.DataFrame) -> pd.DataFrame:
    """For CSV: an interval becomes two further columns."""
    rows: list[dict[str, Any]] = [{} for _ in range(len(table))]
    for row, cells in zip(rows, as_cells(table)[1:], strict=True):
        for name, cell in zip(table.columns.str.rstrip(" ↑↓"), cells, strict=True):
            values = [cell.value, cell.low, cell.high] if cell.spread else [cell.value]
            row.update(zip(with_interval(name), values, strict=False))
    return pd.DataFrame(rows)


def as_cells(table: pd.DataFrame) -> list[list[Cell]]:
    """The header and then each row."""
    rows = [map(label, table.columns), *table.itertuples(index=False)]
    return [[value if isinstance(value, Cell) else Cell(value) for value in row] for row in rows]


def as_latex(table: pd.DataFrame) -> str:
    """For booktabs, in the figures' type size. What does not fit a page goes on in another part."""
    columns = list(zip(*as_cells(table), strict=True))
    names = list(takewhile(lambda cells: all(isinstance(c.value, str) for c in cells), columns))
    parts = [names + columns[len(names) : len(names) + 1]]
    for column in columns[len(names) + 1 :]:
        if sum(map(_width_pt, [*parts[-1], column])) > 72 * PAGE_INCHES:
            parts.append([*names])
        parts[-1].append(column)
    tabulars = [
        _tabular(header, rows[start : start + _PAGE_ROWS])
        for header, *rows in (zip(*part, strict=True) for part in parts)
        for start in range(0, len(rows) or 1, _PAGE_ROWS)
    ]
    return "{\\footnotesize\n" + "\n\\medskip\n".join(tabulars) + "\\par}\n"


def _width_pt(column: Sequence[Cell]) -> float:
    """An estimate for type of 8 pt, with the space after the column."""
    heading, *cells = column
    widths = [4.2 * len(line) for line in textwrap.wrap(heading.text, _HEADING_LETTERS)]
    widths += [4.1 * (len(c.text + c.spread) + c.significant) for c in cells]
    return 8.5 + max(widths, default=0)


def _tabular(header: Sequence[Cell], rows: Sequence[Sequence[Cell]]) -> str:
    wrapped = (textwrap.wrap(cell.text, _HEADING_LETTERS) for cell in header)
    stacks = (r"\\".join(map(latex_text, lines)) for lines in wrapped)
    head = " & ".join(rf"\shortstack[l]{{{stack}}}" for stack in stacks)
    columns = "@{\\quad}".join("l" * len(header))  # closer than usual, to fit a page
    lines = [rf"\begin{{tabular}}{{@{{}}{columns}@{{}}}}", r"\toprule", rf"{head} \\", r"\midrule"]
    lines += [" & ".join(map(_latex, row)) + r" \\" for row in rows]
    return "\n".join([*lines, r"\bottomrule", r"\end{tabular}", ""])


def _latex(cell: Cell) -> str:
    text = latex_text(cell.text) if isinstance(cell.value, str) else cell.text.replace("-", "$-$")
    text = (rf"\textbf{{{text}}}" if cell.best else text) + "$^*$" * bool(cell.significant)
    return text + rf"\,{{\scriptsize$\pm${cell.spread[1:]}}}" * bool(cell.spread)
