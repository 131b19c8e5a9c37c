"""Images in, detections with uncertainty out."""

import copy
import zlib
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import islice
from os import PathLike
from pathlib import Path
from typing import Any, Literal

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from yolov8_uq.calibration import Calibration
from yolov8_uq.data.images import ImageSource, Pixels, read_image
from yolov8_uq.data.letterbox import Letterbox, check_image_size, network_input
from yolov8_uq.errors import require
from yolov8_uq.hardware import Precision, resolve_device, resolve_dtype
from yolov8_uq.model.blocks import cast_convolutions
from yolov8_uq.model.detector import Detector
from yolov8_uq.ops.boxes import area, clip
from yolov8_uq.ops.groups import sort_within
from yolov8_uq.process import exact_float32, reusing_freed_memory
from yolov8_uq.seeding import derive_seed
from yolov8_uq.settings import part_of
from yolov8_uq.structures import Boxes, Detections, Samples
from yolov8_uq.uncertainty.fusion import FusionConfig, fuse, fuse_by_label
from yolov8_uq.uncertainty.methods import MethodConfig, build_sampler
from yolov8_uq.uncertainty.rules import RULES
from yolov8_uq.uncertainty.samplers import Sampler, as_sampler
from yolov8_uq.uncertainty.suppression import suppress

MAP_CONFIDENCE = 0.001
_BATCH_PIXELS = {"cpu": 4 * 640**2, "cuda": 32 * 640**2}
_WINDOW_PIXELS = 2**25  # read ahead, to find images of equal shape


@dataclass(frozen=True, kw_only=True)
class InferenceConfig:
    confidence: float = 0.25
    """Report detections that score above this."""
    nms_iou: float = 0.7
    """Within a sample, a box suppresses weaker ones of its class that it overlaps by more."""
    max_boxes: int = 300
    """The most boxes of one sample, and the most detections of one image."""
    image_size: int | None = None
    """The longer side in px; by default what the model was trained at."""
    padding: Literal["least", "square"] = "least"
    """Pad each image to the next multiple of 32, or to a square."""
    batch_size: int | None = None
    """Images per pass; by default what suits the device. Results do not depend on it."""
    precision: Precision = "float32"
    """The network's number type. Everything after the network is float32."""
    seed: int = 0
    """With an image's pixels, decides its dropout masks."""
    fusion: FusionConfig = FusionConfig()

    def __post_init__(self) -> None:
        require(0 <= self.confidence < 1, f"confidence must lie from 0 to 1: {self.confidence}")
        require(0 < self.nms_iou <= 1, "nms_iou must be above 0 and at most 1")
        require(self.max_boxes >= 1, "max_boxes must be at least 1")
        require(self.batch_size is None or self.batch_size >= 1, "batch_size must be at least 1")
        require(self.padding in ("least", "square"), "padding must be least or square")
        if self.image_size is not None:
            check_image_size(self.image_size)

    def fusion_confidence(self, calibration: Calibration | None) -> float:
        """A calibration needs the weaker boxes that it was fitted beside, whatever is reported."""
        return calibration.confidence if calibration else self.confidence

    def fuse(self, samples: Samples, calibration: Calibration | None = None) -> Detections:
        """The raw detections: those to report, or those that `calibration` is to be applied to."""
        return fuse(samples, self.fusion, self.fusion_confidence(calibration), self.max_boxes)


