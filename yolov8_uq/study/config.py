"""The settings of an evaluation."""

from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Literal

from yolov8_uq.data.corruptions import SEVERITIES, Condition, conditions
from yolov8_uq.errors import require
from yolov8_uq.metrics.coco_map import Backend
from yolov8_uq.settings import part_of, several
from yolov8_uq.study.sources import SourceConfig
from yolov8_uq.uncertainty.methods import MethodConfig
from yolov8_uq.uncertainty.rules import FusionConfig


@dataclass(frozen=True, kw_only=True)
class StudyMethod(MethodConfig):
    detections: tuple[Path, ...] | Path = ()
    """COCO results files, in the place of weights."""
    fusion: FusionConfig | None = None
    """This method's own fusion, in the place of the study's."""


@dataclass(frozen=True, kw_only=True)
class StudyConfig(SourceConfig):
    """Score methods on clean and corrupted images. Run the same command again to resume."""

    out: Path
    """The study's folder. Methods that it holds under other names stay in the results."""
    name: str | None = None
    """The name of the method that weights gives; by default its sampler's, such as ensemble."""
    methods: dict[str, StudyMethod] = field(default_factory=dict)
    """Several methods by name, each with its own weights, sampling, fusion and calibration."""
    classes: tuple[str, ...] | str = ()
    """Score only these classes, for every method in out. Stored samples are used again."""
    images: int | Path | None = None
    """Score only this many images, chosen at random, or those that this text file lists."""
    corruptions: tuple[str, ...] | str = ()
    """Names of corruptions, or the groups thesis (4), benchmark (15) and all (19)."""
    severities: tuple[int, ...] | int = SEVERITIES
    """From 1 to 5. Clean images are always scored."""
    resamples: int = 500
    """Bootstrap resamples of the images, behind each interval."""
    pdq_truth: Literal["masks", "boxes"] = "masks"
    """What PDQ takes as an object's pixels. An object without a mask always counts by its box."""
    map_backend: Backend = "hotcoco"
    """Who computes mAP; pycocotools is the slower reference."""
    workers: int | None = None
    """Processes per rank that read and corrupt images; by default none on a CPU."""

    def __post_init__(self) -> None:
        super().__post_init__()
        self.conditions()
        require(self.resamples >= 0, "resamples cannot be negative")
        require(not isinstance(self.images, int) or self.images > 0, "images must be at least 1")
        require(self.workers is None or self.workers >= 0, "workers cannot be negative")
        require(
            not (self.methods and self.has_own_method),
            "with methods, each method takes its own weights, dropout, samples and calibration",
        )

    @property
    def has_own_method(self) -> bool:
        """Whether any setting of a method is given outside `methods`."""
        return bool(part_of(self, MethodConfig) != MethodConfig() or self.detections or self.name)

    def pipelines(self) -> dict[str, SourceConfig]:
        """Each method's complete settings, by name. The name is empty where none was given."""
        own = part_of(self, SourceConfig)
        pipelines = {
            name: replace(own, **vars(replace(method, fusion=method.fusion or self.fusion)))
            for name, method in self.methods.items()
        }
        return pipelines or {self.name or "": own}

    def conditions(self) -> list[Condition]:
        return conditions(several(self.corruptions), several(self.severities))
