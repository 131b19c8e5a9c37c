"""The producer: run every method on every condition, and store the samples."""

import json
import logging
import shutil
import timeit
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from importlib import metadata
from itertools import count, product
from pathlib import Path
from typing import Any

import torch
from tqdm import tqdm

from yolov8_uq.data.chunks import Chunk, Chunks, one_ahead
from yolov8_uq.data.corruptions import CLEAN, Condition
from yolov8_uq.data.images import Pixels
from yolov8_uq.files import write_text
from yolov8_uq.hardware import World
from yolov8_uq.metrics.coco_map import Caps
from yolov8_uq.ops.overlaps import overlaps_between
from yolov8_uq.predictor import Predictor, needs_context
from yolov8_uq.structures import Boxes
from yolov8_uq.study.sources import Source
from yolov8_uq.study.store import SampleStore
from yolov8_uq.uncertainty.samplers import ExternalDetector

log = logging.getLogger(__name__)

_TIMED_IMAGES = 8
_CHECKED_IMAGES = 2  # of each stored condition
_MOST_EDITS = 100
Unit = tuple[Condition, int]
"""A condition and the number of a chunk."""
Job = tuple[SampleStore, Unit, Chunk]


def store_identity(name: str, source: Source, chunks: Chunks, digests: list[str]) -> dict[str, Any]:
    """All that decides the samples. Labels do not, so correcting them costs no network pass."""
    config, dataset = source.config, chunks.dataset
    identity = source.identity | {
        "confidence": config.fusion_confidence(source.calibration),
        "max_boxes": config.max_boxes or _map_boxes(chunks),
        "images": digests,
        "names": [dataset.name(index) for index in range(len(dataset))],
    }
    identity |= {"white_level": dataset.white_level} if dataset.white_level else {}
    identity |= {"context": True} if needs_context(source.calibration) else {}
    if not isinstance(source, Predictor):
        return identity | {"files": source.digests, "ids": [dataset.category_ids, *dataset.ids]}
    if any(isinstance(module, ExternalDetector) for module in source.sampler.modules()):
        identity["method"] = name  # Two functions can have one name.
    if chunks.image_size != dataset.sizes.max():
        identity["corrupted_at"] = chunks.image_size
    version = metadata.version("imagecorruptions-imaug")
    return identity | {"seed": config.seed, "dtype": str(source.dtype), "corruptions": version}


def choose_store(
    identity: dict[str, Any], source: Source, chunks: Chunks, conditions: list[Condition], out: Path
) -> SampleStore:
    """The store of `identity` whose samples `source` still gives, or else an empty one.

    An edit to the code changes no identity, so a few stored images are sampled again. A store that
    fails this check is left as it is, and is found again if the edit is undone.
    """

    def store(edit: int) -> SampleStore:
        own = identity | ({"edit": edit} if edit else {})
        return SampleStore.named_after(own, out, len(chunks))

    used = [own for own in map(store, range(_MOST_EDITS)) if own.has(CLEAN, 0)]
    for own in reversed(used):
        if all(_is_current(own, source, chunks, condition) for condition in conditions):
            return own
    if used:
        log.warning(
            "The code now gives other samples than %s holds; sampling again", used[-1].folder
        )
    return next(own for own in map(store, count()) if own not in used)


def _is_current(store: SampleStore, source: Source, chunks: Chunks, condition: Condition) -> bool:
    chunk = next((number for number in range(len(chunks)) if store.has(condition, number)), None)
    if chunk is None:
        return True
    stored = store.samples_of(condition, chunk), store.ranked_of(condition, chunk)
    images = torch.from_numpy(chunks.indices[chunk])
    boxes = stored[0].image.bincount(minlength=len(chunks.dataset))[images]
    images = images[boxes.argsort(descending=True, stable=True)[:_CHECKED_IMAGES]]
    again = chunks.read(condition, images.tolist())
    fresh = source.sample_chunk(again, _map_boxes(chunks), needs_context(source.calibration))
    exact = source.dtype == torch.float32
    return all(
        _agree(old[torch.isin(old.image, images)], new, *((1e-3, 0.02) if exact else (0.1, 0.2)))
        for old, new in zip(stored, (fresh.samples, fresh.ranked), strict=True)
    )


