"""`yolov8-uq predict`: which files go in, which come out, and what a rerun may keep."""

import glob
import hashlib
import json
import logging
import unicodedata
from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from functools import cache
from pathlib import Path

import torch

from yolov8_uq.calibration import Verdict
from yolov8_uq.commands.arguments import parse
from yolov8_uq.data.dataset import UNLABELLED, Dataset
from yolov8_uq.data.formats import load_dataset
from yolov8_uq.data.images import is_image, list_files
from yolov8_uq.data.video import is_video
from yolov8_uq.errors import require
from yolov8_uq.files import file_digest, short_name
from yolov8_uq.folders import STATE, OutputFolder, Record, claim
from yolov8_uq.outputs.images import MISTAKES, ImagesWriter, RankingWriter
from yolov8_uq.outputs.pipeline import Pipeline
from yolov8_uq.outputs.progress import Progress
from yolov8_uq.outputs.writers import WRITERS, CocoResultsWriter, Id, Job
from yolov8_uq.predictor import PipelineConfig, Predictor, needs_context
from yolov8_uq.settings import plain, several
from yolov8_uq.uncertainty.measures import MEASURES

log = logging.getLogger(__name__)

_NO_EFFECT_ON_RESULTS = ("out", "images", "formats", "pictures", "rank_by", "batch_size", "device")


@dataclass(frozen=True, kw_only=True)
class PredictConfig(PipelineConfig):
    """Draw and list the detections in images and videos, with their uncertainty."""

    out: Path
    """The folder for pictures and detection files."""
    images: tuple[str, ...] | str = ()
    """Files, folders or globs; they may also simply follow the options."""
    data: Path | None = None
    """A data set to take the images from instead. It adds results.json, with the set's own ids."""
    split: str = "val"
    """The split of the data set."""
    formats: tuple[str, ...] | str = ("coco", "csv")
    """Any of coco, csv and rvc1, and the pre-labels coco_labels and yolo_labels."""
    pictures: bool = True
    """Draw each image's detections."""
    rank_by: str | None = None
    """What orders ranking.csv: expected_mistakes with a calibration; otherwise a measure, by
    default epistemic_class, or for one pass aleatoric_class.
    """

    def __post_init__(self) -> None:
        super().__post_init__()
        last = several(self.weights)[1:][-1:]
        hint = f"; {last[0]} follows --weights and was taken for a checkpoint" if last else ""
        remedy = f"name some images, after --images: files, folders or globs{hint}"
        require(self.images or self.data, remedy)
        require(set(several(self.formats)) <= WRITERS.keys(), f"formats must be of {list(WRITERS)}")
        require(not (self.images and self.data), "give images or data, but not both")
        orders = [MISTAKES, *MEASURES]
        require(self.rank_by in (None, *orders), f"rank_by must be one of {orders}")


def main(arguments: Sequence[str]) -> None:
    config = parse(PredictConfig, "predict", arguments, bare="images")
    print(predict(config))


def predict(config: PredictConfig) -> str:
    """Returns a summary, with a calibration's verdict. Unreadable files are reported at the end."""
    dataset = load_dataset(config.data, config.split) if config.data else None
    files = [*map(Path, dataset.paths.tolist())] if dataset else find_inputs(several(config.images))
    with claim(config.out) as folder:
        predictor = config.predictor()
        job = _job(config, predictor, files, dataset)
        kinds = [kind for name, kind in WRITERS.items() if name in several(config.formats)]
        kinds += [RankingWriter, *([CocoResultsWriter] if dataset else [])]
        writers = [kind(job) for kind in kinds]
        model = predictor.calibration and predictor.calibration.image_model
        images = [ImagesWriter(job, Verdict(predictor.calibration))] if model else []
        writers += images
        names = [name for writer in writers for name in writer.file_names()]
        folder.check(names + [f"pictures/{name}" for name in job.pictures.values() if name])

        progress = Progress(config.out / STATE, _identity(config, predictor))
        if progress.file.exists():
            log.info("Resuming the unfinished run in %s", config.out)
        pipeline = Pipeline(job, predictor, writers, progress)
        with ExitStack() as stack:
            for writer in writers:
                writer.start(stack)
            pipeline.run()
            failures = [pipeline.failures[file] for file in files if file in pipeline.failures]
            if not pipeline.images:
                raise failures[0]
            for writer in writers:
                writer.finish()
        kept = (name for file, name in job.pictures.items() if file not in pipeline.failures)
        _remove_stale(folder, folder.written | {f"pictures/{name}" for name in kept})
        summary = [f"{pipeline.detections} detections in {pipeline.images} images: {config.out}"]
        summary += [str(writer.verdict) for writer in images]
        require(
            not failures,
            f"left out {len(failures)} of {len(files)} files; the rest are in {config.out}. "
            f"The first: {failures and failures[0]}",
        )
        progress.clear()
    return "\n".join(summary)


