"""Fitting an image to the network's input without changing its aspect ratio."""

import math
from dataclasses import dataclass
from typing import Self

import cv2
import numpy as np
import torch
from torch import Tensor

from yolov8_uq.data.images import Pixels
from yolov8_uq.errors import require

GREY = 114
MAX_IMAGE_SIZE = 8192
_MULTIPLE = 32  # the coarsest stride of most detectors


@dataclass(frozen=True)
class Letterbox:
    """Where an image lies in the input. Pairs are (x, y) or (width, height), in px."""

    original: tuple[int, int]
    resized: tuple[int, int]
    padded: tuple[int, int]

    @classmethod
    def fit(cls, original: tuple[int, int], size: int, square: bool = False) -> Self:
        """Scale the longer side to `size`; pad to a square, or else as little as possible."""
        gain = size / max(original)
        width, height = (max(1, round(side * gain)) for side in original)
        padded = (size, size) if square else (padded_size(width), padded_size(height))
        return cls(original, (width, height), padded)

    @property
    def offset(self) -> tuple[int, int]:
        return (self.padded[0] - self.resized[0]) // 2, (self.padded[1] - self.resized[1]) // 2

    @property
    def gain(self) -> tuple[float, float]:
        return self.resized[0] / self.original[0], self.resized[1] / self.original[1]

    def resize(self, pixels: Pixels) -> Pixels:
        if self.resized == (pixels.shape[1], pixels.shape[0]):
            return pixels
        return np.asarray(cv2.resize(pixels, self.resized, interpolation=cv2.INTER_LINEAR))

    def apply(self, pixels: Pixels) -> Pixels:
        (left, top), (width, height) = self.offset, self.resized
        canvas = np.full((self.padded[1], self.padded[0], 3), GREY, np.uint8)
        canvas[top : top + height, left : left + width] = self.resize(pixels)
        return canvas


def check_image_size(size: int) -> None:
    require(
        2 * _MULTIPLE <= size <= MAX_IMAGE_SIZE and size % _MULTIPLE == 0,
        f"image_size must be a multiple of 32 from 64 to {MAX_IMAGE_SIZE}, not {size}",
    )


def padded_size(size: int) -> int:
    """The next size that every stride divides."""
    return math.ceil(size / _MULTIPLE) * _MULTIPLE


def network_input(pixels: Tensor, dtype: torch.dtype = torch.float32) -> Tensor:
    """Bytes [B, H, W, 3] to values from 0 to 1, [B, 3, H, W], still laid out channels last."""
    return pixels.permute(0, 3, 1, 2).to(dtype).div_(255)
