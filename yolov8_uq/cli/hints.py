"""Remedies for the parser's complaints, mostly for habits brought from Ultralytics."""

import re

_OUR_NAMES = {
    "model": "weights",
    "source": "images",
    "imgsz": "image_size",
    "batch": "batch_size",
    "conf": "confidence",
    "iou": "nms_iou",
    "max_det": "max_boxes",
    "lr": "optimizer.lr",
    "lr0": "optimizer.lr",
    "project": "out",
}


def with_hints(complaint: str, arguments: list[str]) -> str:
    """`complaint` on one line, followed by whichever remedies fit."""
    names = [word.lstrip("-").partition("=")[0] for word in arguments if re.match(r"--|\w+=", word)]
    hints = [f"{name} is --{_OUR_NAMES[name]} here" for name in names if name in _OUR_NAMES]
    if any(re.match(r"\w+=", word) for word in arguments):
        hints.append("write settings as --name value")
    if re.search("escape|hex\\w+ number", complaint):
        hints.append("in YAML, put a path with backslashes in single quotes")
    if re.search(r"'(names|nc|train|val|path|roboflow)\b[^']*' is not accepted", complaint):
        hints.append("a data.yaml goes after --data")
    return "; ".join([" ".join(complaint.split()), *hints])
