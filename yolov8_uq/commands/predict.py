"""The `predict` command's work. Images stream through; only their names are kept."""

import glob
import logging
from collections import deque
from collections.abc import Iterator, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path

from tqdm import tqdm

from yolov8_uq.commands.arguments import parse
from yolov8_uq.data.images import IMAGE_SUFFIXES, Pixels, list_images, read_image
from yolov8_uq.errors import InputError, require
from yolov8_uq.files import atomic_text, atomic_write, check_folder
from yolov8_uq.outputs.pictures import draw
from yolov8_uq.outputs.ranking import ImageRanking, Measure
from yolov8_uq.outputs.writers import WRITERS, Result
from yolov8_uq.predictor import PipelineConfig
from yolov8_uq.settings import several

log = logging.getLogger(__name__)


@dataclass(frozen=True, kw_only=True)
class PredictConfig(PipelineConfig):
    """Draw and list the detections in images, with their uncertainty."""

    out: Path
    """The folder for pictures and detection files."""
    images: tuple[str, ...] | str = ()
    """Files, folders or globs; they may also simply follow the options."""
    formats: tuple[str, ...] | str = ("coco", "csv")
    """Any of coco, rvc1 and csv."""
    pictures: bool = True
    """Draw each image's detections."""
    rank_by: Measure | None = None
    """Orders ranking.csv; by default epistemic_class, or aleatoric_class for a single pass."""

    def __post_init__(self) -> None:
        super().__post_init__()
        last = several(self.weights)[1:][-1:]
        require(
            self.images,
            "name some images, after --images: files, folders or globs"
            + "".join(
                f"; {path} follows --weights and was taken for a checkpoint" for path in last
            ),
        )
        require(set(several(self.formats)) <= WRITERS.keys(), f"formats must be of {list(WRITERS)}")


def main(arguments: Sequence[str]) -> None:
    config = parse(PredictConfig, "predict", arguments, bare="images")
    images, detections = predict(config)
    print(f"{detections} detections in {images} images: {config.out}")


def predict(config: PredictConfig) -> tuple[int, int]:
    """Returns the numbers of images and detections. Unreadable images are reported at the end."""
    check_folder(config.out)
    gallery = config.out / "pictures"
    files = find_images(several(config.images), skip=gallery)
    predictor = config.predictor()
    epistemic = predictor.sampler.count > 1 or predictor.sampler.spec.epistemic
    measure = config.rank_by or ("epistemic_class" if epistemic else "aleatoric_class")
    if not epistemic:
        missing = "one plain pass has no epistemic uncertainty; add --tta.flip, or more weights"
        require(not measure.startswith("epistemic"), f"rank_by: {missing}")
        log.info("Note: %s", missing)
    if "dfl" in predictor.sampler.aleatoric_source:
        log.info("Note: with no aleatoric head, the box bins' own variance stands in for it")
    ranking = ImageRanking(measure)
    waiting: deque[tuple[Path, Pixels]] = deque()
    failures: list[InputError] = []

    def readable() -> Iterator[Pixels]:
        for file in tqdm(files, "predicting", unit="image", disable=None):
            try:
                waiting.append((file, read_image(file)))
                yield waiting[-1][1]
            except InputError as error:
                failures.append(error)
                log.warning("Skipping %s", error)

    names, detections = _picture_names(files), 0
    with ExitStack() as stack:
        writers = [
            kind(
                stack.enter_context(atomic_text(config.out / kind.file_name)),
                predictor.sampler.spec,
            )
            for name, kind in WRITERS.items()
            if name in several(config.formats)
        ]
        for number, found in enumerate(predictor.stream(readable()), 1):
            file, pixels = waiting.popleft()
            result = Result(number, str(file), (pixels.shape[1], pixels.shape[0]), found)
            for writer in writers:
                writer.add(result)
            ranking.add(result, names[file] if config.pictures else "")
            if config.pictures:
                with atomic_write(gallery / names[file]) as picture:
                    drawn = draw(pixels, found, predictor.classes, epistemic=epistemic)
                    drawn.save(picture, "JPEG", quality=90)
            detections += len(found)
        if len(failures) == len(files):
            raise failures[0]
        for writer in writers:
            writer.finish()
        ranking.write(stack.enter_context(atomic_text(config.out / "ranking.csv")))
    if stale := {file.name for file in gallery.glob("*.jpg")} - set(names.values()):
        log.warning("%s also holds %d pictures from earlier runs", gallery, len(stale))
    if failures:
        raise InputError(
            f"left out {len(failures)} of {len(files)} images; the rest are in {config.out}. "
            f"The first: {failures[0]}"
        )
    return len(files), detections


def find_images(patterns: tuple[str, ...], skip: Path) -> list[Path]:
    """Each image once, in the order given, but none of our own pictures in `skip`."""
    found: dict[Path, Path] = {}
    skip = skip.resolve()
    for pattern in patterns:
        path = Path(pattern)
        if path.exists():
            files = list_images(path) if path.is_dir() else [path]
        else:
            # Brackets are a range of characters, or else simply part of a name.
            readings = (pattern, pattern.replace("[", "[[]"))
            names = {n for p in readings for n in glob.glob(p, recursive=True)}  # noqa: PTH207
            matches = map(Path, sorted(names))
            files = [match for match in matches if match.suffix.lower() in IMAGE_SUFFIXES]
        require(files, f"{pattern}: no images found")
        outside = {
            real: file for file in files if not (real := file.resolve()).is_relative_to(skip)
        }
        require(outside, f"{pattern}: lies where the pictures would be written; choose another out")
        found |= outside
    return list(found.values())


def _picture_names(files: list[Path]) -> dict[Path, str]:
    """A name for each file's picture, unique even where file systems ignore case."""
    names, taken = {}, set()
    for number, file in enumerate(files, 1):
        stem = file.stem
        while stem.casefold() in taken:
            stem = f"{stem}-{number}"
        taken.add(stem.casefold())
        names[file] = f"{stem}.jpg"
    return names
