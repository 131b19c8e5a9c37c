"""Images in, detections with uncertainty out."""

import copy
import logging
import zlib
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from itertools import islice
from os import PathLike
from typing import Any, NamedTuple

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from yolov8_uq.calibration import Calibration
from yolov8_uq.calibration.images import WEAK_SCORE
from yolov8_uq.data.chunks import Chunk
from yolov8_uq.data.images import ImageSource, Pixels, read_image
from yolov8_uq.data.letterbox import Letterbox, network_input
from yolov8_uq.hardware import available_cores, in_threads, resolve_device, resolve_dtype
from yolov8_uq.inference import InferenceConfig
from yolov8_uq.model.blocks import cast_convolutions
from yolov8_uq.model.detector import Detector
from yolov8_uq.ops.boxes import area, clip
from yolov8_uq.ops.groups import sort_within
from yolov8_uq.process import exact_float32, reusing_freed_memory
from yolov8_uq.seeding import derive_seed
from yolov8_uq.settings import part_of
from yolov8_uq.structures import Appearance, Boxes, Context, Detections, Samples
from yolov8_uq.tuning import tuning, upload
from yolov8_uq.uncertainty.fusion import BoxesT, fuse_by_label
from yolov8_uq.uncertainty.methods import MethodConfig, build_sampler
from yolov8_uq.uncertainty.rules import RULES
from yolov8_uq.uncertainty.samplers import Sampler, as_sampler
from yolov8_uq.uncertainty.samplers.appearance import appearance, recording, with_embedding
from yolov8_uq.uncertainty.suppression import suppress

log = logging.getLogger(__name__)

MAP_CONFIDENCE = 0.001
_WINDOW_PIXELS = 2**25  # of a list are read ahead, to find images of equal shape


class Prepared(NamedTuple):
    """An image that is ready for the network."""

    pixels: Pixels
    fit: Letterbox
    letterboxed: Pixels
    seed: int


Input = ImageSource | Prepared


