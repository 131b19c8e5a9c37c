"""The study: a grid of methods and conditions, sampled and then scored."""

import logging
from collections import defaultdict
from collections.abc import Mapping
from contextlib import nullcontext
from dataclasses import replace
from functools import partial
from importlib import metadata
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import torch
from tqdm import tqdm

from yolov8_uq.data.chunks import Chunks
from yolov8_uq.data.corruptions import CLEAN, corrupted_size
from yolov8_uq.data.dataset import Dataset
from yolov8_uq.data.formats.coco import read_segmentations
from yolov8_uq.data.loader import default_workers
from yolov8_uq.errors import require
from yolov8_uq.files import check_folder
from yolov8_uq.folders import claim
from yolov8_uq.hardware import World, resolve_device
from yolov8_uq.metrics.bootstrap import Bootstrap
from yolov8_uq.metrics.coco_map import Caps
from yolov8_uq.metrics.regions import true_regions
from yolov8_uq.predictor import Predictor, needs_context
from yolov8_uq.process import reusing_freed_memory
from yolov8_uq.provenance import record_run
from yolov8_uq.settings import several
from yolov8_uq.study.config import StudyConfig
from yolov8_uq.study.results import comparisons_table, results_table, write_matches, write_table
from yolov8_uq.study.sampling import choose_store, fill_stores
from yolov8_uq.study.scoring import SavedScores, score_method
from yolov8_uq.study.sources import Source
from yolov8_uq.study.store import SampleStore
from yolov8_uq.study.study import Method, Study, check_same_data, choose_images, images_digest
from yolov8_uq.uncertainty.measures import MEASURES
from yolov8_uq.uncertainty.samplers import ExternalDetector

log = logging.getLogger(__name__)

_MATCHES = "matches.parquet"
_FILES = ("results.csv", "comparisons.csv", "study.json", "config.yaml", "environment.yaml")
_DEFAULT_NAMES = {
    "SinglePass": "single",
    "MCDropout": "mc_dropout",
    "WeightDraws": "weight_draws",
    "ResultsFiles": "detections",
}


@reusing_freed_memory()
def evaluate(
    config: StudyConfig,
    world: World | None = None,
    predictors: Mapping[str, Predictor] | None = None,
) -> pd.DataFrame:
    """Run or resume a study, and return the rows of `results.csv`.

    `predictors` are further methods by name, such as those of an `ExternalDetector`.
    """
    world = world or World(resolve_device(config.device))
    check_folder(config.out)
    is_run = (config.out / "last.pt").exists()
    require(not is_run, f"{config.out}: holds a training run; choose another out")
    with claim(config.out, _MATCHES, *_FILES) if world.is_main else nullcontext():
        whole = config.dataset()
        subset = choose_images(whole, config.images)
        check_same_data(config.out, config.data, config.split, subset)
        dataset = whole.select(subset) if subset else whole
        log.info("Scoring on %s", dataset.summary())
        digests = dataset.image_digests()
        choices = several(config.unknown_classes), several(config.classes), subset
        study = Study(
            config.out, config.data, config.split, dataset, [], images_digest(digests), *choices
        )
        methods = {method.name: method for method in study.earlier_methods()}
        new = _sample(
            config, _sources(config, whole, subset, predictors or {}), study, digests, world
        )
        if kept := [name for name in methods if name not in new]:
            log.info("Keeping the results of %s", ", ".join(kept))
        study = replace(study, methods=list((methods | new).values()))
        return _score(config, study, _masks(config, study, whole), set(new), world)


def _sources(
    config: StudyConfig,
    whole: Dataset,
    subset: tuple[int, ...],
    predictors: Mapping[str, Predictor],
) -> dict[str, tuple[Source, list[Path]]]:
    """Each method that is to be sampled, with its checkpoints."""
    configured = config.methods or config.has_own_method or not predictors
    sources: dict[str, tuple[Source, list[Path]]] = {}
    for name, pipeline in config.pipelines().items() if configured else ():
        require(
            not pipeline.detections or config.conditions() == [CLEAN],
            "detections are of the images as they are; to corrupt them, use an ExternalDetector",
        )
        source = pipeline.source(whole)
        if subset and not isinstance(source, Predictor):
            numbers = torch.full((len(whole),), -1)
            numbers[list(subset)] = torch.arange(len(subset))
            samples = source.samples.renumbered(numbers)
            source.samples = samples[samples.image >= 0]
        kind = type(source.sampler if isinstance(source, Predictor) else source).__name__
        checkpoints = [] if pipeline.detections else pipeline.checkpoints()
        sources[name or _DEFAULT_NAMES.get(kind, kind.lower())] = source, checkpoints
    require(sources.keys().isdisjoint(predictors), "two methods have the same name")
    return sources | {name: (predictor, []) for name, predictor in predictors.items()}


