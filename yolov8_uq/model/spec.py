"""Everything needed to rebuild a detector, apart from its weights."""

from dataclasses import dataclass
from typing import Literal, NamedTuple

from yolov8_uq.data.letterbox import check_image_size
from yolov8_uq.errors import require
from yolov8_uq.model.dropout import DropoutConfig
from yolov8_uq.ops.boxes import Coordinates

Size = Literal["n", "s", "m", "l", "x"]
STRIDES = (8, 16, 32)
DFL_BINS = 16


class Scale(NamedTuple):
    """The channels at strides 2, 4, 8, 16 and 32, and the bottlenecks in a shallow C2f block."""

    widths: tuple[int, int, int, int, int]
    depth: int


SCALES: dict[Size, Scale] = {
    "n": Scale((16, 32, 64, 128, 256), depth=1),
    "s": Scale((32, 64, 128, 256, 512), depth=1),
    "m": Scale((48, 96, 192, 384, 576), depth=2),
    "l": Scale((64, 128, 256, 512, 512), depth=3),
    "x": Scale((80, 160, 320, 640, 640), depth=3),
}


@dataclass(frozen=True)
class ModelSpec:
    classes: tuple[str, ...]
    size: Size = "n"
    image_size: int = 640
    """The longer side that the model was trained at, and predicts at by default."""
    aleatoric: Coordinates | None = "edges"
    """What the aleatoric head predicts variances of; None for a model without that head."""
    epistemic: bool = False
    """Whether it has a head that predicts what a sampler would say, learned by distillation."""
    dropout: DropoutConfig | None = None
    category_ids: tuple[int | str, ...] | None = None
    """Each class's id in the training annotations, for export."""
    class_width: int | None = None
    """Channels of the class towers, where inherited from a model with other classes."""
    sppf_activation: bool = True
    """False for checkpoints whose SPPF block has no activation after its first convolution."""

    def __post_init__(self) -> None:
        require(self.classes, "a model needs at least one class")
        require(self.size in SCALES, f"size must be one of {', '.join(SCALES)}, not {self.size!r}")
        check_image_size(self.image_size)
