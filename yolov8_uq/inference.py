"""The settings of inference, and the steps after the network that they decide."""

from dataclasses import dataclass, replace
from os import PathLike
from pathlib import Path
from typing import Any, Literal, Self

from torch import Tensor

from yolov8_uq.calibration import Calibrated, Calibration
from yolov8_uq.data.images import check_white_level
from yolov8_uq.data.letterbox import check_image_size
from yolov8_uq.errors import require
from yolov8_uq.hardware import Precision
from yolov8_uq.structures import Boxes, Context, Detections, Samples
from yolov8_uq.uncertainty.fusion import NMS_IOU, fuse, fuse_by_label
from yolov8_uq.uncertainty.rules import FusionConfig


@dataclass(frozen=True, kw_only=True)
class InferenceConfig:
    confidence: float = 0.25
    """Report detections whose raw score is above this."""
    min_probability: float | None = None
    """With a calibration, report only detections that are correct with at least this probability.
    By default it is the calibration's own threshold, if that was fitted to a target.
    """
    nms_iou: float = NMS_IOU
    """A box suppresses the weaker boxes of its class that it overlaps by more than this."""
    max_boxes: int | None = None
    """The most boxes of one sample, and the most detections of one image; by default no limit."""
    image_size: int | None = None
    """The longer side in px; by default what the model was trained at."""
    padding: Literal["least", "square"] = "least"
    """Pad each image to the next multiple of 32, or to a square."""
    batch_size: int | None = None
    """Images per pass; by default what suits the device. Results do not depend on it."""
    precision: Precision = "float32"
    """The network's number type. Everything after the network is float32."""
    seed: int = 0
    """With an image's pixels, decides its dropout masks."""
    white_level: int | None = None
    """The value of white in 16-bit images, such as 4095 for 12 bits; by default the full range."""
    fusion: FusionConfig = FusionConfig()

    def __post_init__(self) -> None:
        require(0 <= self.confidence < 1, f"confidence must lie from 0 to 1: {self.confidence}")
        require(0 <= (self.min_probability or 0) <= 1, "min_probability must lie from 0 to 1")
        require(0 < self.nms_iou <= 1, "nms_iou must be above 0 and at most 1")
        require(self.max_boxes is None or self.max_boxes >= 1, "max_boxes must be at least 1")
        require(self.batch_size is None or self.batch_size >= 1, "batch_size must be at least 1")
        require(self.padding in ("least", "square"), "padding must be least or square")
        check_white_level(self.white_level)
        if self.image_size is not None:
            check_image_size(self.image_size)

    def fusion_confidence(self, calibration: Calibration | None) -> float:
        """A calibration needs the weaker boxes that it was fitted beside, whatever is reported."""
        return calibration.confidence if calibration else self.confidence

    def sample_threshold(self, calibration: Calibration | None) -> float:
        """The score above which a sample's boxes are kept."""
        return self.fusion.sample_threshold(self.fusion_confidence(calibration))

    def fuse(self, samples: Samples, calibration: Calibration | None = None) -> Detections:
        """The raw detections: those to report, or those that `calibration` is to be applied to."""
        confidence = self.fusion_confidence(calibration)
        return fuse(samples, self.fusion, confidence, self.max_boxes, self.nms_iou)

    def fuse_weak(self, samples: Samples) -> Boxes:
        return fuse_by_label(samples, replace(self.fusion, consensus=0), None, self.nms_iou)

    def calibrate(
        self, raw: Detections, calibration: Calibration, sizes: Tensor, context: Context | None
    ) -> Calibrated:
        return calibration.apply(raw, sizes, context, self.confidence, self.min_probability)

    def with_calibration(
        self, calibration: Calibration | str | PathLike[str] | None, identity: dict[str, Any]
    ) -> tuple[Self, Calibration | None]:
        """Open and check a calibration. One that has a threshold brings its own confidence."""
        if not calibration:
            require(self.min_probability is None, "min_probability needs a calibration")
            return self, None
        if not isinstance(calibration, Calibration):
            calibration = Calibration.load(Path(calibration))
        has_threshold = calibration.min_probability or self.min_probability is not None
        is_default = self.confidence == InferenceConfig.confidence
        confidence = calibration.confidence if has_threshold and is_default else self.confidence
        calibration.check(identity, confidence)
        return replace(self, confidence=confidence), calibration

    def fusion_identity(self) -> dict[str, Any]:
        fusion = {f"fusion.{name}": value for name, value in vars(self.fusion).items()}
        return {"nms_iou": self.nms_iou, **fusion}
