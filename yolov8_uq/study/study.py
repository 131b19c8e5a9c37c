"""A study's folder, from which everything after sampling works without weights or a network."""

import json
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

from yolov8_uq.calibration import Calibration
from yolov8_uq.data.corruptions import Condition
from yolov8_uq.data.dataset import Dataset
from yolov8_uq.data.formats import load_dataset
from yolov8_uq.errors import require
from yolov8_uq.files import write_text
from yolov8_uq.metrics.judgement import Judgement
from yolov8_uq.predictor import InferenceConfig
from yolov8_uq.settings import plain
from yolov8_uq.structures import Detections
from yolov8_uq.study.store import SampleStore
from yolov8_uq.uncertainty.fusion import FusionConfig

VERSION = 1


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

    @property
    def fusion_confidence(self) -> float:
        return self.config.fusion_confidence(self.calibration)

    def judge(self, condition: Condition) -> Judgement:
        """The detections that the method's predictor gives, beside the truth."""
        parts = [self.config.fuse(s, self.calibration) for s in self.store.samples(condition)]
        raw = Detections.merge(parts)
        return Judgement.of(raw, self.dataset, self.calibration, self.config.confidence)


@dataclass(frozen=True)
class Study:
    folder: Path
    data: Path
    split: str
    dataset: Dataset
    conditions: list[Condition]
    methods: list[Method]

    def save(self) -> None:
        index = {
            "version": VERSION,
            "data": str(self.data.absolute()),
            "split": self.split,
            "fingerprint": self.dataset.fingerprint(),
            "conditions": self.conditions,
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
        }

    @staticmethod
    def scored_on(folder: Path) -> tuple[Path, str] | None:
        """The data and the split of the study in `folder`, if it holds one."""
        if not (file := folder / "study.json").is_file():
            return None
        index = json.loads(file.read_bytes())
        return Path(index["data"]), index["split"]

    @classmethod
    def open(cls, folder: Path, data: Path | None = None) -> Self:
        """`data` is where the data set lies now, if it has moved."""
        file = folder / "study.json"
        require(
            file.is_file(), f"{folder}: holds no finished evaluation; give evaluate's out folder"
        )
        index = json.loads(file.read_bytes())
        require(index["version"] <= VERSION, f"{file}: this format needs a newer yolov8_uq")
        data = data or Path(index["data"])
        dataset = load_dataset(data, index["split"])
        require(
            dataset.fingerprint() == index["fingerprint"],
            f"{data}: has changed since {folder} was scored; run evaluate again",
        )
        methods = [
            Method(
                name=m["name"],
                store=SampleStore(folder / m["store"], m["chunks"]),
                dataset=dataset.with_classes(m["classes"]),
                config=InferenceConfig(
                    **m["config"] | {"fusion": FusionConfig(**m["config"]["fusion"])}
                ),
                calibration=m["calibration"] and Calibration.load(folder / m["calibration"]),
                samples_per_image=m["samples_per_image"],
                aleatoric_source=m["aleatoric_source"],
                checkpoints=tuple(m["checkpoints"]),
            )
            for m in index["methods"]
        ]
        conditions = [Condition(*condition) for condition in index["conditions"]]
        return cls(folder, data, index["split"], dataset, conditions, methods)