def _agree(old: Boxes, new: Boxes, tolerance: float, strays: float) -> bool:
    """Equal up to rounding, which may also take a fraction of the rows across a threshold."""
    if len(old) and len(new) and not new.tensors().keys() <= old.tensors().keys():
        return False
    found_old, found_new = (torch.zeros(len(rows), dtype=torch.bool) for rows in (old, new))
    old_group, new_group = (rows.image << 20 | rows.labels for rows in (old, new))
    for i, j, _ in overlaps_between(old.boxes, new.boxes, old_group, new_group, 0.9):
        close, before = torch.ones_like(i, dtype=torch.bool), old.tensors()
        for name, values in new.tensors().items():
            a, b = before[name][i, ..., None].flatten(1), values[j, ..., None].flatten(1)
            allowed = (b.abs().amax(1) + 0.1) * (tolerance / 10 if name == "boxes" else tolerance)
            close &= a.shape == b.shape and (a - b).abs().amax(1) <= allowed
        found_old[i[close]] = found_new[j[close]] = True
    return all((~found).sum() <= strays * len(found) for found in (found_old, found_new))


def _map_boxes(chunks: Chunks) -> int:
    return Caps.of(chunks.dataset.truth).per_image


def fill_stores(
    sources: dict[SampleStore, Source],
    chunks: Chunks,
    conditions: list[Condition],
    world: World,
    workers: int,
) -> None:
    """Do whatever is missing. Each image is corrupted once per condition, for all methods."""
    map_boxes, units = _map_boxes(chunks), []
    if world.is_main:
        first = chunks[CLEAN, 0]
        _fill(sources, _jobs(sources, (CLEAN, 0), first), map_boxes)
        for store, source in sources.items():
            if isinstance(source, Predictor):
                _record_cost(store, source, first.images[:_TIMED_IMAGES])
        every = product(conditions, range(len(chunks)))
        if units := [unit for unit in every if not all(store.has(*unit) for store in sources)]:
            _announce_size(list(sources), chunks, units)
    units = world.gather(units)[0][world.rank :: world.size]

    total, quiet = sum(len(chunks.indices[n]) for _, n in units), not (world.is_main and units)
    with tqdm(total=total, desc="sampling", unit="image", disable=quiet, mininterval=2) as bar:

        def jobs() -> Iterator[Job]:
            for unit, chunk in zip(units, chunks.load(units, workers), strict=True):
                yield from _jobs(sources, unit, chunk)
                bar.update(len(chunk.indices))

        # A corruption seeds NumPy's global generator, which a sampler may be using meanwhile.
        _fill(sources, one_ahead(jobs()) if workers or conditions == [CLEAN] else jobs(), map_boxes)
    world.barrier()


def _jobs(sources: dict[SampleStore, Source], unit: Unit, chunk: Chunk) -> Iterator[Job]:
    for store, source in sources.items():
        if not store.has(*unit):
            yield store, unit, source.prepare_chunk(chunk)


def _fill(sources: dict[SampleStore, Source], jobs: Iterator[Job], map_boxes: int) -> None:
    """Sample each job, while another thread stores the one before."""
    with ThreadPoolExecutor(1) as writer:
        writing = writer.submit(lambda: None)
        for store, unit, chunk in jobs:
            source = sources[store]
            sampled = source.sample_chunk(chunk, map_boxes, needs_context(source.calibration))
            writing.result()
            writing = writer.submit(store.write, *unit, sampled)
        writing.result()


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


def _announce_size(stores: list[SampleStore], chunks: Chunks, units: list[Unit]) -> None:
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
