"""The study: a grid of methods and conditions, sampled and then scored."""

import logging
from importlib import metadata
from pathlib import Path

import pandas as pd
from tqdm import tqdm

from yolov8_uq.data.chunks import Chunks
from yolov8_uq.data.dataset import Dataset
from yolov8_uq.data.formats import load_dataset
from yolov8_uq.data.formats.coco import read_segmentations
from yolov8_uq.data.loader import default_workers
from yolov8_uq.errors import require
from yolov8_uq.files import check_folder
from yolov8_uq.hardware import World, resolve_device
from yolov8_uq.metrics.bootstrap import Bootstrap
from yolov8_uq.metrics.regions import true_regions
from yolov8_uq.predictor import PipelineConfig, Predictor
from yolov8_uq.process import reusing_freed_memory
from yolov8_uq.provenance import record_run
from yolov8_uq.study.config import StudyConfig
from yolov8_uq.study.results import comparisons_table, results_table, write_table
from yolov8_uq.study.sampling import fill_stores
from yolov8_uq.study.scoring import score_method
from yolov8_uq.study.store import SampleStore
from yolov8_uq.study.study import Method, Study

log = logging.getLogger(__name__)

_DEFAULT_NAMES = {"SinglePass": "single", "MCDropout": "mc_dropout", "WeightDraws": "weight_draws"}


@reusing_freed_memory()
def evaluate(config: StudyConfig, world: World | None = None) -> pd.DataFrame:
    """Run or resume a study. Returns the rows of `results.csv`."""
    world = world or World(resolve_device(config.device))
    _check_out(config)
    dataset = load_dataset(config.data, config.split)
    log.info("Scoring on %s", dataset.summary())
    chunks, digests = Chunks(dataset), dataset.image_digests()
    prepared = [
        _prepare(*named, config.out, chunks, digests) for named in config.pipelines().items()
    ]
    methods = [method for method, _ in prepared]
    study = Study(config.out, config.data, config.split, dataset, config.conditions(), methods)

    workers = default_workers(world.device) if config.workers is None else config.workers
    predictors = {method.store: predictor for method, predictor in prepared}
    fill_stores(predictors, chunks, study.conditions, world, workers)

    masks = (
        read_segmentations(dataset) if config.pdq_truth == "masks" else [None] * len(dataset.truth)
    )
    regions, bootstrap = true_regions(dataset, masks), Bootstrap(len(dataset), config.resamples)
    mine = tqdm(
        methods[world.rank :: world.size], "scoring", unit="method", disable=not world.is_main
    )
    own = {
        m.name: score_method(m, study.conditions, regions, bootstrap, config.map_backend)
        for m in mine
    }
    gathered = {name: scores for of_rank in world.gather(own) for name, scores in of_rank.items()}
    scores = {method.name: gathered[method.name] for method in methods}

    results = results_table(scores)
    if world.is_main:
        write_table(results, config.out / "results.csv")
        write_table(comparisons_table(scores), config.out / "comparisons.csv")
        study.save()
        record_run(
            config.out,
            config,
            pdq_truth="masks" if any(masks) else "boxes",
            aleatoric_source={method.name: method.aleatoric_source for method in methods},
        )
        if (config.out / "report").exists():
            log.warning("The report is of the earlier results; run report %s again", config.out)
    return results


def _check_out(config: StudyConfig) -> None:
    """A study may gain methods and conditions, but scores on other images belong elsewhere."""
    out = config.out
    check_folder(out)
    require(not (out / "last.pt").exists(), f"{out}: holds a training run; choose another out")
    if scored := Study.scored_on(out):
        data, split = scored
        same_data = not data.exists() or data.resolve() == config.data.resolve()  # It may move.
        require(
            same_data and split == config.split,
            f"{out}: holds the scores on split {split!r} of {data}; choose another out",
        )


def _prepare(
    name: str, settings: PipelineConfig, out: Path, chunks: Chunks, digests: list[str]
) -> tuple[Method, Predictor]:
    predictor, dataset = settings.predictor(), chunks.dataset
    kind = type(predictor.sampler).__name__
    name = name or _DEFAULT_NAMES.get(kind, kind.lower())
    if calibration := predictor.calibration:
        seen = len(set(calibration.images).intersection(digests))
        require(
            not seen,
            f"{settings.calibration}: was fitted on {seen} of the images to be scored; "
            "calibrate on one split and evaluate on another",
        )
    method = Method(
        name=name,
        store=SampleStore.named_after(_identity(predictor, dataset, digests), out, len(chunks)),
        dataset=dataset.with_classes(predictor.classes),
        config=predictor.config,
        calibration=calibration,
        samples_per_image=predictor.sampler.count,
        aleatoric_source=predictor.sampler.aleatoric_source,
        checkpoints=tuple(str(file.absolute()) for file in settings.checkpoints()),
    )
    return method, predictor


def _identity(predictor: Predictor, dataset: Dataset, digests: list[str]) -> dict[str, object]:
    """All that decides the samples. Labels do not, so correcting them costs no network pass."""
    return predictor.identity | {
        "confidence": predictor.fusion_confidence,
        "seed": predictor.config.seed,
        "dtype": str(predictor.dtype),
        "images": digests,
        "names": [dataset.name(index) for index in range(len(dataset))],
        "corruptions": metadata.version("imagecorruptions-imaug"),
    }
