"""Statistics of how an image looks: from the backbone's passes, or else from its pixels."""

import copy
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager

import cv2
import numpy as np
import torch
from torch import Tensor, nn

from yolov8_uq.data.images import Pixels
from yolov8_uq.hardware import in_threads
from yolov8_uq.model.detector import Detector
from yolov8_uq.model.dropout import Dropout
from yolov8_uq.structures import Appearance, Samples

_STAGES = ("stem", "stride4", "stride8", "stride16", "stride32", "pool")
_TEXTURE, _CONTENT = ("stem", "stride4"), ("stride8", "stride16", "pool")
_EMBEDDING = "stride8"
_POINTS = 4  # along each side of a box, for its embedding

Maps = dict[str, Tensor]
"""The output [B, F, H, W] of each stage of a backbone. Empty for a detector that is not ours."""


@contextmanager
def recording(sampler: nn.Module | None, images: Tensor) -> Iterator[Maps]:
    """The maps of the sampler's first backbone for `images`, complete when the block ends.

    They are taken from a plain pass that the sampler makes in the block. If it makes none, as with
    dropout in the backbone, the backbone runs once more.
    """
    maps: Maps = {}
    modules = sampler.modules() if sampler else ()
    model = next((module for module in modules if isinstance(module, Detector)), None)
    if model is None:
        yield maps
        return

    def record(stage: nn.Module, inputs: tuple[Tensor, ...], output: Tensor) -> None:
        is_plain = not any(isinstance(m, Dropout) and m.training for m in stage.modules())
        if inputs[0] is [images, *maps.values()][-1] and len(maps) < len(_STAGES) and is_plain:
            maps[_STAGES[len(maps)]] = output

    with ExitStack() as hooks:
        for name in _STAGES:
            hooks.enter_context(model.backbone.get_submodule(name).register_forward_hook(record))
        yield maps
    for name in _STAGES[len(maps) :]:
        stage = copy.deepcopy(model.backbone.get_submodule(name)).eval()
        maps[name] = stage([images, *maps.values()][-1])


def appearance(maps: Maps, images: Sequence[Pixels]) -> Appearance:
    """On the CPU. `images` are the letterboxed pixels of the batch."""
    numbers = torch.arange(len(images), device="cpu")
    if not maps:
        statistics = torch.from_numpy(np.stack(in_threads(_pixel_statistics, images)))
        return Appearance(numbers, statistics, statistics)
    # A third of the rows of the two largest maps tells as much as all of them.
    parts = [_channel_statistics(maps[name][:, :, ::3]) for name in _TEXTURE]
    parts += [_channel_statistics(maps[name]) for name in _CONTENT]
    statistics, width = torch.cat(parts, 1).cpu(), sum(p.shape[1] for p in parts[: len(_TEXTURE)])
    return Appearance(numbers, statistics[:, :width], statistics)


def with_embedding(found: Samples, maps: Maps, min_score: float) -> Samples:
    """`found`, in px of the batch, with the embedding of each box that scores above `min_score`."""
    if not maps:
        return found
    features = maps[_EMBEDDING].permute(0, 2, 3, 1)
    rows = (found.scores > min_score).nonzero()[:, 0]
    stride = 2 * maps["stem"].shape[-1] / features.shape[2]
    steps = (torch.arange(_POINTS, device=rows.device) + 0.5) / _POINTS
    x1, y1, x2, y2 = (found.boxes[rows, :, None] / stride).unbind(1)
    column = torch.lerp(x1, x2, steps).long().clamp(0, features.shape[2] - 1)
    row = torch.lerp(y1, y2, steps).long().clamp(0, features.shape[1] - 1)
    points = features[found.image[rows, None, None], row[:, :, None], column[:, None]]
    embedding = found.boxes.new_zeros(len(found), features.shape[3])
    return found.with_fields(embedding=embedding.index_put_((rows,), points.float().mean((1, 2))))


def _channel_statistics(features: Tensor) -> Tensor:
    """[B, 2 F] each channel's mean and the logarithm of its standard deviation."""
    # Summing whole rows of cells first keeps the sums contiguous in memory.
    cells = features.permute(0, 2, 3, 1).float()
    mean, square = cells.mean(1).mean(1), (cells * cells).mean(1).mean(1)
    return torch.cat([mean, ((square - mean.square()).relu() + 1e-6).log() / 2], dim=1)


def _pixel_statistics(pixels: Pixels) -> np.ndarray:
    """Differences of neighbours in four directions and at three scales, and levels of light."""
    grey, values = cv2.cvtColor(pixels, cv2.COLOR_RGB2GRAY), []
    for _ in range(3):
        corner = grey[:-1, :-1]
        pairs = (corner, grey[1:, :-1]), (corner, grey[:-1, 1:]), (corner, grey[1:, 1:])
        for a, b in (*pairs, (grey[1:, :-1], grey[:-1, 1:])):
            difference = cv2.absdiff(a, b)
            values += np.log(np.ravel(cv2.meanStdDev(difference)) + 0.1).tolist()
            values.append(cv2.countNonZero(difference) / difference.size)
        grey = cv2.pyrDown(grey)
    colours = pixels[::4, ::4].reshape(-1, 3).T.copy()
    brightest, darkest = colours.max(0), colours.min(0)
    levels = np.quantile([brightest, darkest], [0.002, 0.02, 0.2, 0.5, 0.8, 0.98], axis=1)
    values += np.log1p([*levels.ravel(), (brightest - darkest).mean()]).tolist()
    return np.array([*values, *colours.mean(1) / 255], np.float32)