class Sampled(NamedTuple):
    """What the passes over some images leave."""

    samples: Samples
    """Each sample's boxes after NMS, in the images' own pixels."""
    ranked: Boxes
    """The fused boxes, with low scores too, on which mAP is taken. Empty unless asked for."""
    context: Context | None = None

    def renumbered(self, numbers: Tensor) -> "Sampled":
        context = self.context and Context._make(rows.renumbered(numbers) for rows in self.context)
        return Sampled(self.samples.renumbered(numbers), self.ranked.renumbered(numbers), context)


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
        fitting = min(max(1, tuning(self.device).batch_pixels // self.image_size**2), 64)
        self.batch_size = self.config.batch_size or fitting
        self.config, self.calibration = self.config.with_calibration(calibration, self.identity)
        self.sampler.focus(self.config.sample_threshold(self.calibration), self.config.nms_iou)

    @property
    def identity(self) -> dict[str, Any]:
        """What a calibration is valid for."""
        own = {"sampler": self.sampler.identity, "image_size": self.image_size}
        return own | {"padding": self.config.padding} | self.config.fusion_identity()

    def __call__(self, images: Iterable[Input] | Input) -> list[Detections]:
        """One `Detections` per image, in order, on the CPU."""
        return list(self.stream(images))

    def stream(self, images: Iterable[Input] | Input) -> Iterator[Detections]:
        """Like calling the predictor, but holds only a few images at a time.

        A list is read ahead. From any other iterable, such as a camera's frames, no more than one
        batch is taken before its results are given.
        """
        one_array = isinstance(images, np.ndarray) and images.ndim < 4
        one = one_array or isinstance(images, str | PathLike | Image.Image | Prepared)
        sources: Any = [images] if one else images
        first = 0
        for window in self._windows(sources):
            yield from self._detect(window, first)
            first += len(window)

    def prepare(self, image: Input, size: tuple[int, int] | None = None) -> Prepared:
        """Decode and letterbox an image, in any thread. `size` is its own, if it was shrunk."""
        if isinstance(image, Prepared):
            return image
        pixels = read_image(image, self.config.white_level)
        size = size or (pixels.shape[1], pixels.shape[0])
        fit = Letterbox.fit(size, self.image_size, self.config.padding == "square")
        letterboxed = fit.apply(pixels)
        seed = derive_seed(self.config.seed, zlib.crc32(letterboxed.data))
        return Prepared(pixels, fit, letterboxed, seed)

    @torch.no_grad()
    @reusing_freed_memory()
    @exact_float32()
    def sample(
        self, images: Sequence[Input], map_boxes: int | None = None, context: bool = False
    ) -> Sampled:
        """Run the sampler. `map_boxes` asks for up to that many ranked boxes of each image."""
        config, prepared = self.config, list(map(self.prepare, images))
        threshold = config.sample_threshold(self.calibration)
        lowest = min(threshold, MAP_CONFIDENCE if map_boxes else 1, WEAK_SCORE if context else 1)
        sizes, samples, ranked, weak = upload(_sizes(prepared), self.device), [], [], []
        looks: list[Appearance] = []
        for found in self._candidates(prepared, lowest, looks if context else None):
            samples.append(self._suppress(found, threshold, sizes, config.max_boxes))
            if map_boxes:
                cap = config.max_boxes or map_boxes
                every_label = self._suppress(found, MAP_CONFIDENCE, sizes, cap, True)
                ranked.append(fuse_by_label(every_label, config.fusion, cap, config.nms_iou))
            if context:
                kept = suppress(replace(found, optional={}), WEAK_SCORE, config.nms_iou, None, True)
                weak.append(config.fuse_weak(_clipped(kept, sizes)))
        return Sampled(
            Samples.merge(samples) if len(samples) > 1 else samples[0],  # NMS sorts each part.
            Boxes.merge(ranked) if ranked else samples[0].bare()[:0],
            Context(Appearance.merge(looks), Boxes.merge(weak).to("cpu")) if context else None,
        )

    def prepare_chunk(self, chunk: Chunk) -> Chunk:
        return chunk._replace(images=in_threads(self.prepare, chunk.images, chunk.sizes))

    def sample_chunk(
        self, chunk: Chunk, map_boxes: int | None = None, context: bool = False
    ) -> Sampled:
        """`sample` for a part of a data set: on the CPU, and under the data set's image numbers."""
        ready = all(isinstance(image, Prepared) for image in chunk.images)
        images = (chunk if ready else self.prepare_chunk(chunk)).images
        sampled = self.sample(images, map_boxes, context)
        return sampled.renumbered(torch.tensor(chunk.indices, device="cpu"))

    def _detect(self, images: Sequence[Prepared], first: int) -> Sequence[Detections]:
        """One result for each image, numbered from `first`."""
        sampled = self.sample(images, context=needs_context(self.calibration))
        raw = self.config.fuse(sampled.samples, self.calibration).to("cpu")
        if self.calibration is None:
            return _split(replace(raw, classes=self.classes), first, len(images))
        result = self.config.calibrate(raw, self.calibration, _sizes(images), sampled.context)
        found = result.found[sort_within(result.found.image, result.found.scores)]
        each = _split(replace(found, classes=self.classes), first, len(images))
        if result.images is None or result.possibly_missed is None:
            return each
        columns = {n: v.tolist() for n, v in result.images.tensors().items() if n != "image"}
        columns["possibly_missed"] = _split(result.possibly_missed, first, len(images))
        return [replace(own, **{n: v[i] for n, v in columns.items()}) for i, own in enumerate(each)]

    def _windows(self, images: Iterable[Input]) -> Iterator[list[Prepared]]:
        """Groups of images to detect on. Threads prepare a list's next group in the meantime."""

        def prepare(image: Input) -> Prepared:
            prepared = self.prepare(image)
            return prepared._replace(pixels=prepared.letterboxed)  # The original may be huge.

        waiting = iter(images)
        if not isinstance(images, Sequence) or len(images) == 1:
            while window := list(map(prepare, islice(waiting, self.batch_size))):
                yield window
            return
        size = max(self.batch_size, _WINDOW_PIXELS // max(self.image_size, 640) ** 2)
        with ThreadPoolExecutor(min(available_cores(), 8)) as pool:
            ahead = pool.map(prepare, islice(waiting, size))
            while window := list(ahead):
                ahead = pool.map(prepare, islice(waiting, size))
                yield window

    def _candidates(
        self, images: Sequence[Prepared], min_score: float, looks: list[Appearance] | None
    ) -> Iterator[Samples]:
        """The sampler's output, in parts. With `looks`, each batch's appearance is added to it."""
        parts = []
        for indices in self._batches(images):
            batch = [images[index] for index in indices]
            pixels = [image.letterboxed for image in batch]
            inputs = network_input(upload(np.stack(pixels), self.device), self.dtype)
            with recording(None if looks is None else self.sampler, inputs) as maps:
                found = self.sampler(inputs, min_score, [image.seed for image in batch])
            if looks is not None:
                numbers = torch.tensor(indices, device="cpu")
                looks.append(appearance(maps, pixels).renumbered(numbers))
                found = with_embedding(found, maps, self.config.sample_threshold(self.calibration))
            parts.append(_to_original(found, indices, [image.fit for image in batch]))
            if sum(map(len, parts)) > tuning(self.device).candidates:
                yield Samples.cat(parts)
                parts = []
        if parts:
            yield Samples.cat(parts)

    def _batches(self, images: Sequence[Prepared]) -> Iterator[list[int]]:
        """Only images of one padded shape share a batch."""
        by_shape = defaultdict(list)
        for index, image in enumerate(images):
            by_shape[image.fit.padded].append(index)
        for waiting in map(iter, by_shape.values()):
            while indices := list(islice(waiting, self.batch_size)):
                yield indices

    def _suppress(
        self,
        candidates: Samples,
        min_score: float,
        sizes: Tensor,
        max_boxes: int | None,
        multi_label: bool = False,
    ) -> Samples:
        merge = RULES[self.config.fusion.rule].merge
        kept = suppress(candidates, min_score, self.config.nms_iou, max_boxes, multi_label, merge)
        return _clipped(kept, sizes)


@dataclass(frozen=True, kw_only=True)
class PipelineConfig(InferenceConfig, MethodConfig):
    """The settings that every command with a predictor has."""

    device: str = "auto"
    """auto, cpu, cuda or cuda:N."""

    def predictor(self) -> Predictor:
        config = part_of(self, InferenceConfig)
        sampler = build_sampler(self)
        log.info("Using %d sample%s of each image", sampler.draws, "s" * (sampler.draws > 1))
        return Predictor(sampler, config, calibration=self.calibration, device=self.device)


def needs_context(calibration: Calibration | None) -> bool:
    return bool(calibration and calibration.image_model)


def _split(rows: BoxesT, first: int, images: int) -> list[BoxesT]:
    return list(replace(rows, image=rows.image + first).by_image(first, first + images))


def _clipped(kept: Samples, sizes: Tensor) -> Samples:
    boxes = clip(kept.boxes, sizes[kept.image])
    return replace(kept, boxes=boxes)[area(boxes) > 0]  # A box in the padding shows nothing.


def _sizes(images: Sequence[Prepared]) -> Tensor:
    return torch.tensor([image.fit.original for image in images], dtype=torch.float32, device="cpu")


def _to_original(found: Samples, indices: list[int], fits: list[Letterbox]) -> Samples:
    device, table = found.image.device, [(fit.offset * 2, fit.gain * 2) for fit in fits]
    offset, gain = upload(table, device, found.boxes.dtype)[found.image].unbind(1)
    image = upload(indices, device)[found.image]
    return replace(found.moved(1 / gain, -offset / gain), image=image)
