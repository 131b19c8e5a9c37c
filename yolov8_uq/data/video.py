"""Reading and writing video files, one RGB frame at a time."""

import logging
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, cast

import cv2

from yolov8_uq.data.images import Pixels
from yolov8_uq.errors import require
from yolov8_uq.files import atomic_path

log = logging.getLogger(__name__)

VIDEO_SUFFIXES = (".avi", ".m4v", ".mkv", ".mov", ".mp4", ".mpeg", ".mpg", ".mts", ".webm", ".wmv")


def is_video(path: Path) -> bool:
    return path.suffix.lower() in VIDEO_SUFFIXES


def read_frames(path: Path) -> Iterator[Pixels]:
    """The frames in order, upright as a player shows them."""
    with _opened(path) as video:
        announced, count = video.get(cv2.CAP_PROP_FRAME_COUNT), 0
        while (frame := video.read()[1]) is not None:
            yield cast(Pixels, cv2.cvtColor(frame, cv2.COLOR_BGR2RGB))
            count += 1
    require(count, f"{path}: cannot be read as a video")
    if count < 0.95 * announced:  # Some formats only estimate their length.
        log.warning("%s: ends after %d of %d frames; it may be damaged", path, count, announced)


@contextmanager
def write_video(path: Path, like: Path) -> Iterator[Callable[[Pixels], None]]:
    """Gives a function that adds a frame to an MP4 file with the frame rate of the video `like`."""
    with _opened(like) as video:
        rate = round(video.get(cv2.CAP_PROP_FPS), 2)
    writer, size, count = cv2.VideoWriter(), (0, 0), 0

    def add(frame: Pixels) -> None:
        nonlocal size, count
        if not count:
            size = frame.shape[1] // 2 * 2, frame.shape[0] // 2 * 2  # as the codec needs
            codec = cv2.VideoWriter.fourcc(*"mp4v")
            name: Any = bytes(partial.absolute())  # Text that is not UTF-8 crashes OpenCV.
            writer.open(name, cv2.CAP_FFMPEG, codec, rate, size)
        writer.write(cv2.cvtColor(cv2.resize(frame, size), cv2.COLOR_RGB2BGR))
        count += 1

    with atomic_path(path, ".mp4") as partial:
        try:
            yield add
        finally:
            writer.release()
        with _opened(partial) as video:  # OpenCV does not report a failed write.
            written = video.get(cv2.CAP_PROP_FRAME_COUNT)
        require(written == count, f"{path}: could not be written; the disk may be full")


@contextmanager
def _opened(path: Path) -> Iterator[cv2.VideoCapture]:
    # Given a name instead of a file, FFmpeg would also accept addresses and patterns.
    with path.open("rb") as file:
        video = cv2.VideoCapture(file, cv2.CAP_FFMPEG, [])  # type: ignore[call-overload]
        try:
            yield video
        finally:
            video.release()
