"""The towers' last layers as one vector, for the recipes that share all earlier layers."""

import torch
from torch import Tensor

from yolov8_uq.model.detector import Detector
from yolov8_uq.model.head import HeadOutput
from yolov8_uq.training.recipes.base import Draws


def count_weights(model: Detector) -> int:
    return sum(tensor.numel() for tensor in model.head.last_layers().values())


def are_learning(model: Detector) -> bool:
    """If the model's own last layers learn, they are the mean, and offsets only the spread."""
    return all(tensor.requires_grad for tensor in model.head.last_layers().values())


def outputs_with(model: Detector, images: Tensor, offsets: Tensor) -> list[HeadOutput]:
    """One output for each row of `offsets` [M, P] added to the last layers, from one pass."""
    hidden = model.head.hidden(model.features(images))
    return [model.head.read(hidden, _moved(model, offset)) for offset in offsets]


@torch.no_grad()
def draws_with(model: Detector, offsets: Tensor) -> Draws:
    layers = [_moved(model, offset) for offset in offsets]
    return {f"head.{name}": torch.stack([own[name] for own in layers]).cpu() for name in layers[0]}


def _moved(model: Detector, offset: Tensor) -> dict[str, Tensor]:
    layers = model.head.last_layers()
    parts = offset.split([tensor.numel() for tensor in layers.values()])
    return {n: t + part.view(t.shape) for (n, t), part in zip(layers.items(), parts, strict=True)}
