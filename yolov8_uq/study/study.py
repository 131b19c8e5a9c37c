"""A study's folder, from which everything after sampling works without weights or a network."""

import hashlib
import json
import logging
from collections import defaultdict
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Self

import numpy as np

from yolov8_uq.calibration import Calibration
from yolov8_uq.data.corruptions import Condition
from yolov8_uq.data.dataset import Dataset
from yolov8_uq.data.formats import load_dataset
from yolov8_uq.errors import InputError, require
from yolov8_uq.files import write_text
from yolov8_uq.inference import InferenceConfig
from yolov8_uq.metrics.judgement import Judgement
from yolov8_uq.predictor import needs_context
from yolov8_uq.settings import from_plain, plain
from yolov8_uq.structures import Detections
from yolov8_uq.study.store import SampleStore

log = logging.getLogger(__name__)

VERSION = 2
_CHOICES = ("unknown_classes", "class_subset", "image_subset")


@dataclass(frozen=True)
class Method:
    name: str
    store: SampleStore
    dataset: Dataset
    """The study's data under this method's classes."""
    config: InferenceConfig
    calibration: Calibration | None
    samples_per_image: int
    aleatoric_source: str
    checkpoints: tuple[str, ...]
    conditions: list[Condition]

    @property
    def fusion_confidence(self) -> float:
        return self.config.fusion_confidence(self.calibration)

    def judge(self, condition: Condition) -> Judgement:
        """The detections that the method's predictor gives, beside the truth."""
        parts = self.store.apply(lambda s: self.config.fuse(s, self.calibration), condition)
        raw = Detections.merge(parts)
        if not self.calibration:
            return Judgement.of(raw, self.dataset)
        context = self.store.context(condition) if needs_context(self.calibration) else None
        calibrated = self.config.calibrate(raw, self.calibration, self.dataset.sizes, context)
        return Judgement.of(raw, self.dataset, calibrated)


@dataclass(frozen=True)
class Study:
    folder: Path
    data: Path
    split: str
    dataset: Dataset
    methods: list[Method]
    images: str | None = None
    """From `images_digest`. Version 1 has none."""
    unknown_classes: tuple[str, ...] = ()
    class_subset: tuple[str, ...] = ()
    image_subset: tuple[int, ...] = ()
    """Which of the split's images `dataset` holds. An empty subset means all."""

    def scored(self, dataset: Dataset) -> Dataset:
        """`dataset` with only the objects that the methods are expected to find."""
        return dataset.with_unknown(self.unknown_classes).with_only(self.class_subset)

    @property
    def conditions(self) -> list[Condition]:
        """Those that any method was scored under."""
        return list(dict.fromkeys(c for method in self.methods for c in method.conditions))

    def save(self) -> None:
        index = {
            "version": VERSION,
            "data": str(self.data.absolute()),
            "split": self.split,
            "fingerprint": self.dataset.fingerprint(),
            "images": self.images,
            **{name: getattr(self, name) for name in _CHOICES},
            "white_level": self.dataset.white_level,
            "methods": [self._describe(number, m) for number, m in enumerate(self.methods)],
        }
        write_text(self.folder / "study.json", json.dumps(index, indent=1))

    def _describe(self, number: int, method: Method) -> dict[str, Any]:
        calibration = f"calibrations/{number}.json" if method.calibration else None
        if method.calibration and calibration:
            method.calibration.save(self.folder / calibration)
        return {
            "name": method.name,
            "store": method.store.folder.relative_to(self.folder).as_posix(),
            "chunks": method.store.chunks,
            "classes": method.dataset.classes,
            "config": plain(method.config),
            "calibration": calibration,
            "samples_per_image": method.samples_per_image,
            "aleatoric_source": method.aleatoric_source,
            "checkpoints": method.checkpoints,
            "conditions": method.conditions,
        }

    @classmethod
    def open(cls, folder: Path, data: Path | None = None) -> Self:
        """`data` is where the data set lies now, if it has moved."""
        index = _read_index(folder)
        require(index, f"{folder}: holds no finished evaluation; give evaluate's out folder")
        data = data or Path(index["data"])
        dataset = load_dataset(data, index["split"], index["white_level"])
        if (subset := index["image_subset"]) and subset[-1] < len(dataset):
            dataset = dataset.select(subset)
        require(
            dataset.fingerprint() == index["fingerprint"]
            and index["images"] in (None, images_digest(dataset.image_digests())),
            f"{data}: has changed since {folder} was scored; run evaluate again",
        )
        choices = (tuple(index[name]) for name in _CHOICES)
        study = cls(folder, data, index["split"], dataset, [], index["images"], *choices)
        scored = study.scored(dataset)
        return replace(study, methods=[_method(m, folder, scored) for m in index["methods"]])

    def earlier_methods(self) -> list[Method]:
        """The methods that the folder already holds, if their samples are of these images.

        A study may gain methods and conditions, but scores on other data belong elsewhere.
        """
        if not (index := _read_index(self.folder)):
            return []
        scored, subset = Path(index["data"]), tuple(index["image_subset"])
        same_labels = index["fingerprint"] == self.dataset.fingerprint()
        pixels = self.images, self.dataset.white_level
        same = (index["images"], index["white_level"]) == pixels if index["images"] else same_labels
        same_place = not scored.exists() or scored.resolve() == self.data.resolve()  # It may move.
        same_split = (index["split"], subset) == (self.split, self.image_subset)
        some = f"{len(subset)} images of " if subset else ""
        require(
            same_split and (same_place or (same and same_labels)),
            f"{self.folder}: holds the scores on {some}split {index['split']!r} of {scored}; "
            "choose another out",
        )
        if not same:
            names = ", ".join(entry["name"] for entry in index["methods"])
            log.warning("The images have changed, so the earlier results no longer hold: %s", names)
        known = self.scored(self.dataset)
        return [_method(entry, self.folder, known) for entry in index["methods"] if same]


