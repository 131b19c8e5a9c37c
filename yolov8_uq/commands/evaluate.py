"""`yolov8-uq evaluate`."""

from collections.abc import Sequence
from datetime import timedelta

from yolov8_uq.commands.arguments import parse
from yolov8_uq.hardware import join_world
from yolov8_uq.study.config import StudyConfig
from yolov8_uq.study.evaluate import evaluate
from yolov8_uq.study.results import overview


def main(arguments: Sequence[str]) -> None:
    config = parse(StudyConfig, "evaluate", arguments)
    # Methods are scored by one rank each, for which the others may wait hours.
    with join_world(config.device, patience=timedelta(days=7)) as world:
        results = evaluate(config, world)
    if world.is_main:
        print(f"{overview(results)}\nAll scores, with intervals: {config.out / 'results.csv'}")
