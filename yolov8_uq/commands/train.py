"""`yolov8-uq train`."""

from collections.abc import Sequence

from yolov8_uq.commands.arguments import parse
from yolov8_uq.hardware import join_world
from yolov8_uq.training.config import TrainConfig
from yolov8_uq.training.loop import train


def main(arguments: Sequence[str]) -> None:
    config = parse(TrainConfig, "train", arguments)
    with join_world(config.device) as world:
        train(config, world)
