"""`yolov8-uq report`."""

from collections.abc import Sequence
from contextlib import nullcontext
from dataclasses import dataclass
from pathlib import Path

from yolov8_uq.commands.arguments import parse
from yolov8_uq.errors import require
from yolov8_uq.folders import claim
from yolov8_uq.outputs.report.page import write_page
from yolov8_uq.outputs.report.sources import ReportData
from yolov8_uq.settings import several
from yolov8_uq.study.study import Study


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


def main(arguments: Sequence[str]) -> None:
    print(f"Report: {write_report(parse(ReportConfig, 'report', arguments, bare='study'))}")


def write_report(config: ReportConfig) -> Path:
    """Returns the page, which needs no other file to be read."""
    folder, *others = several(config.study)
    require(not others, "report takes one study; list several methods in evaluate's config instead")
    out = config.out or folder / "report"
    # A report that lies in its study also keeps evaluate from changing the study meanwhile.
    study_lock = claim(folder) if out.resolve().is_relative_to(folder.resolve()) else nullcontext()
    with study_lock, claim(out, "index.html", "sweeps.csv") as claimed:
        report = ReportData(Study.open(folder, config.data), several(config.sweep))
        unknown = sorted(set(report.swept_names) - set(report.styles))
        require(not unknown, f"{folder}: has no method {unknown}, only {list(report.styles)}")
        write_page(report, claimed)
    return out / "index.html"
