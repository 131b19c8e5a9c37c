"""The settings of a training run."""

from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Literal, Self

from yolov8_uq.data.augment import AugmentConfig
from yolov8_uq.data.letterbox import check_image_size
from yolov8_uq.errors import require
from yolov8_uq.hardware import Precision
from yolov8_uq.model.dropout import DropoutSettings
from yolov8_uq.model.spec import Size
from yolov8_uq.settings import plain
from yolov8_uq.training.losses import AleatoricConfig, LossConfig
from yolov8_uq.training.optim import OptimizerConfig
from yolov8_uq.training.recipes import Recipes

# These may differ when a run is resumed. Data, weights and teachers are compared by content, so
# that they may move.
_INCIDENTAL = (
    *("device", "workers", "compile", "validate_every"),
    *("data", "out", "weights", "distill.teacher"),
)


@dataclass(frozen=True)
class TrainConfig(Recipes):
    """Train a detector or an ensemble. Run the same command again to resume."""

    data: Path
    """A data.yaml, a COCO JSON file, or the root folder of a COCO, YOLO or VOC data set."""
    out: Path
    """The run's folder."""
    train_split: str = "train"
    """The split to learn from."""
    val_split: str | None = "val"
    """The split to validate on, if the data set has it."""
    white_level: int | None = None
    """The value of white in 16-bit images, such as 4095 for 12 bits; by default 65535."""
    size: Size | None = None
    """The model's size; by default that of weights, or n."""
    weights: Path | None = None
    """Start from this run or checkpoint, ours or Ultralytics', instead of from scratch."""
    freeze: Literal["nothing", "trunk", "detector"] = "nothing"
    """With weights: train only the head (trunk), or only what is added to it (detector)."""
    epochs: int | None = None
    """Passes over the training images; by default 100, or 10 with freeze."""
    image_size: int | None = None
    """The side of a training image in px; by default that of weights, or 640."""
    batch_size: int = 16
    """Images per optimiser step, over all ranks together."""
    accumulate: int = 1
    """Passes that each rank splits its part of a batch into, to save memory."""
    seed: int = 0
    """Decides initialisation, order, augmentation and dropout."""
    members: int = 1
    """Train an ensemble: member i has seed + i and the folder out/member_i."""
    member: int | None = None
    """Train only this member, counted from 0, as one task of a job array."""
    validate_every: int = 5
    """Epochs between validations. The last epoch is always validated."""
    device: str = "auto"
    """auto, cpu, cuda or cuda:N."""
    precision: Precision = "auto"
    """The network's number type; auto is the fastest that the hardware has natively."""
    compile: bool = False
    """Use torch.compile."""
    sync_batchnorm: bool = False
    """Compute BatchNorm statistics over all ranks (GPUs only)."""
    workers: int | None = None
    """Loader processes per rank; by default none on a CPU and one per core on a GPU."""
    optimizer: OptimizerConfig = OptimizerConfig()
    augment: AugmentConfig = AugmentConfig()
    loss: LossConfig = LossConfig()
    aleatoric: AleatoricConfig = AleatoricConfig()
    dropout: DropoutSettings = DropoutSettings()

    def __post_init__(self) -> None:
        super().__post_init__()
        require(self.total_epochs >= 1, "epochs must be at least 1")
        for name in ("batch_size", "accumulate", "members", "validate_every"):
            require(getattr(self, name) >= 1, f"{name} must be at least 1")
        if self.image_size is not None:
            check_image_size(self.image_size)
        require(self.workers is None or self.workers >= 0, "workers cannot be negative")
        require(
            self.member is None or 0 <= self.member < self.members,
            f"member must lie from 0 to {self.members - 1}, as members is {self.members}",
        )
        require(self.weights or self.freeze == "nothing", "freeze needs weights to start from")
        if self.freeze == "detector":
            learns = self.aleatoric.head != "none" or self.chosen()
            require(learns, "freeze: detector leaves nothing to train")
            require(self.members == 1, "members of a frozen detector would all detect the same")
            require(not self.aleatoric.coupled, "a frozen detector cannot be aleatoric.coupled")
            require(not self.dropout.given, "a frozen detector cannot learn with dropout")

    @property
    def total_epochs(self) -> int:
        default = 100 if self.freeze == "nothing" else 10
        return default if self.epochs is None else self.epochs

    def runs(self) -> list[Self]:
        """These settings once for each member that they ask for."""
        chosen = range(self.members) if self.member is None else [self.member]
        return [replace(self, member=member) for member in chosen]

    def alone(self) -> Self:
        """The settings of `member` as a run of its own."""
        if self.members == 1 or self.member is None:
            return replace(self, member=None)
        out, seed = self.out / f"member_{self.member}", self.seed + self.member
        return replace(self, out=out, seed=seed, members=1, member=None)

    def decisive(self) -> dict[str, Any]:
        """The settings that decide the result, under their dotted names."""
        flat: dict[str, Any] = {}
        for name, value in plain(self).items():
            if isinstance(value, dict):
                flat |= {f"{name}.{inner}": v for inner, v in value.items()}
            else:
                flat[name] = value
        return {name: value for name, value in flat.items() if name not in _INCIDENTAL}