def choose_images(dataset: Dataset, images: int | Path | None) -> tuple[int, ...]:
    """A fixed random choice of so many, or those that a file names, one on each line."""
    if images is None:
        return ()
    if isinstance(images, int):
        chosen = set(np.random.default_rng(0).permutation(len(dataset))[:images].tolist())
    else:
        require(images.is_file(), f"{images}: no such file; images takes a number or a text file")
        named = defaultdict(list)
        for index, path in enumerate(dataset.paths.tolist()):
            parts = Path(path).absolute().as_posix().split("/")
            for name in {dataset.name(index), *("/".join(parts[n:]) for n in range(len(parts)))}:
                named[name].append(index)
        chosen = set()
        text = images.read_text("utf-8-sig", errors="surrogateescape")
        for line in filter(None, map(str.strip, text.splitlines())):
            found = named[line.replace("\\", "/").removeprefix("./")]
            require(
                len(found) == 1, f"{images}: {len(found)} images of the split match {line!r:.80}"
            )
            chosen.update(found)
        require(chosen, f"{images}: lists no image")
    return tuple(sorted(chosen)) if len(chosen) < len(dataset) else ()


def images_digest(file_digests: list[str]) -> str:
    return hashlib.sha256(" ".join(file_digests).encode()).hexdigest()[:16]


def _read_index(folder: Path) -> dict[str, Any]:
    if not (file := folder / "study.json").is_file():
        return {}
    try:
        index: dict[str, Any] = json.loads(file.read_bytes())
        version, methods = index["version"], index["methods"]
    except (ValueError, KeyError, TypeError):
        raise InputError(f"{file}: damaged, or not written by yolov8_uq") from None
    require(version <= VERSION, f"{file}: this format needs a newer yolov8_uq")
    if version == 1:  # All methods had the same conditions.
        methods = [method | {"conditions": index["conditions"]} for method in methods]
        index |= {"methods": methods, "images": None, "white_level": None}
    return dict.fromkeys(_CHOICES, ()) | index


def _method(entry: dict[str, Any], folder: Path, dataset: Dataset) -> Method:
    return Method(
        name=entry["name"],
        store=SampleStore(folder / entry["store"], entry["chunks"]),
        dataset=dataset.with_classes(entry["classes"]),
        config=from_plain(InferenceConfig, entry["config"]),
        calibration=entry["calibration"] and Calibration.load(folder / entry["calibration"]),
        samples_per_image=entry["samples_per_image"],
        aleatoric_source=entry["aleatoric_source"],
        checkpoints=tuple(entry["checkpoints"]),
        conditions=[Condition(*condition) for condition in entry["conditions"]],
    )
