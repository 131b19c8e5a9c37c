"""`yolov8-uq COMMAND`. Only the chosen command's module is imported."""

import logging
import os
import sys
from collections.abc import Sequence
from importlib import import_module

from yolov8_uq import __version__
from yolov8_uq.errors import InputError, require
from yolov8_uq.process import reusing_freed_memory

COMMANDS = {
    "train": "Train a detector or an ensemble, or resume one.",
    "evaluate": "Score methods on clean and corrupted images.",
    "predict": "Draw and list the detections in images, with their uncertainty.",
    "calibrate": "Fit probabilities and box spreads on labelled images.",
    "audit": "Find the labels of a data set that are probably wrong or missing.",
    "report": "Turn an evaluation into one HTML page, with figures and tables for a paper.",
    "demo": "Run everything on generated scenes, in a few minutes and with no download.",
}
"""Each is the module of that name in this package, with a function `main(arguments)`."""


def main(arguments: Sequence[str] | None = None) -> int:
    """Run a command. A user's mistake gives one line and status 2; a bug gives its traceback."""
    name, *rest = (sys.argv[1:] if arguments is None else arguments) or ["--help"]
    if name in ("-h", "--help", "--version"):
        print(__version__ if name == "--version" else _usage())
        return 0
    logging.basicConfig(format="%(message)s")
    is_main = os.environ.get("RANK", "0") == "0"
    logging.getLogger("yolov8_uq").setLevel("INFO" if is_main else "ERROR")
    try:
        require(name in COMMANDS, f"no command named {name!r}; choose from {', '.join(COMMANDS)}")
        with reusing_freed_memory():
            import_module(f"yolov8_uq.commands.{name}").main(rest)
    except (InputError, OSError) as error:
        print(f"error: {error}", file=sys.stderr)
        return 2
    except KeyboardInterrupt:
        print("interrupted; finished work is kept", file=sys.stderr)
        return 130
    return 0


def _usage() -> str:
    lines = [f"  {name:<10} {summary}" for name, summary in COMMANDS.items()]
    return "\n".join(["usage: yolov8-uq COMMAND [--help]", "", *lines])
