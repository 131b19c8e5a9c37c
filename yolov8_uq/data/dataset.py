"""One split of a data set, whatever format it came in."""

import hashlib
import unicodedata
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import NamedTuple, Self

import numpy as np
import torch
from torch import Tensor

from yolov8_uq.data.images import Pixels, pixel_digest, read_image, read_size
from yolov8_uq.errors import InputError, require
from yolov8_uq.files import file_digest
from yolov8_uq.hardware import in_threads
from yolov8_uq.ops.boxes import area, clip
from yolov8_uq.structures import Truth

MAX_BOXES_PER_IMAGE = 20_000
UNLABELLED = ""
"""The category id of a model's class that the annotations do not list."""


class Object(NamedTuple):
    """One annotation, in px."""

    x1: float
    y1: float
    x2: float
    y2: float
    label: int
    crowd: bool = False
    area: float = float("nan")
    """Of the mask; the box's area stands in where it is not given."""


class Record(NamedTuple):
    """One image as a format's reader describes it."""

    path: Path
    id: int | str
    size: tuple[int, int]
    objects: Sequence[Object]


@dataclass(frozen=True, eq=False)
class Dataset:
    """Images and their labels in a few flat arrays, which loader processes share for free."""

    source: Path
    """The file or folder that the labels came from."""
    classes: tuple[str, ...]
    category_ids: tuple[int | str, ...]
    paths: np.ndarray  # [images] of text
    ids: np.ndarray  # [images] of text
    sizes: Tensor  # [images, 2] width, height
    starts: np.ndarray  # [images + 1] each image's rows of `truth`
    truth: Truth
    white_level: int | None = None
    """The value of white in 16-bit images."""

    @classmethod
    def from_records(
        cls,
        source: Path,
        records: Iterable[Record],
        classes: Sequence[str],
        category_ids: Sequence[int | str] | None = None,
    ) -> Self:
        paths, ids, sizes, tables = [], [], [], []
        for record in records:
            require(
                len(record.objects) <= MAX_BOXES_PER_IMAGE,
                f"{source}: image {record.id} has more than {MAX_BOXES_PER_IMAGE} boxes",
            )
            paths.append(str(record.path))
            ids.append(str(record.id))
            sizes.append(record.size)
            tables.append(np.array(record.objects, np.float64).reshape(-1, len(Object._fields)))
        require(paths, f"{source}: no images found")
        counts = [len(table) for table in tables]
        truth = _truth(np.concatenate(tables), np.repeat(np.arange(len(paths)), counts))
        x1, y1, x2, y2 = truth.boxes.unbind(1)
        wrong = truth.image[~(truth.boxes.isfinite().all(1) & (x1 <= x2) & (y1 <= y2))]
        if len(wrong):
            raise InputError(
                f"{source}: image {ids[wrong[0]]} has a box that is inside out, or not finite"
            )
        return cls(
            source,
            tuple(map(_plain_name, classes)),
            tuple(range(len(classes)) if category_ids is None else category_ids),
            np.array(paths),
            np.array(ids),
            torch.tensor(sizes),
            np.cumsum([0, *counts]),
            truth,
        )

    def __len__(self) -> int:
        return len(self.paths)

    def name(self, index: int) -> str:
        """The image's file name without its suffix, which is the same in every format."""
        return Path(self.paths[index]).stem

    def size(self, index: int) -> tuple[int, int]:
        width, height = self.sizes[index].tolist()
        return width, height

    def image(self, index: int) -> Pixels:
        pixels = read_image(str(self.paths[index]), self.white_level)
        self._check_size(index, (pixels.shape[1], pixels.shape[0]))
        return pixels

    def objects(self, index: int) -> Truth:
        return self.truth[self.starts[index] : self.starts[index + 1]]

    def trainable_boxes(self) -> int:
        """How many boxes are single objects with some area inside their image."""
        visible = clip(self.truth.boxes, self.sizes[self.truth.image])
        return int(((area(visible) > 0) & ~self.truth.crowd).sum())

    def check_files(self) -> None:
        """Fail now, rather than hours in, if an image is missing."""
        missing = [path for path in self.paths.tolist() if not Path(path).is_file()]
        if missing:
            raise InputError(
                f"{self.source}: {len(missing)} images are missing, as is {missing[0]}"
            )
        self._check_size(0, read_size(str(self.paths[0])))

    def _check_size(self, index: int, size: tuple[int, int]) -> None:
        require(
            size == self.size(index),
            f"{self.paths[index]}: is {size} px with its EXIF orientation applied, but "
            f"{self.source} says {self.size(index)}; label the image as a viewer shows it",
        )

    def with_classes(self, classes: Sequence[str]) -> Self:
        """The same data with its labels renumbered, by name, as a model's `classes` are."""
        classes = tuple(map(_plain_name, classes))
        if classes == self.classes:
            return self
        require(
            len(set(classes)) == len(classes),
            f"{self.source}: its classes differ from the model's, whose names are not unique",
        )
        index = {name: label for label, name in enumerate(classes)}
        used = {self.classes[label] for label in self.truth.labels.unique().tolist()}
        unknown = sorted(used - index.keys())
        require(
            not unknown,
            f"{self.source}: the model has no class named {', '.join(map(repr, unknown[:5]))}; "
            f"its classes are {', '.join(classes[:8])}{', ...' * (len(classes) > 8)}. "
            "Rename the labels, or fine-tune the model on them with its detector not frozen",
        )
        lookup = torch.tensor([index.get(name, -1) for name in self.classes], dtype=torch.long)
        ids = dict(zip(self.classes, self.category_ids, strict=True))
        return replace(
            self,
            classes=classes,
            category_ids=tuple(ids.get(name, UNLABELLED) for name in classes),
            truth=replace(self.truth, labels=lookup[self.truth.labels]),
        )

    def labelled_classes(self) -> Tensor:
        """[C] whether the annotations cover each class; detections of others cannot be judged."""
        return torch.tensor([id != UNLABELLED for id in self.category_ids])

    def fingerprint(self) -> str:
        """Changes with the labels and with the images' names and byte counts, not their folder."""
        digest = hashlib.sha256(repr(self.classes).encode())
        for path in map(Path, self.paths.tolist()):
            digest.update(f"{path.name} {path.stat().st_size}".encode(errors="surrogateescape"))
        for tensor in self.truth.tensors().values():
            digest.update(tensor.numpy().tobytes())
        return digest.hexdigest()[:16]

    def image_digests(self) -> list[str]:
        """A short name for the contents of each image file."""
        return in_threads(file_digest, map(Path, self.paths.tolist()))

    def pixel_digests(self) -> list[str]:
        """A short name for each image's decoded pixels, which a lossless copy has too."""
        return in_threads(lambda index: pixel_digest(self.image(index)), range(len(self)))

    def summary(self) -> str:
        backgrounds = int((np.diff(self.starts) == 0).sum())
        return (
            f"{len(self)} images ({backgrounds} without objects), {len(self.truth)} boxes, "
            f"{len(self.classes)} classes in {self.source}"
        )


def _plain_name(name: str) -> str:
    """One spelling for names that look alike: macOS stores an accent apart from its letter."""
    return unicodedata.normalize("NFC", name.strip())


def _truth(table: np.ndarray, image: np.ndarray) -> Truth:
    x1, y1, x2, y2, label, crowd, stated_area = torch.from_numpy(table).unbind(1)
    return Truth(
        image=torch.from_numpy(image),
        boxes=torch.stack([x1, y1, x2, y2], dim=1).float(),
        labels=label.long(),
        # No box can overlap one without area, so missing it is not an error.
        crowd=crowd.bool() | (x1 == x2) | (y1 == y2),
        area=torch.where(stated_area.isnan(), (x2 - x1) * (y2 - y1), stated_area).float(),
    )
