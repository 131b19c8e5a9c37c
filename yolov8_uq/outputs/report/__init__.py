"""One HTML page from a study's folder, with each figure and table also as files for a paper."""

from yolov8_uq.outputs.report.page import ReportConfig, write_report

__all__ = ["ReportConfig", "write_report"]
