"""The study: a grid of methods and conditions, sampled and then scored."""

import logging
from collections import ChainMap, defaultdict
from collections.abc import Mapping
from contextlib import nullcontext
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from tqdm import tqdm

from yolov8_uq.data.chunks import Chunks
from yolov8_uq.data.corruptions import CLEAN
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
from yolov8_uq.predictor import Predictor
from yolov8_uq.process import reusing_freed_memory
from yolov8_uq.provenance import record_run
from yolov8_uq.settings import several
from yolov8_uq.study.config import StudyConfig
from yolov8_uq.study.results import comparisons_table, results_table, write_matches, write_table
from yolov8_uq.study.sampling import choose_store, fill_stores, store_identity
from yolov8_uq.study.scoring import score_method
from yolov8_uq.study.sources import Source, chunks_for
from yolov8_uq.study.store import SampleStore
from yolov8_uq.study.study import Method, Study, choose_images, images_digest

log = logging.getLogger(__name__)

_TABLES = ("results.csv", "comparisons.csv", "matches.parquet")
_FILES = (*_TABLES, "study.json", "config.yaml", "environment.yaml")
_DEFAULT_NAMES = {"SinglePass": "single", "MCDropout": "mc_dropout", "WeightDraws": "weight_draws"}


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
    with claim(config.out, *_FILES) if world.is_main else nullcontext():
        whole = config.dataset()
        subset = choose_images(whole, config.images)
        dataset = whole.select(subset) if subset else whole
        log.info("Scoring on %s", dataset.summary())
        digests = dataset.image_digests()
        choices = several(config.unknown_classes), several(config.classes), subset
        study = Study(
            config.out, config.data, config.split, dataset, [], images_digest(digests), *choices
        )
        methods = {method.name: method for method in study.earlier_methods()}
        sources = _sources(config, whole, subset, predictors or {})
        _check_calibrations({name: s for name, (s, _) in sources.items()}, dataset, digests)
        new = _sample(config, sources, study, digests, world)
        if kept := [name for name in methods if name not in new]:
            log.info("Keeping the stored samples of %s", ", ".join(kept))
        study = replace(study, methods=list((methods | new).values()))
        return _score(config, study, _masks(config, study, whole), world)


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
        source = pipeline.source(whole, subset)
        if isinstance(source, Predictor):
            kind, checkpoints = type(source.sampler).__name__, pipeline.checkpoints()
        else:
            kind, checkpoints = "detections", []
        sources[name or _DEFAULT_NAMES.get(kind, kind.lower())] = source, checkpoints
    require(sources.keys().isdisjoint(predictors), "two methods have the same name")
    sources |= {name: (predictor, []) for name, predictor in predictors.items()}
    has_network = any(isinstance(source, Predictor) for source, _ in sources.values())
    require(
        has_network or config.conditions() == [CLEAN],
        "detections are of the images as they are; to corrupt them, use an ExternalDetector",
    )
    return sources


def _sample(
    config: StudyConfig,
    sources: dict[str, tuple[Source, list[Path]]],
    study: Study,
    digests: list[str],
    world: World,
) -> dict[str, Method]:
    """Fill a store for each source. Those that need the same pixels share them."""
    known, methods = study.scored(study.dataset), {}
    sharing: dict[Chunks, dict[SampleStore, Source]] = defaultdict(dict)
    for name, (source, checkpoints) in sources.items():
        dataset, chunks = known.with_classes(source.classes), chunks_for(source, study.dataset)
        conditions = chunks.possible(config.conditions())
        identity = store_identity(name, source, chunks, digests)
        choose = partial(choose_store, identity, source, chunks, conditions, config.out)
        sampler = source.sampler if isinstance(source, Predictor) else source
        methods[name] = Method(
            name=name,
            store=world.from_main(choose),
            dataset=dataset,
            config=replace(source.config, image_size=source.image_size),
            calibration=source.calibration,
            samples_per_image=sampler.count,
            aleatoric_source=sampler.aleatoric_source,
            checkpoints=tuple(str(file.absolute()) for file in checkpoints),
            conditions=conditions,
        )
        sharing[chunks][methods[name].store] = source
    workers = default_workers(world.device) if config.workers is None else config.workers
    for chunks, stores in sharing.items():
        fill_stores(stores, chunks, chunks.possible(config.conditions()), world, workers)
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


def _masks(config: StudyConfig, study: Study, whole: Dataset) -> list[Any]:
    """For each object that is scored, the mask that PDQ takes, or None."""
    if config.pdq_truth == "boxes":
        return []
    masks = read_segmentations(whole)
    numbered = replace(whole, origins=np.arange(len(masks)))
    chosen = numbered.select(study.image_subset) if study.image_subset else numbered
    return [masks[row] for row in study.scored(chosen).origins]


def _score(config: StudyConfig, study: Study, masks: list[Any], world: World) -> pd.DataFrame:
    """Kept methods are scored again too, so that all rows come from the same labels and code."""
    dataset, mine = study.dataset, study.methods[world.rank :: world.size]
    regions = true_regions(study.scored(dataset), masks)
    bootstrap = Bootstrap(len(dataset), config.resamples)
    own = {
        method.name: score_method(method, regions, bootstrap, config.map_backend)
        for method in tqdm(mine, "scoring", unit="method", disable=not world.is_main)
    }
    scored = ChainMap(*world.gather(own))
    scores = {method.name: scored[method.name][0] for method in study.methods}
    if study.class_subset:  # A calibration expects the misses of all classes together.
        for estimates in (e for conditions in scores.values() for e in conditions.values()):
            estimates.pop("expected_recall", None)

    results = results_table(scores)
    if world.is_main:
        write_table(results, config.out / "results.csv")
        write_table(comparisons_table(scores), config.out / "comparisons.csv")
        write_matches(config.out / "matches.parquet", [m for n in scores for m in scored[n][1]])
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