class Predictor:
    """Runs a model or a sampler on images. Other keywords are fields of `InferenceConfig`.

    An image's result does not depend on its place in the list or on the other images.
    """

    def __init__(
        self,
        source: Detector | Sampler,
        config: InferenceConfig | None = None,
        *,
        calibration: Calibration | str | PathLike[str] | None = None,
        device: str | torch.device = "auto",
        **settings: Any,
    ) -> None:
        self.config = replace(config or InferenceConfig(), **settings)
        self.device = resolve_device(device)
        self.dtype = resolve_dtype(self.config.precision, self.device)
        sampler = copy.deepcopy(source) if isinstance(source, Sampler) else as_sampler(source)
        self.sampler = cast_convolutions(sampler.to(self.device), self.dtype)
        self.classes = sampler.spec.classes
        self.image_size = self.config.image_size or sampler.spec.image_size
        fitting = max(1, _BATCH_PIXELS[self.device.type] // self.image_size**2)
        self.batch_size = self.config.batch_size or fitting
        if isinstance(calibration, str | PathLike):
            calibration = Calibration.load(Path(calibration))
        self.calibration = calibration
        if calibration:
            calibration.check(self.identity, self.config.confidence)

    @property
    def identity(self) -> dict[str, Any]:
        """What decides the detections, apart from the confidence threshold, seed and precision."""
        config = self.config
        settings = {
            "nms_iou": config.nms_iou,
            "max_boxes": config.max_boxes,
            "padding": config.padding,
        }
        fusion = {f"fusion.{name}": value for name, value in vars(config.fusion).items()}
        return {"sampler": self.sampler.identity, "image_size": self.image_size} | settings | fusion

    @property
    def fusion_confidence(self) -> float:
        return self.config.fusion_confidence(self.calibration)

    def __call__(self, images: Iterable[ImageSource] | ImageSource) -> list[Detections]:
        """One `Detections` per image, in order, on the CPU."""
        return list(self.stream(images))

    def stream(self, images: Iterable[ImageSource] | ImageSource) -> Iterator[Detections]:
        """Like calling the predictor, but holds only a few images at a time."""
        one_array = isinstance(images, np.ndarray) and images.ndim < 4
        one = one_array or isinstance(images, str | PathLike | Image.Image)
        sources: Any = [images] if one else images
        pixels, first = map(read_image, sources), 0
        while window := _take(pixels):
            found = self.config.fuse(self.sample(window), self.calibration).to("cpu")
            if self.calibration:
                sizes = self._sizes(window).cpu()
                found = self.calibration.apply(found, sizes, self.config.confidence)
                found = found[sort_within(found.image, found.scores)]
            found = replace(found, image=found.image + first)
            yield from (found[rows] for rows in found.image_slices(first, first + len(window)))
            first += len(window)
            del window  # before the next is read

    @torch.no_grad()
    @reusing_freed_memory()
    @exact_float32()
    def sample(self, images: Sequence[Pixels]) -> Samples:
        """Each sample's boxes after NMS, in the images' own pixels."""
        threshold = self.config.fusion.sample_threshold(self.fusion_confidence)
        sizes = self._sizes(images)
        parts = [self._suppress(c, threshold, sizes) for c in self._candidates(images, threshold)]
        return Samples.merge(parts)

    @torch.no_grad()
    @reusing_freed_memory()
    @exact_float32()
    def sample_for_map(self, images: Sequence[Pixels]) -> tuple[Samples, Boxes]:
        """`sample`, and from the same passes the fused low-scoring boxes that mAP is taken on."""
        threshold = self.config.fusion.sample_threshold(self.fusion_confidence)
        sizes, samples, ranked = self._sizes(images), [], []
        for candidates in self._candidates(images, min(threshold, MAP_CONFIDENCE)):
            samples.append(self._suppress(candidates, threshold, sizes))
            every_label = self._suppress(candidates, MAP_CONFIDENCE, sizes, multi_label=True)
            ranked.append(fuse_by_label(every_label, self.config.fusion, self.config.max_boxes))
        return Samples.merge(samples), Boxes.merge(ranked)

    def _candidates(self, images: Sequence[Pixels], min_score: float) -> Iterator[Samples]:
        """The sampler's output, batch by batch. Only images of one padded shape share a batch."""
        square = self.config.padding == "square"
        fits = [Letterbox.fit((x.shape[1], x.shape[0]), self.image_size, square) for x in images]
        by_shape = defaultdict(list)
        for index, fit in enumerate(fits):
            by_shape[fit.padded].append(index)
        for waiting in map(iter, by_shape.values()):
            while batch := list(islice(waiting, self.batch_size)):
                pixels = np.stack([fits[index].apply(images[index]) for index in batch])
                seeds = [derive_seed(self.config.seed, zlib.crc32(x)) for x in pixels]
                inputs = network_input(torch.from_numpy(pixels).to(self.device), self.dtype)
                found = self.sampler(inputs, min_score, seeds)
                yield _to_original(found, batch, [fits[index] for index in batch])

    def _suppress(
        self, candidates: Samples, min_score: float, sizes: Tensor, multi_label: bool = False
    ) -> Samples:
        config, merge = self.config, RULES[self.config.fusion.rule].merge
        kept = suppress(candidates, min_score, config.nms_iou, config.max_boxes, multi_label, merge)
        boxes = clip(kept.boxes, sizes[kept.image])
        return replace(kept, boxes=boxes)[area(boxes) > 0]  # A box in the padding shows nothing.

    def _sizes(self, images: Sequence[Pixels]) -> Tensor:
        sizes = [(x.shape[1], x.shape[0]) for x in images]
        return torch.tensor(sizes, dtype=torch.float32, device=self.device)


@dataclass(frozen=True, kw_only=True)
class PipelineConfig(InferenceConfig, MethodConfig):
    """The settings that every command with a predictor has."""

    device: str = "auto"
    """auto, cpu, cuda or cuda:N."""

    def predictor(self) -> Predictor:
        config = part_of(self, InferenceConfig)
        return Predictor(
            build_sampler(self), config, calibration=self.calibration, device=self.device
        )


def _take(images: Iterator[Pixels]) -> list[Pixels]:
    window, pixels = [], 0
    for image in images:
        window.append(image)
        pixels += max(image.shape[0] * image.shape[1], 640**2)
        if pixels >= _WINDOW_PIXELS:
            break
    return window


def _to_original(found: Samples, indices: list[int], fits: list[Letterbox]) -> Samples:
    offset = found.boxes.new_tensor([fit.offset * 2 for fit in fits])[found.image]
    gain = found.boxes.new_tensor([fit.gain * 2 for fit in fits])[found.image]
    return replace(
        found.moved(1 / gain, -offset / gain), image=found.image.new_tensor(indices)[found.image]
    )
