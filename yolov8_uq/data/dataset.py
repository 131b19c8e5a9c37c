"""One split of a data set, whatever format it came in."""

import hashlib
import math
import unicodedata
from collections import Counter, defaultdict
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

    def rotated(self, degrees: float) -> Self:
        """The box that encloses this one after a turn about its centre, as CVAT records it."""
        if degrees % 180 == 0:
            return self
        cos, sin = abs(math.cos(math.radians(degrees))), abs(math.sin(math.radians(degrees)))
        width, height = self.x2 - self.x1, self.y2 - self.y1
        dx, dy = (width * (cos - 1) + height * sin) / 2, (height * (cos - 1) + width * sin) / 2
        return self._replace(x1=self.x1 - dx, y1=self.y1 - dy, x2=self.x2 + dx, y2=self.y2 + dy)


class Record(NamedTuple):
    """One image as a format's reader describes it."""

    path: Path
    id: int | str
    size: tuple[int, int]
    objects: Sequence[Object]
    label_file: str = ""
    origins: Sequence[int | str] = ()
    """Each object's annotation id or line number; by default its number, counted from 1."""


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
    label_files: np.ndarray  # [images] of text; empty for an image without one
    origins: np.ndarray  # [rows of truth] COCO annotation id, YOLO line or VOC object number
    row_of_written: np.ndarray  # [boxes as written] the row of `truth`, which duplicates share
    dummy: tuple[str, int | str] | None = None
    """The name and id of a first category that is not a class."""
    notes: tuple[str, ...] = ()
    """What the reader mended or left out."""
    white_level: int | None = None
    """The value of white in 16-bit images."""
    unknown: Truth | None = None
    """Objects of classes that the model is not meant to know. They are no part of `truth`."""

    @classmethod
    def from_records(
        cls,
        source: Path,
        records: Iterable[Record],
        classes: Sequence[str],
        category_ids: Sequence[int | str] | None = None,
        first_is_dummy: bool = False,
    ) -> Self:
        paths, ids, sizes, tables, label_files = [], [], [], [], []
        origins: list[int | str] = []
        for record in records:
            require(
                len(record.objects) <= MAX_BOXES_PER_IMAGE,
                f"{source}: image {record.id} has more than {MAX_BOXES_PER_IMAGE} boxes",
            )
            paths.append(str(record.path))
            ids.append(str(record.id))
            sizes.append(record.size)
            label_files.append(record.label_file)
            origins += record.origins or range(1, len(record.objects) + 1)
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
        names, dummy = tuple(map(_plain_name, classes)), None
        categories = tuple(range(len(names)) if category_ids is None else category_ids)
        if first_is_dummy and truth.labels.all():
            dummy, names, categories = (names[0], categories[0]), names[1:], categories[1:]
            truth = replace(truth, labels=truth.labels - 1)
        if "" in names:
            raise InputError(f"{source}: class {categories[names.index('')]} has an empty name")
        kept, row_of_written = _distinct(truth)
        truth = truth[torch.from_numpy(kept)]
        return cls(
            source,
            names,
            categories,
            np.array(paths),
            np.array(ids),
            torch.tensor(sizes),
            np.searchsorted(truth.image.numpy(), np.arange(len(paths) + 1)),
            truth,
            np.array(label_files),
            np.array(origins)[kept],
            row_of_written,
            dummy,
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
        self._check_sizes({index: (pixels.shape[1], pixels.shape[0])})
        return pixels

    def objects(self, index: int) -> Truth:
        return self.truth[self.starts[index] : self.starts[index + 1]]

    def written_rows(self) -> np.ndarray:
        """For each row of `truth`, its position among the boxes as written, duplicates included."""
        return np.unique(self.row_of_written, return_index=True)[1]

    def trainable_boxes(self) -> int:
        """How many boxes are single objects with some area inside their image."""
        visible = clip(self.truth.boxes, self.sizes[self.truth.image])
        return int(((area(visible) > 0) & ~self.truth.crowd).sum())

    def check_files(self) -> None:
        """Fail now, rather than hours in, if an image is missing, damaged or of another size."""
        sizes = list(map(read_size, self.paths.tolist()))
        wrong = np.flatnonzero((np.array(sizes) != self.sizes.numpy()).any(1)).tolist()
        self._check_sizes({index: sizes[index] for index in wrong})

    def _check_sizes(self, sizes: dict[int, tuple[int, int]]) -> None:
        if wrong := [index for index, size in sizes.items() if size != self.size(index)]:
            files = list(dict.fromkeys(self.label_files[i] or str(self.source) for i in wrong))
            raise InputError(
                f"{', '.join(files[:3])}{', ...' * (len(files) > 3)}: {len(wrong)} images disagree "
                f"with their stated size. {self.paths[wrong[0]]} is {sizes[wrong[0]]} px with its "
                f"EXIF orientation applied, not {self.size(wrong[0])}; correct the annotation"
            )

    def with_classes(self, classes: Sequence[str]) -> Self:
        """The same data with its labels renumbered, by name, as a model's `classes` are."""
        classes = tuple(map(_plain_name, classes))
        if classes == self.classes:
            return self
        if classes == (written := self.with_dummy()).classes:
            return written
        index = match_names(self.classes, classes)
        used = {self.classes[label] for label in self.truth.labels.unique().tolist()}
        unknown = sorted(used - index.keys())
        require(
            not unknown,
            f"{self.source}: the model has no class named {', '.join(map(repr, unknown[:5]))}, or "
            f"several; its classes are {', '.join(classes[:8])}{', ...' * (len(classes) > 8)}. "
            "Rename the labels, list them in unknown_classes, or fine-tune the model on them",
        )
        lookup = [index.get(name, -1) for name in self.classes]
        ids = dict(zip(lookup, self.category_ids, strict=True))
        return replace(
            self,
            classes=classes,
            category_ids=tuple(ids.get(label, UNLABELLED) for label in range(len(classes))),
            truth=replace(self.truth, labels=torch.tensor(lookup).long()[self.truth.labels]),
            dummy=None,
        )

    def select(self, indices: Sequence[int]) -> Self:
        """These images in this order, which may repeat some, with their labels."""
        spans = [np.arange(self.starts[index], self.starts[index + 1]) for index in indices]
        counts = torch.tensor([len(span) for span in spans])
        chosen = self._with_rows(np.concatenate(spans), torch.repeat_interleave(counts), len(spans))
        of_images = "paths", "ids", "sizes", "label_files"
        return replace(chosen, **{name: getattr(self, name)[list(indices)] for name in of_images})

    def labelled_as(self, names: Sequence[str]) -> Tensor:
        """[rows of truth] whether each has one of the classes `names`."""
        return torch.isin(self.truth.labels, torch.tensor(self._labels(names), dtype=torch.long))

    def with_unknown(self, names: Sequence[str]) -> Self:
        """The same data with the objects of the classes `names` moved to `unknown`."""
        if not names:
            return self
        unknown = self.labelled_as(names)
        known = self._with_objects(~unknown)
        return replace(known, unknown=self.truth[unknown & ~self.truth.crowd])

    def with_only(self, names: Sequence[str]) -> Self:
        """The same data as if only the classes `names` had been labelled. No names mean all."""
        if not names:
            return self
        kept, chosen = self.labelled_as(names), self._labels(names)
        ids = [id if label in chosen else UNLABELLED for label, id in enumerate(self.category_ids)]
        dummy = self.dummy and (self.dummy[0], UNLABELLED)
        return replace(self._with_objects(kept), category_ids=tuple(ids), dummy=dummy)

    def _labels(self, names: Sequence[str]) -> list[int]:
        labels = match_names(tuple(map(_plain_name, names)), self.classes)
        missing = [name for name in names if _plain_name(name) not in labels]
        require(not missing, f"{self.source}: has no class named {', '.join(map(repr, missing))}")
        return list(labels.values())

    def _with_objects(self, kept: Tensor) -> Self:
        return self._with_rows(kept.nonzero()[:, 0].numpy(), self.truth.image[kept], len(self))

    def _with_rows(self, rows: np.ndarray, image: Tensor, images: int) -> Self:
        return replace(
            self,
            starts=np.searchsorted(image.numpy(), np.arange(images + 1)),
            truth=replace(self.truth[torch.from_numpy(rows)], image=image),
            origins=self.origins[rows],
            row_of_written=np.arange(len(rows)),
        )

    def with_dummy(self) -> Self:
        """The data under the categories as written, which a model may have been trained on."""
        if self.dummy is None:
            return self
        return replace(
            self,
            classes=(self.dummy[0], *self.classes),
            category_ids=(self.dummy[1], *self.category_ids),
            truth=replace(self.truth, labels=self.truth.labels + 1),
            dummy=None,
        )

    def labelled_classes(self) -> Tensor:
        """[C] whether the annotations cover each class; detections of others cannot be judged."""
        return torch.tensor([id != UNLABELLED for id in self.category_ids])

    def fingerprint(self) -> str:
        """Changes with the labels as written and with the images' names and byte counts."""
        written = self.with_dummy()
        digest = hashlib.sha256(repr(written.classes).encode())
        for path in map(Path, self.paths.tolist()):
            digest.update(f"{path.name} {path.stat().st_size}".encode(errors="surrogateescape"))
        for tensor in written.truth.tensors().values():
            digest.update(tensor.numpy()[self.row_of_written].tobytes())
        return digest.hexdigest()[:16]

    def image_digests(self) -> list[str]:
        """A short name for the contents of each image file."""
        return in_threads(file_digest, map(Path, self.paths.tolist()))

    def pixel_digests(self) -> list[str]:
        """A short name for each image's decoded pixels, which a lossless copy has too."""
        return in_threads(lambda index: pixel_digest(self.image(index)), range(len(self)))

    def summary(self) -> str:
        backgrounds = int((np.diff(self.starts) == 0).sum())
        counts = (
            f"{len(self)} images ({backgrounds} without objects), {len(self.truth)} boxes, "
            f"{len(self.classes)} classes in {self.source}"
        )
        duplicates = len(self.row_of_written) - len(self.truth)
        dropped = [f"dropped {duplicates} duplicate boxes"] if duplicates else []
        return "; ".join([counts, *dropped, *self.notes])


def match_names(names: Sequence[str], classes: Sequence[str]) -> dict[str, int]:
    """Each name's place in `classes`, ignoring case and white space where that is unambiguous."""
    # A first class with the name of a later one is Roboflow's dummy category.
    numbered = list(enumerate(classes))[int(classes[0] in classes[1:]) :]
    alike, index = Counter(map(_loose_name, set(names))), {}
    exact, loose = defaultdict(list), defaultdict(list)
    for label, name in numbered:
        exact[name].append(label)
        loose[_loose_name(name)].append(label)
    for name in names:
        labels = exact[name] or (loose[key] if alike[key := _loose_name(name)] == 1 else [])
        if len(labels) == 1:
            index[name] = labels[0]
    return index


def _loose_name(name: str) -> str:
    """Ultralytics calls a class without a name "class_0", where we call it "0"."""
    return "".join(name.casefold().split()).removeprefix("class_")


def _plain_name(name: str) -> str:
    """One spelling for names that look alike: macOS stores an accent apart from its letter."""
    return unicodedata.normalize("NFC", name.strip())


def _distinct(truth: Truth) -> tuple[np.ndarray, np.ndarray]:
    """The first of each set of equal rows, in order, and for every row its place among those."""
    table = np.column_stack([tensor.numpy() for tensor in truth.tensors().values()])
    rows = table.view(f"V{table.shape[1] * table.itemsize}")[:, 0]
    _, first, inverse = np.unique(rows, return_index=True, return_inverse=True)
    return np.unique(first[inverse], return_inverse=True)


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
