"""Where the detections on a labelled data set come from: a predictor, or COCO results files."""

import json
import logging
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import torch
from tqdm import tqdm

from yolov8_uq.calibration.images import WEAK_SCORE
from yolov8_uq.data.chunks import Chunk, Chunks
from yolov8_uq.data.corruptions import corrupted_size
from yolov8_uq.data.dataset import Dataset
from yolov8_uq.data.formats import load_dataset
from yolov8_uq.data.letterbox import Letterbox
from yolov8_uq.errors import InputError, require
from yolov8_uq.files import file_digest
from yolov8_uq.hardware import in_threads
from yolov8_uq.inference import InferenceConfig
from yolov8_uq.predictor import PipelineConfig, Predictor, Sampled
from yolov8_uq.settings import part_of, several
from yolov8_uq.structures import Boxes, Context, Detections, Samples
from yolov8_uq.uncertainty.fusion import fuse_by_label
from yolov8_uq.uncertainty.methods import MethodConfig
from yolov8_uq.uncertainty.samplers.appearance import appearance

log = logging.getLogger(__name__)


class ResultsFiles:
    """Stands in for a predictor. Each file is one sample, and its boxes are taken as they are."""

    image_size, dtype, aleatoric_source = 640, torch.float32, "none"

    def __init__(self, config: "SourceConfig", whole: Dataset, subset: Sequence[int]) -> None:
        files, settings = several(config.detections), part_of(config, InferenceConfig)
        self.dataset, self.classes = whole.select(subset) if subset else whole, whole.classes
        self.samples, self.count = Samples.join([_read(file, whole) for file in files]), len(files)
        self.digests = list(map(file_digest, files))
        require(len(set(self.digests)) == len(files), "a detections file is given twice")
        self.identity = {"sampler": f"{len(files)} results files"} | settings.fusion_identity()
        self.config, self.calibration = settings.with_calibration(config.calibration, self.identity)
        rows = self.samples.image.argsort(stable=True)
        by_image = rows.split(self.samples.image.bincount(minlength=len(whole)).tolist())
        self._rows = [by_image[index] for index in subset or range(len(whole))]
        log.info("Using %d sample%s of each image", len(files), "s" * (len(files) > 1))

    def prepare_chunk(self, chunk: Chunk) -> Chunk:
        return chunk

    def sample_chunk(
        self, chunk: Chunk, map_boxes: int | None = None, context: bool = False
    ) -> Sampled:
        config, indices = self.config, sorted(chunk.indices)
        rows = [self._rows[index] for index in indices]
        image = torch.tensor(indices).repeat_interleave(torch.tensor(list(map(len, rows))))
        samples = replace(self.samples[torch.cat(rows)], image=image)
        ranked = samples if map_boxes else samples[:0]
        return Sampled(
            samples[samples.scores > config.sample_threshold(self.calibration)],
            fuse_by_label(ranked, config.fusion, config.max_boxes, config.nms_iou),
            self._context(chunk, samples) if context else None,
        )

    def _context(self, chunk: Chunk, samples: Samples) -> Context:
        fits = (Letterbox.fit(size, self.image_size) for size in chunk.sizes)
        images = in_threads(Letterbox.apply, fits, in_threads(self.dataset.image, chunk.indices))
        weak = self.config.fuse_weak(samples[samples.scores > WEAK_SCORE])
        return Context(appearance({}, images).renumbered(torch.tensor(chunk.indices)), weak)


Source = Predictor | ResultsFiles


def chunks_for(source: Source, dataset: Dataset) -> Chunks:
    """Equal for sources that need the same pixels. Results files need none."""
    side, _ = corrupted_size((int(dataset.sizes.max()),) * 2, source.image_size)
    return Chunks(dataset, side if isinstance(source, Predictor) else None)


