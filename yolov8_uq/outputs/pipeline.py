"""Files through a predictor into a folder. Other threads read, draw and write meanwhile.

Images move in windows: while the network works on one, the next is read and the previous written.
"""

import hashlib
import logging
import os
from collections.abc import Callable, Generator, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing, contextmanager
from dataclasses import dataclass
from functools import partial
from itertools import islice
from pathlib import Path

import numpy as np
from tqdm import tqdm

from yolov8_uq.data.images import Pixels
from yolov8_uq.data.video import is_video, read_frames, write_video
from yolov8_uq.errors import InputError
from yolov8_uq.files import atomic_write, file_digest
from yolov8_uq.hardware import available_cores
from yolov8_uq.outputs.pictures import draw
from yolov8_uq.outputs.progress import Finished, Progress
from yolov8_uq.outputs.writers import Job, Result, Writer
from yolov8_uq.predictor import Predictor, Prepared
from yolov8_uq.structures import Detections
from yolov8_uq.tuning import tuning

log = logging.getLogger(__name__)

_CPU_WINDOW, _GPU_WINDOW = 24, 128  # images of up to a megapixel; larger ones count as several
_THREADS = 8  # More would only wait for Python's global lock.


@dataclass
class _Item:
    """An image or a frame on its way."""

    file: Path
    frame: int | None
    key: str
    earlier: Finished | None
    prepared: Prepared | None = None


class Pipeline:
    def __init__(
        self, job: Job, predictor: Predictor, writers: list[Writer], progress: Progress
    ) -> None:
        self.job, self.predictor, self.writers, self.progress = job, predictor, writers, progress
        self.images = self.detections = 0
        self.failures: dict[Path, Exception] = {}
        self._threads = min(available_cores(), _THREADS)
        self._pool, self._video = ThreadPoolExecutor(self._threads), ExitStack()

    def run(self) -> None:
        """Files that cannot be read are left out, and listed in `failures`."""
        total = None if self.job.has_video else len(self.job.pictures)
        with (
            tqdm(desc="predicting", total=total, unit="image", disable=None) as bar,
            self._video,
            self._pool,
            closing(self._windows()) as windows,
            ThreadPoolExecutor(1) as reader,
            ThreadPoolExecutor(1) as writer,
        ):
            reading, writing = reader.submit(next, windows, None), writer.submit(lambda: None)
            while window := reading.result():
                reading = reader.submit(next, windows, None)
                new = [item.prepared for item in window if item.prepared and not item.earlier]
                found = self.predictor(new)
                writing.result()
                writing = writer.submit(self._write, window, found)
                bar.update(len(window))
            writing.result()

    def _windows(self) -> Generator[list[_Item], None, None]:
        """The first windows are small, so that the first results come soon."""
        predictor, tasks = self.predictor, self._tasks()
        usual = _GPU_WINDOW if tuning(predictor.device).asynchronous else _CPU_WINDOW
        largest = max(usual, 4 * (predictor.config.batch_size or 0))
        window, size, limit = [], 0.0, 4
        while some := list(islice(tasks, self._threads)):
            for item in filter(None, self._pool.map(lambda task: task(), some)):
                window.append(item)
                size += max(1, item.prepared.pixels.size / 3e6 if item.prepared else 0)
                if size >= limit:
                    yield window
                    window, size, limit = [], 0, min(2 * limit, largest)
        yield window

    def _tasks(self) -> Iterator[Callable[[], _Item | None]]:
        for file in self.job.pictures:
            if not is_video(file):
                yield partial(self._read_image, file)
                continue
            with self._skipping(file):
                key = _key(file)
                for frame, pixels in enumerate(read_frames(file)):
                    yield partial(self._read, file, frame, key, pixels)

    def _read_image(self, file: Path) -> _Item | None:
        with self._skipping(file):
            return self._read(file, None, _key(file), file)
        return None

    def _read(self, file: Path, frame: int | None, key: str, source: Path | Pixels) -> _Item:
        earlier, picture = self.progress.get(key, frame or 0), self._picture(file)
        if earlier and (
            not picture
            or (earlier.picture and picture.exists() and file_digest(picture) == earlier.picture)
        ):
            return _Item(file, frame, key, earlier, None)
        return _Item(file, frame, key, earlier, self.predictor.prepare(source))

    @contextmanager
    def _skipping(self, file: Path) -> Iterator[None]:
        try:
            yield
        except (InputError, OSError) as error:
            self.failures[file] = error
            log.warning("Skipping %s", error)

    def _write(self, window: list[_Item], new: list[Detections]) -> None:
        remaining = iter(new)
        found = [item.earlier.found if item.earlier else next(remaining) for item in window]
        drawn = self._pool.map(self._draw, window, found)
        for item, (finished, frame) in zip(window, drawn, strict=True):
            if not item.earlier:
                self.progress.add(item.key, finished)
            if not item.frame:
                self._video.close()
            if item.frame == 0 and (picture := self._picture(item.file)):
                self._add_frame = self._video.enter_context(write_video(picture, like=item.file))
            if frame is not None:
                self._add_frame(frame)
            for writer in self.writers:
                writer.add(Result(item.file, item.frame, finished.size, finished.found))
            self.images += 1
            self.detections += len(finished.found)

    def _draw(self, item: _Item, found: Detections) -> tuple[Finished, Pixels | None]:
        """Save an image's picture, or return a frame's."""
        if item.prepared is None:
            assert item.earlier is not None
            return item.earlier, None
        pixels, picture = item.prepared.pixels, self._picture(item.file)
        finished = Finished((pixels.shape[1], pixels.shape[0]), found)
        if not picture:
            return finished, None
        epistemic = self.predictor.sampler.has_epistemic
        drawn = draw(pixels, found, self.job.classes, epistemic=epistemic)
        if item.frame is not None:
            return finished, np.asarray(drawn)
        with atomic_write(picture) as file:
            drawn.save(file, "JPEG", quality=90, subsampling="4:4:4")  # Thin lines keep colour.
        return finished._replace(picture=file_digest(picture)), None

    def _picture(self, file: Path) -> Path | None:
        name = self.job.pictures[file]
        return self.job.out / "pictures" / name if name else None


def _key(file: Path) -> str:
    return hashlib.sha256(os.fsencode(f"{file} {file_digest(file)}")).hexdigest()[:16]
