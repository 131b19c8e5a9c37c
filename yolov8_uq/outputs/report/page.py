"""Putting the page together. To add an item, write a function that yields it and list it."""

import base64
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import jinja2
from matplotlib import rc_context
from matplotlib.figure import Figure
from tqdm import tqdm

from yolov8_uq.files import atomic_write, write_text
from yolov8_uq.folders import OutputFolder
from yolov8_uq.outputs.report import clean, corrupted, methods, tables
from yolov8_uq.outputs.report.sources import ReportData, ReportItem
from yolov8_uq.outputs.report.style import RC
from yolov8_uq.study.results import write_table

SECTIONS: dict[str, list[Callable[[ReportData], Iterator[ReportItem]]]] = {
    "Scores": [tables.scores, tables.differences, methods.cost],
    "Errors on clean images": [clean.reliability, clean.finding_errors, clean.curves],
    "Classes on clean images": [clean.by_class, tables.unknown_objects],
    "Distributions on clean images": [clean.violins, clean.sorted_errors],
    "Scores under corruption": [corrupted.examples, corrupted.scores, corrupted.noticing_shift],
    "Uncertainty under corruption": [corrupted.measures, corrupted.survivorship],
    "Settings of fusion": [methods.thresholds, methods.confidence],
    "The models": [methods.training_curves, methods.weight_diversity],
}


@rc_context(RC)
def write_page(report: ReportData, folder: OutputFolder) -> None:
    items = [
        (title, item)
        for title, makers in tqdm(SECTIONS.items(), "computing", unit="section", disable=None)
        for make in makers
        for item in make(report)
    ]
    names = {file for _, item in items for file in item.files}
    folder.check(sorted(names))
    folder.remove(n for n in set(folder.names()) - names if n.startswith(("figures/", "tables/")))
    write_table(report.sweeps, folder.path / "sweeps.csv")
    sections: dict[str, list[tuple[ReportItem, Any]]] = {}
    for title, item in tqdm(items, "drawing", disable=None):
        sections.setdefault(title, []).append((item, _publish(item, folder.path)))
    template = Path(__file__).with_name("page.html").read_text("utf-8")
    page = jinja2.Template(template, autoescape=True, undefined=jinja2.StrictUndefined)
    answer = {"findings": tables.findings(report), "conclusions": tables.conclusions(report)}
    write_text(folder.path / "index.html", page.render(report=report, sections=sections, **answer))


def _publish(item: ReportItem, out: Path) -> str | list[list[tables.Cell]]:
    """Write an item's files. The page shows a figure's PNG in base64, or a table's cells."""
    content, (first, second) = item.content, (out / file for file in item.files)
    if not isinstance(content, Figure):
        write_table(tables.as_numbers(content), first)
        write_text(second, tables.as_latex(content))
        return tables.as_cells(content)
    with atomic_write(second) as file:
        content.savefig(file, format="png", dpi=200)
    content.set_layout_engine("none")  # Laying out is most of the cost, and is done.
    with atomic_write(first) as file:
        content.savefig(file, format="pdf", metadata={"CreationDate": None})
    return base64.b64encode(second.read_bytes()).decode()
