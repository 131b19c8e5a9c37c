"""The producer: run every method on every condition, and store the samples."""

import json
import logging
import shutil
import timeit
from itertools import product

from tqdm import tqdm

from yolov8_uq.data.chunks import Chunks
from yolov8_uq.data.corruptions import CLEAN, Condition
from yolov8_uq.data.images import Pixels
from yolov8_uq.data.loader import in_workers
from yolov8_uq.files import write_text
from yolov8_uq.hardware import World
from yolov8_uq.predictor import Predictor
from yolov8_uq.study.store import SampleStore

log = logging.getLogger(__name__)

_TIMED_IMAGES = 8


def fill_stores(
    predictors: dict[SampleStore, Predictor],
    chunks: Chunks,
    conditions: list[Condition],
    world: World,
    workers: int,
) -> None:
    """Do whatever is missing. Each image is corrupted once per condition, for all methods."""

    def missing() -> list[tuple[Condition, int]]:
        units = product(conditions, range(len(chunks)))
        return [unit for unit in units if not all(store.has(*unit) for store in predictors)]

    def fill(condition: Condition, chunk: int, images: list[Pixels]) -> None:
        for store, predictor in predictors.items():
            if not store.has(condition, chunk):
                samples, ranked = predictor.sample_for_map(images)
                samples, ranked = chunks.renumber(samples, chunk), chunks.renumber(ranked, chunk)
                store.write(condition, chunk, samples, ranked)

    units = []
    if world.is_main:
        images = chunks[CLEAN, 0]
        fill(CLEAN, 0, images)
        for store, predictor in predictors.items():
            _record_cost(store, predictor, images[:_TIMED_IMAGES])
        if units := missing():
            _announce_size(list(predictors), chunks, units)
    units = world.gather(units)[0][world.rank :: world.size]

    total = sum(len(chunks.indices[chunk]) for _, chunk in units)
    with tqdm(
        total=total,
        desc="sampling",
        unit="image",
        disable=not (world.is_main and units),
        mininterval=2,
    ) as bar:
        for unit, images in zip(units, in_workers(chunks, units, workers), strict=True):
            fill(*unit, images)
            bar.update(len(images))
    world.barrier()


def seconds_per_image(store: SampleStore) -> float:
    """What the method's predictor took, from decoded images to detections."""
    file = store.folder / "cost.json"
    return json.loads(file.read_bytes())["seconds_per_image"] if file.exists() else float("nan")


def _record_cost(store: SampleStore, predictor: Predictor, images: list[Pixels]) -> None:
    file = store.folder / "cost.json"
    if not file.exists():
        best = min(timeit.repeat(lambda: predictor(images), number=1, repeat=3))
        cost = {"seconds_per_image": best / len(images), "device": str(predictor.device)}
        write_text(file, json.dumps(cost))


def _announce_size(
    stores: list[SampleStore], chunks: Chunks, units: list[tuple[Condition, int]]
) -> None:
    """Extrapolate from the first clean chunk. Corruption removes boxes, so this errs high."""
    needed = sum(
        store.bytes_of(CLEAN, 0) * len(chunks.indices[chunk]) / len(chunks.indices[0])
        for store, (condition, chunk) in product(stores, units)
        if not store.has(condition, chunk)
    )
    free = shutil.disk_usage(stores[0].folder).free
    level = logging.INFO if needed < free else logging.WARNING
    sizes = (tqdm.format_sizeof(size, "B") for size in (needed, free))
    log.log(level, "The remaining samples need up to about %s of disk; %s is free", *sizes)
