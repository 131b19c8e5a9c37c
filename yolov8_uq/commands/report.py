"""`yolov8-uq report`."""

from collections.abc import Sequence

from yolov8_uq.commands.arguments import parse
from yolov8_uq.outputs.report import ReportConfig, write_report


def main(arguments: Sequence[str]) -> None:
    print(f"Report: {write_report(parse(ReportConfig, 'report', arguments, bare='study'))}")
