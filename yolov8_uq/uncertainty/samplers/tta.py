"""Test-time augmentation: mirrored and rescaled views, for any checkpoint and with no training."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import product

import torch.nn.functional as F
from torch import Tensor

from yolov8_uq.data.letterbox import GREY, padded_size
from yolov8_uq.errors import require
from yolov8_uq.model.detector import Detector
from yolov8_uq.seeding import derive_seed
from yolov8_uq.structures import Samples
from yolov8_uq.tuning import upload
from yolov8_uq.uncertainty.samplers.base import Sampler, as_sampler
from yolov8_uq.uncertainty.samplers.selection import run_passes


@dataclass(frozen=True)
class TTAConfig:
    flip: bool = False
    """Also look at each image mirrored."""
    scales: tuple[float, ...] = (1.0,)
    """Look at each image at these multiples of its size."""


class TTA(Sampler):
    """The samples of `source` for each scale, and with `flip` for each scale's mirror image."""

    def __init__(
        self,
        source: Detector | Sampler,
        flip: bool = True,
        scales: Sequence[float] = (0.8, 1, 1.25),
    ) -> None:
        require(
            len(set(scales)) == len(scales) > 0 and all(0.25 <= scale <= 4 for scale in scales),
            f"tta.scales must be different numbers from 0.25 to 4, not {scales}",
        )
        inner = as_sampler(source)
        views = list(product(map(float, scales), (False, True) if flip else (False,)))
        super().__init__(inner.spec, inner.count * len(views), f"{inner.identity} at {views}")
        self.inner, self.views = inner, views

    def forward(self, images: Tensor, min_score: float, seeds: Sequence[int]) -> Samples:
        def run(index: int) -> Samples:
            scale, mirrored = self.views[index]
            view, gain = _rescale(images.flip(-1) if mirrored else images, scale)
            part = self.inner(view, min_score, [derive_seed(seed, index) for seed in seeds])
            back = 1 / upload(gain * 2, images.device, part.boxes.dtype)
            part = part.moved(back, part.boxes.new_zeros(()))
            return part.mirrored(images.shape[-1]) if mirrored else part

        return Samples.join(run_passes(run, range(len(self.views)), images.device))


def _rescale(images: Tensor, scale: float) -> tuple[Tensor, tuple[float, float]]:
    """The images resized, and padded at the right and bottom, with the exact gain in x and y."""
    if scale == 1:
        return images, (1, 1)
    old_height, old_width = images.shape[-2:]
    height, width = round(old_height * scale), round(old_width * scale)
    view = F.interpolate(images, (height, width), mode="bilinear")
    padding = (0, padded_size(width) - width, 0, padded_size(height) - height)
    return F.pad(view, padding, value=GREY / 255), (width / old_width, height / old_height)