@dataclass(frozen=True, kw_only=True)
class SourceConfig(PipelineConfig):
    """The settings of the commands that detect on a labelled data set."""

    data: Path
    """A data.yaml, a COCO JSON file, or the root folder of a COCO, YOLO or VOC data set."""
    split: str = "val"
    """Which part of the data set to use."""
    detections: tuple[Path, ...] | Path = ()
    """COCO results files of any detector, in the place of weights. Several make an ensemble."""
    unknown_classes: tuple[str, ...] | str = ()
    """Classes of the data set that the detector was not taught. It is not expected to find them."""

    def dataset(self) -> Dataset:
        return load_dataset(self.data, self.split, self.white_level)

    def source(self, dataset: Dataset, subset: Sequence[int] = ()) -> Source:
        """For the images `subset` of `dataset`, by default all."""
        if not self.detections:
            return self.predictor()
        require(
            part_of(self, MethodConfig) == MethodConfig(calibration=self.calibration),
            "detections takes the place of a network; leave out weights, dropout, samples and tta",
        )
        return ResultsFiles(self, dataset, subset)


def detect_all(
    source: Source,
    dataset: Dataset,
    workers: int,
    map_boxes: int | None = None,
    context: bool = False,
) -> tuple[Detections, Boxes, Context | None]:
    """The raw detections on a whole data set, and the rest of `Sampled` where it is asked for."""
    chunks, found, ranked, contexts = chunks_for(source, dataset), [], [], []
    for chunk in tqdm(chunks.load(workers=workers), "detecting", len(chunks), disable=None):
        sampled = source.sample_chunk(chunk, map_boxes, context)
        found.append(source.config.fuse(sampled.samples))
        ranked.append(sampled.ranked)
        if sampled.context:
            contexts.append(sampled.context)
    merged = Context.merge(contexts) if context else None
    return Detections.merge(found), Boxes.merge(ranked), merged


def _read(file: Path, dataset: Dataset) -> Samples:
    require(file.is_file(), f"{file}: no such detections file")
    images = {_key(id): index for index, id in enumerate(dataset.ids.tolist())}
    labels = {_key(id): label for label, id in enumerate(dataset.category_ids)}
    require(len(images) == len(dataset), f"{dataset.source}: its images have no unique ids")
    rows, record = [], None
    try:
        records = json.loads(file.read_bytes())
        require(isinstance(records, list), "must be a JSON list of detections")
        for record in records:
            image = images.get(_key(record["image_id"]))
            label = labels.get(_key(record["category_id"]))
            if image is None or label is None:
                name = "image_id" if image is None else "category_id"
                raise InputError(f"{name} {record[name]!r} is not in {dataset.source}")
            x, y, width, height = map(float, record["bbox"])
            rows.append((image, label, float(record["score"]), x, y, x + width, y + height))
    except InputError as error:
        raise InputError(f"{file}: {error}") from None
    except (KeyError, TypeError, ValueError) as error:
        where = f"not valid JSON ({error})" if record is None else f"cannot read {record!s:.160}"
        raise InputError(
            f"{file}: {where}; each detection needs image_id, category_id, bbox and score"
        ) from None
    table = torch.tensor(rows, dtype=torch.float64).view(-1, 7)
    scores, boxes = table[:, 2].float(), table[:, 3:].float()
    valid = table.isfinite().all(1) & (scores >= 0) & (scores <= 1)
    valid &= (boxes[:, 2:] >= boxes[:, :2]).all(1)
    if not valid.all():
        row = valid.int().argmin()
        raise InputError(
            f"{file}: {records[row]!s:.160} needs a score from 0 to 1, and a finite bbox of x, y, "
            "width and height"
        )
    owners, classes = table[:, :2].long().T.contiguous()
    return Samples(image=owners, boxes=boxes, labels=classes, scores=scores, sample=owners * 0)


def _key(id: Any) -> str:
    """27, 27.0 and the file name 000027 are one id."""
    return str(id).removesuffix(".0").lstrip("0")