def _sample(
    config: StudyConfig,
    sources: dict[str, tuple[Source, list[Path]]],
    study: Study,
    digests: list[str],
    world: World,
) -> dict[str, Method]:
    dataset, known = study.dataset, study.scored(study.dataset)
    conditions, largest = config.conditions(), int(dataset.sizes.max())
    data = {name: known.with_classes(source.classes) for name, (source, _) in sources.items()}
    _check_calibrations({name: source for name, (source, _) in sources.items()}, dataset, digests)
    methods: dict[str, Method] = {}
    by_size: dict[int, dict[SampleStore, Source]] = defaultdict(dict)
    for name, (source, checkpoints) in sources.items():
        if isinstance(source, Predictor):
            count, aleatoric_source = source.sampler.count, source.sampler.aleatoric_source
            size, _ = corrupted_size((largest, largest), source.image_size)
        else:
            count, aleatoric_source, size = source.samples.count, "none", largest
        identity = _identity(name, source, dataset, digests)
        identity |= {"corrupted_at": size} if size < largest else {}
        chunks = Chunks(dataset, size)
        choose = partial(choose_store, identity, source, chunks, conditions, config.out)
        methods[name] = Method(
            name=name,
            store=world.from_main(choose),
            dataset=data[name],
            config=source.config,
            calibration=source.calibration,
            samples_per_image=count,
            aleatoric_source=aleatoric_source,
            checkpoints=tuple(str(file.absolute()) for file in checkpoints),
            conditions=conditions,
        )
        by_size[size][methods[name].store] = source
    workers = default_workers(world.device) if config.workers is None else config.workers
    for size, stores in by_size.items():
        fill_stores(stores, Chunks(dataset, size), conditions, world, workers)
    return methods


def _check_calibrations(sources: dict[str, Source], dataset: Dataset, digests: list[str]) -> None:
    fitted = {name: set(s.calibration.images) for name, s in sources.items() if s.calibration}
    images = list(zip(digests, dataset.pixel_digests(), strict=True)) if fitted else []
    for name, known in fitted.items():
        seen = sum(not known.isdisjoint(image) for image in images)
        require(
            not seen,
            f"the calibration of {name} was fitted on {seen} of the images to be scored; "
            "calibrate on one split and evaluate on another",
        )


def _identity(name: str, source: Source, dataset: Dataset, digests: list[str]) -> dict[str, Any]:
    """All that decides the samples. Labels do not, so correcting them costs no network pass."""
    config = source.config
    identity = source.identity | {
        "confidence": config.fusion_confidence(source.calibration),
        "max_boxes": config.max_boxes or Caps.of(dataset.truth).per_image,
        "images": digests,
        "names": [dataset.name(index) for index in range(len(dataset))],
    }
    identity |= {"white_level": dataset.white_level} if dataset.white_level else {}
    identity |= {"context": True} if needs_context(source.calibration) else {}
    if not isinstance(source, Predictor):
        return identity | {"files": source.digests, "ids": [dataset.category_ids, *dataset.ids]}
    if any(isinstance(module, ExternalDetector) for module in source.sampler.modules()):
        identity["method"] = name  # Two functions can have one name.
    return identity | {
        "seed": config.seed,
        "dtype": str(source.dtype),
        "corruptions": metadata.version("imagecorruptions-imaug"),
    }


def _masks(config: StudyConfig, study: Study, whole: Dataset) -> list[Any]:
    """For each object that is scored, the mask that PDQ takes, or None."""
    masks = read_segmentations(whole) if config.pdq_truth == "masks" else [None] * len(whole.truth)
    numbered = replace(whole, origins=np.arange(len(masks)))
    chosen = numbered.select(study.image_subset) if study.image_subset else numbered
    return [masks[row] for row in study.scored(chosen).origins]


def _score(
    config: StudyConfig, study: Study, masks: list[Any], new: set[str], world: World
) -> pd.DataFrame:
    dataset = study.dataset
    regions = true_regions(study.scored(dataset), masks)
    bootstrap = Bootstrap(len(dataset), config.resamples)
    labels = dataset.fingerprint(), study.unknown_classes, study.class_subset
    saved = SavedScores(config.out, (*labels, config.resamples, config.pdq_truth, *MEASURES))
    own, has_matches = {}, (config.out / _MATCHES).is_file()
    mine = study.methods[world.rank :: world.size]
    for method in tqdm(mine, "scoring", unit="method", disable=not world.is_main):
        earlier = saved.load(method) if has_matches and method.name not in new else None
        rows: list[Any] = []
        result = earlier or score_method(method, regions, bootstrap, config.map_backend, rows)
        own[method.name] = result, rows
    gathered = {name: result for of_rank in world.gather(own) for name, result in of_rank.items()}
    scores = {method.name: gathered[method.name][0] for method in study.methods}
    if study.class_subset:  # A calibration expects the misses of all classes together.
        for estimates in (e for conditions in scores.values() for e in conditions.values()):
            estimates.pop("expected_recall", None)

    results = results_table(scores)
    if world.is_main:
        write_table(results, config.out / "results.csv")
        write_table(comparisons_table(scores), config.out / "comparisons.csv")
        write_matches(config.out / _MATCHES, {name: gathered[name][1] for name in scores})
        for method in study.methods:
            saved.save(method, scores[method.name])
        study.save()
        record_run(
            config.out,
            config,
            pdq_truth="masks" if any(masks) else "boxes",
            map_max_boxes=Caps.of(dataset.truth)._asdict(),
            aleatoric_source={method.name: method.aleatoric_source for method in study.methods},
        )
        if (config.out / "report").exists():
            log.warning("The report is of the earlier results; run report %s again", config.out)
    return results
