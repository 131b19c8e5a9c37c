"""What a training recipe is. The base class is plain training."""

from collections.abc import Callable, Iterator
from typing import NamedTuple

from torch import Tensor, nn

from yolov8_uq.hardware import Precision, World
from yolov8_uq.model.detector import Detector
from yolov8_uq.model.head import HeadOutput

Draws = dict[str, Tensor]
"""T values [T, ...] for some names of a detector's state dict."""
Images = Callable[[], Iterator[Tensor]]
"""Starts a pass over augmented training images, in the batches that this rank trains on."""


class Run(NamedTuple):
    epochs: int
    objects: int
    """The labelled boxes in the training set."""
    min_side_px: float
    precision: Precision
    world: World
    accumulate: int = 1


class Recipe(nn.Module):
    """Its parameters are trained with the model's. A resumed run restores only its state dict."""

    identity = ""
    """Names whatever the result depends on besides the settings."""

    def predict(self, model: Detector, images: Tensor) -> list[HeadOutput]:
        """The outputs to learn from. The usual losses are averaged over them."""
        return [model(images)]

    def penalties(
        self, model: Detector, images: Tensor, outputs: list[HeadOutput], epoch: float
    ) -> dict[str, Tensor]:
        """Further terms of the loss, already weighted. `epoch` is fractional, from 0."""
        return {}

    def rate_share(self, epoch: float) -> float:
        """A factor on the scheduled learning rate."""
        return 1.0

    def after_epoch(self, model: Detector, epoch: int) -> None:
        """Look at the weights being trained. `epoch` counts from 1."""

    def draws(self, averaged: Detector, live: Detector, images: Images) -> Draws:
        """After the last epoch: the weights to store for sampling."""
        return {}
