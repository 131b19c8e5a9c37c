"""`yolov8-uq COMMAND`. Each command imports what it needs when it runs, and no sooner."""

import logging
import os
import sys
from collections.abc import Callable, Sequence
from datetime import timedelta

from yolov8_uq import __version__
from yolov8_uq.cli.arguments import parse
from yolov8_uq.errors import InputError
from yolov8_uq.hardware import join_world


def train(arguments: Sequence[str]) -> None:
    """Train a detector or an ensemble, or resume one."""
    from yolov8_uq.training.config import TrainConfig

    config = parse(TrainConfig, "train", arguments)
    from yolov8_uq.training.loop import train

    with join_world(config.device) as world:
        train(config, world)


def evaluate(arguments: Sequence[str]) -> None:
    """Score methods on clean and corrupted images."""
    from yolov8_uq.study.config import StudyConfig

    config = parse(StudyConfig, "evaluate", arguments)
    from yolov8_uq.study.evaluate import evaluate
    from yolov8_uq.study.results import overview

    # Methods are scored by one rank each, for which the others may wait hours.
    with join_world(config.device, patience=timedelta(days=7)) as world:
        results = evaluate(config, world)
    if world.is_main:
        print(f"{overview(results)}\nAll scores, with intervals: {config.out / 'results.csv'}")


def predict(arguments: Sequence[str]) -> None:
    """Draw and list the detections in images, with their uncertainty."""
    from yolov8_uq.study.predict import PredictJob, predict

    config = parse(PredictJob, "predict", arguments, bare="images")
    images, detections = predict(config)
    print(f"{detections} detections in {images} images: {config.out}")


def calibrate(arguments: Sequence[str]) -> None:
    """Fit probabilities and box spreads on labelled images."""
    from yolov8_uq.study.calibrate import CalibrateConfig, calibrate

    config = parse(CalibrateConfig, "calibrate", arguments)
    calibration = calibrate(config)
    print(f"Fitted on {len(calibration.images)} images. Use it with --calibration {config.out}")


def report(arguments: Sequence[str]) -> None:
    """Turn an evaluation into one HTML page, with figures and tables for a paper."""
    from yolov8_uq.study.report import ReportConfig, write_report

    print(f"Report: {write_report(parse(ReportConfig, 'report', arguments, bare='study'))}")


def demo(arguments: Sequence[str]) -> None:
    """Run everything on generated scenes, in a few minutes and with no download."""
    from yolov8_uq.study.demo import DemoConfig, run_demo

    print(run_demo(parse(DemoConfig, "demo", arguments)))


COMMANDS: dict[str, Callable[[Sequence[str]], None]] = {
    command.__name__: command for command in (train, evaluate, predict, calibrate, report, demo)
}


def main(arguments: Sequence[str] | None = None) -> int:
    """Run a command. A user's mistake gives one line and status 2; a bug gives its traceback."""
    name, *rest = (sys.argv[1:] if arguments is None else arguments) or ["--help"]
    if name in ("-h", "--help", "--version"):
        print(__version__ if name == "--version" else _usage())
        return 0
    logging.basicConfig(format="%(message)s")
    logging.getLogger("yolov8_uq").setLevel(
        "INFO" if os.environ.get("RANK", "0") == "0" else "ERROR"
    )
    try:
        if name not in COMMANDS:
            raise InputError(f"no command named {name!r}; choose from {', '.join(COMMANDS)}")
        COMMANDS[name](rest)
    except (InputError, OSError) as error:
        print(f"error: {error}", file=sys.stderr)
        return 2
    except KeyboardInterrupt:
        print("interrupted; finished work is kept", file=sys.stderr)
        return 130
    return 0


def _usage() -> str:
    lines = [f"  {name:<10} {command.__doc__}" for name, command in COMMANDS.items()]
    return "\n".join(["usage: yolov8-uq COMMAND [--help]", "", *lines])
