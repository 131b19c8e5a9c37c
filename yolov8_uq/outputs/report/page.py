"""Putting the page together. To add an item, write a function that yields it and list it."""

import base64
import io
from collections.abc import Callable, Iterator
from contextlib import nullcontext
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import jinja2
import matplotlib
from matplotlib.figure import Figure
from tqdm import tqdm

from yolov8_uq.errors import require
from yolov8_uq.files import atomic_write, write_text
from yolov8_uq.folders import OutputFolder, claim
from yolov8_uq.outputs.report import (
    distributions,
    inputs,
    misses,
    settings,
    severity,
    tables,
    truth,
    verdict,
)
from yolov8_uq.outputs.report.sources import ReportData, ReportItem
from yolov8_uq.outputs.report.style import RC, method_styles
from yolov8_uq.settings import several
from yolov8_uq.study.results import write_table
from yolov8_uq.study.study import Study

SECTIONS: dict[str, list[Callable[[ReportData], Iterator[ReportItem]]]] = {
    "Against the ground truth": [
        tables.headline,
        truth.reliability,
        truth.finding_errors,
        severity.scores,
        truth.cost,
    ],
    "Misses and unknown objects": [misses.expectations, misses.unknown_objects],
    "Distributions": [distributions.violins, distributions.sorted_errors],
    "Under corruption": [
        inputs.corruption_examples,
        severity.measures,
        severity.detection_counts,
        tables.counts_and_diameters,
    ],
    "Survivorship": [severity.survivorship],
    "Settings of fusion": [settings.thresholds, settings.confidence, settings.fusion_rules],
    "The models": [inputs.training_curves, inputs.weight_diversity],
}


@dataclass(frozen=True)
class ReportConfig:
    """Turn an evaluation into one HTML page, with figures and tables for a paper."""

    study: tuple[Path, ...] | Path
    """The folder that evaluate wrote; it may also simply follow the command."""
    out: Path | None = None
    """The report's folder; by default report, inside the study."""
    data: Path | None = None
    """Where the data set lies now, if it has moved."""
    sweep: tuple[str, ...] | str = ()
    """The methods whose thresholds are swept; by default one ensemble and one other sampler."""


def write_report(config: ReportConfig) -> Path:
    """Returns the page, which needs no other file to be read."""
    folder, *others = several(config.study)
    require(not others, "report takes one study; list several methods in evaluate's config instead")
    out = config.out or folder / "report"
    # A report that lies in its study also keeps evaluate from changing the study meanwhile.
    study_lock = claim(folder) if out.resolve().is_relative_to(folder.resolve()) else nullcontext()
    with study_lock, claim(out, "index.html", "sweeps.csv") as claimed:
        report = ReportData(Study.open(folder, config.data), several(config.sweep))
        unknown = set(report.swept_names) - set(report.names)
        require(not unknown, f"{folder}: has no method {sorted(unknown)}, only {report.names}")
        with matplotlib.rc_context(RC):
            _write(report, claimed)
    return out / "index.html"


def _write(report: ReportData, folder: OutputFolder) -> None:
    items = [
        (title, item)
        for title, makers in tqdm(SECTIONS.items(), "computing", unit="section", disable=None)
        for make in makers
        for item in make(report)
    ]
    names = {f"{stem}.{kind}" for stem, kinds in (_files(i) for _, i in items) for kind in kinds}
    folder.check(sorted(names))
    folder.remove(n for n in set(folder.names()) - names if n.startswith(("figures/", "tables/")))
    write_table(report.sweeps, folder.path / "sweeps.csv")
    sections: dict[str, list[dict[str, Any]]] = {}
    for title, item in tqdm(items, "drawing", disable=None):
        sections.setdefault(title, []).append(_publish(item, folder.path))
    templates = jinja2.Environment(
        loader=jinja2.FileSystemLoader(Path(__file__).parent),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
    )
    page = templates.get_template("page.html").render(
        study=report.study,
        corruptions=report.corruptions,
        styles=method_styles(report.names),
        findings=verdict.findings(report),
        baselines=list(verdict.against_baselines(report)),
        sections=sections,
    )
    write_text(folder.path / "index.html", page)


def _files(item: ReportItem) -> tuple[str, list[str]]:
    """The stem and the suffixes of an item's files."""
    if isinstance(item.content, Figure):
        return f"figures/{item.name}", ["pdf", "png"]
    return f"tables/{item.name}", ["csv", "tex"]


def _publish(item: ReportItem, out: Path) -> dict[str, Any]:
    """Write an item's files, and return what the page shows of it."""
    content, (stem, kinds) = item.content, _files(item)
    shown = {"title": item.title, "caption": item.caption, "stem": stem, "kinds": kinds}
    if isinstance(content, Figure):
        png = io.BytesIO()
        content.savefig(png, format="png", dpi=170)
        content.set_layout_engine("none")  # Laying out is most of the cost, and is done.
        with atomic_write(out / f"{stem}.png") as file:
            file.write(png.getvalue())
        with atomic_write(out / f"{stem}.pdf") as file:
            content.savefig(file, format="pdf", metadata={"CreationDate": None})
        image = base64.b64encode(png.getvalue()).decode()
        return shown | {"image": image, "width": round(content.get_figwidth() * 115)}
    write_table(content, out / f"{stem}.csv")
    write_text(out / f"{stem}.tex", tables.as_latex(content))
    return shown | {"rows": tables.as_text(content)}