def find_inputs(patterns: tuple[str, ...]) -> list[Path]:
    """Each image and video once, in the order given, but nothing that we have drawn."""
    found: dict[Path, Path] = {}
    real_folder, record = cache(Path.resolve), cache(Record)
    for pattern in patterns:
        path = Path(pattern)
        if path.is_dir():
            names = list_files(path)
        else:
            # Brackets are a range of characters, or else simply part of a name.
            readings = () if path.exists() else (pattern, pattern.replace("[", "[[]"))
            names = sorted({n for p in readings for n in glob.glob(p, recursive=True)})  # noqa: PTH207
        files = [Path(name) for name in names if is_image(name) or is_video(Path(name))]
        files = [path] if path.is_file() else files
        require(files, f"{pattern}: no images found")
        for file in files:
            real = file.resolve() if file.is_symlink() else real_folder(file.parent) / file.name
            found[real] = file

    def is_drawing(file: Path) -> bool:
        name = f"{file.parent.name}/{file.name}"
        return name.startswith(("pictures/", "figures/")) and record(file.parents[1]).owns(name)

    files = [file for real, file in found.items() if not (is_drawing(real) or is_drawing(file))]
    require(files, f"{patterns[0]}: holds only drawings by yolov8_uq; give the original images")
    return files


def _job(
    config: PredictConfig, predictor: Predictor, files: list[Path], dataset: Dataset | None
) -> Job:
    sampler, classes = predictor.sampler, predictor.classes
    measure = "epistemic_class" if sampler.has_epistemic else "aleatoric_class"
    has_misses = needs_context(predictor.calibration)
    rank_by = config.rank_by or (MISTAKES if has_misses else measure)
    require(has_misses or rank_by != MISTAKES, f"rank_by {MISTAKES} needs a current calibration")
    if not sampler.has_epistemic:
        missing = "one plain pass has no epistemic uncertainty; add --tta.flip, or more weights"
        require(not rank_by.startswith("epistemic"), f"rank_by: {missing}")
        log.info("Note: %s", missing)
    if "dfl" in sampler.aleatoric_source:
        log.info("Note: with no aleatoric head, the box bins' own variance stands in for it")
    ids = (dataset.with_classes(classes) if dataset else sampler.spec).category_ids
    return Job(
        config.out,
        _picture_names(files) if config.pictures else dict.fromkeys(files, ""),
        classes,
        [None if id == UNLABELLED else id for id in ids or range(len(classes))],
        dict(zip(files, _image_ids(dataset), strict=True)) if dataset else {},
        rank_by,
    )


def _picture_names(files: list[Path]) -> dict[Path, str]:
    """A name for each file's picture, unique even where file systems ignore case."""
    names, taken = {}, set()
    for number, file in enumerate(files, 1):
        stem = short_name(file.stem)
        while (key := unicodedata.normalize("NFC", stem).casefold()) in taken:
            stem = f"{stem}-{number}"
        taken.add(key)
        names[file] = stem + (".mp4" if is_video(file) else ".jpg")
    return names


def _image_ids(dataset: Dataset) -> list[Id]:
    """A COCO file's ids keep their type. In other formats, names such as 000139 are numbers."""
    ids = dataset.ids.tolist()
    if dataset.source.suffix.lower() == ".json":
        images = json.loads(dataset.source.read_bytes())["images"]
        written = {str(image["id"]): image["id"] for image in images}
        return [written[id] for id in ids]
    numbers: list[Id] = [int(id) for id in ids if id.isdecimal()]
    return numbers if len(set(numbers)) == len(ids) else ids


def _identity(config: PredictConfig, predictor: Predictor) -> str:
    """A digest of the settings, the weights, the calibration and the code."""
    settings = {k: v for k, v in plain(config).items() if k not in _NO_EFFECT_ON_RESULTS}
    files = [*sorted(Path(__file__).parents[1].rglob("*.py")), *filter(None, [config.calibration])]
    facts = predictor.identity, predictor.classes, predictor.dtype, [*MEASURES], torch.__version__
    digests = [file_digest(file) for file in files]
    return hashlib.sha256(ascii([settings, facts, digests]).encode()).hexdigest()[:16]


def _remove_stale(folder: OutputFolder, current: set[str]) -> None:
    """Remove what earlier runs of `predict` wrote and this one did not."""
    files = [CocoResultsWriter.file_name, ImagesWriter.file_name]
    files += [kind.file_name for kind in WRITERS.values()]
    ours = ("pictures/", "prelabels/", *files)
    folder.remove(name for name in set(folder.names()) - current if name.startswith(ours))
    for name in ("pictures/.*", *(f".{file}" for file in files)):
        for left_by_a_kill in folder.path.glob(f"{name}.partial*"):
            left_by_a_kill.unlink()
