"""Training augmentation. Every random choice comes from the generator that is passed in."""

import math
import os
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache
from typing import Any, NamedTuple

import cv2
import numpy as np

from yolov8_uq.data.images import Pixels
from yolov8_uq.data.letterbox import GREY
from yolov8_uq.errors import require

_MIN_SIDE_PX = 2
_MIN_VISIBLE_FRACTION = 0.1
_MAX_ASPECT = 100


@dataclass(frozen=True)
class AugmentConfig:
    mosaic: float = 1.0
    """Probability of joining four images into one."""
    mosaic_off_epochs: int = 10
    """The last epochs, which go without mosaic."""
    scale: float = 0.5
    """Zoom by a factor from 1 - scale to 1 + scale."""
    translate: float = 0.1
    """Shift by up to this fraction of the image size."""
    rotate: float = 0.0
    """Rotate by up to this many degrees."""
    flip: float = 0.5
    """Probability of swapping left and right."""
    hue: float = 0.015
    """Turn the hue by up to this fraction of the colour circle."""
    saturation: float = 0.7
    """Multiply the saturation by a factor within this of 1."""
    value: float = 0.4
    """Multiply the brightness by a factor within this of 1."""
    pixel: float = 0.01
    """Probability of each of blur, median blur, grey and CLAHE."""

    def __post_init__(self) -> None:
        for name in ("mosaic", "translate", "flip", "hue", "saturation", "value", "pixel"):
            require(0 <= getattr(self, name) <= 1, f"augment.{name} must lie between 0 and 1")
        require(0 <= self.scale < 1, "augment.scale must be at least 0 and below 1")
        require(0 <= self.rotate <= 180, "augment.rotate must lie between 0 and 180")
        require(self.mosaic_off_epochs >= 0, "augment.mosaic_off_epochs cannot be negative")


class Example(NamedTuple):
    pixels: Pixels
    boxes: np.ndarray  # [N, 4] px
    labels: np.ndarray  # [N]


def augment(
    tiles: Sequence[Example], size: int, config: AugmentConfig, rng: np.random.Generator
) -> Example:
    """One square training image from one example, or from a mosaic of four."""
    example = tiles[0] if len(tiles) == 1 else mosaic(tiles, size, rng)
    example = warp(example, _random_affine(example.pixels, size, config, rng), size)
    pixels = _pixel_transforms(example.pixels, config.pixel, rng)
    return example._replace(pixels=jitter_hsv(pixels, config, rng))


def mosaic(tiles: Sequence[Example], size: int, rng: np.random.Generator) -> Example:
    """Let four examples meet at a random point of a canvas of twice the size."""
    canvas = np.full((2 * size, 2 * size, 3), GREY, np.uint8)
    meet_x, meet_y = rng.integers(size // 2, 3 * size // 2, 2)
    boxes = []
    for quadrant, tile in enumerate(tiles):
        height, width, _ = tile.pixels.shape
        left = meet_x if quadrant % 2 else meet_x - width
        top = meet_y if quadrant // 2 else meet_y - height
        window = canvas[max(top, 0) : top + height, max(left, 0) : left + width]
        window[:] = tile.pixels[max(-top, 0) :, max(-left, 0) :][: len(window), : window.shape[1]]
        boxes.append(tile.boxes + [left, top, left, top])
    labels = np.concatenate([tile.labels for tile in tiles])
    return Example(canvas, np.concatenate(boxes).clip(0, 2 * size), labels)


def warp(example: Example, matrix: np.ndarray, size: int) -> Example:
    """Apply a 2x3 affine map, and drop the boxes that it leaves too little of."""
    linear, shift = matrix[:, :2], matrix[:, 2]
    # Boxes put a pixel's centre at +0.5, OpenCV at +0.
    for_pixels = np.column_stack([linear, shift + (linear.sum(1) - 1) / 2])
    pixels = cv2.warpAffine(example.pixels, for_pixels, (size, size), borderValue=(GREY,) * 3)

    corners = example.boxes[:, [[0, 1], [2, 1], [0, 3], [2, 3]]] @ linear.T + shift
    whole = np.concatenate([corners.min(1), corners.max(1)], axis=1)
    boxes = whole.clip(0, size)
    sides = boxes[:, 2:] - boxes[:, :2]
    keep = (
        (sides.min(1) > _MIN_SIDE_PX)
        & (sides.prod(1) > _MIN_VISIBLE_FRACTION * (whole[:, 2:] - whole[:, :2]).prod(1))
        & (sides.max(1) < _MAX_ASPECT * sides.min(1))
    )
    return Example(np.asarray(pixels), boxes[keep], example.labels[keep])


def jitter_hsv(pixels: Pixels, config: AugmentConfig, rng: np.random.Generator) -> Pixels:
    limits = np.array([config.hue, config.saturation, config.value])
    if not limits.any():
        return pixels
    hue, saturation, value = rng.uniform(-limits, limits)
    ramp = np.arange(256)
    channels = [(ramp + hue * 180) % 180, ramp * (1 + saturation), ramp * (1 + value)]
    table = np.stack(channels, axis=-1).clip(0, 255).astype(np.uint8)[None]
    hsv = cv2.LUT(cv2.cvtColor(pixels, cv2.COLOR_RGB2HSV), table)
    return np.asarray(cv2.cvtColor(hsv, cv2.COLOR_HSV2RGB))


def _random_affine(
    pixels: Pixels, size: int, config: AugmentConfig, rng: np.random.Generator
) -> np.ndarray:
    """Flip, turn and zoom about the centre, which lands near the centre of the output."""
    angle = math.radians(rng.uniform(-config.rotate, config.rotate))
    zoom = rng.uniform(1 - config.scale, 1 + config.scale)
    mirror = -1 if rng.random() < config.flip else 1
    cos, sin = zoom * math.cos(angle), zoom * math.sin(angle)
    linear = np.array([[mirror * cos, -sin], [mirror * sin, cos]])
    target = size * (0.5 + rng.uniform(-config.translate, config.translate, 2))
    centre = np.array([pixels.shape[1], pixels.shape[0]]) / 2
    return np.column_stack([linear, target - linear @ centre])


def _pixel_transforms(pixels: Pixels, p: float, rng: np.random.Generator) -> Pixels:
    for index in np.flatnonzero(rng.random(len(_PIXEL_TRANSFORMS)) < p):
        # A transform of its own for each use: albumentations keeps its random state inside.
        transform = getattr(_albumentations(), _PIXEL_TRANSFORMS[index])(p=1)
        transform.set_random_seed(int(rng.integers(2**32)))
        pixels = transform(image=pixels)["image"]
    return pixels


_PIXEL_TRANSFORMS = ("Blur", "MedianBlur", "ToGray", "CLAHE")


@cache
def _albumentations() -> Any:
    os.environ["NO_ALBUMENTATIONS_UPDATE"] = "1"  # or importing it would call PyPI
    import albumentations

    return albumentations
