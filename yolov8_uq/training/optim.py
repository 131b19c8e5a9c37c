"""The optimiser, its schedule, and the moving average of the weights."""

import copy
import math
from dataclasses import dataclass
from typing import Literal

import torch
from torch import nn

from yolov8_uq.errors import require
from yolov8_uq.model.detector import Detector


@dataclass(frozen=True)
class OptimizerConfig:
    name: Literal["adamw", "sgd"] = "adamw"
    """AdamW suits small data sets; COCO is trained with Nesterov SGD."""
    lr: float = 0.002
    """The learning rate after warm-up."""
    final_lr_share: float = 0.01
    """The learning rate falls linearly, epoch by epoch, towards this fraction of lr."""
    momentum: float = 0.9
    """SGD's momentum, or AdamW's first beta."""
    weight_decay: float = 0.0005
    """Applied to convolution and linear weights, not to biases or BatchNorm."""
    warmup_epochs: float = 3.0
    """The learning rate rises from 0, and SGD's momentum from 0.8, over this many epochs."""
    warmup_bias_lr: float = 0.0
    """The learning rate that biases start the warm-up at."""
    max_grad_norm: float = 10.0
    """Gradients are clipped to this norm."""

    def __post_init__(self) -> None:
        for name in ("lr", "max_grad_norm"):
            require(0 < getattr(self, name) < math.inf, f"optimizer.{name} must be above 0")
        for name in ("weight_decay", "warmup_epochs", "warmup_bias_lr"):
            require(0 <= getattr(self, name) < math.inf, f"optimizer.{name} must be 0 or more")
        require(0 < self.momentum < 1, "optimizer.momentum must lie between 0 and 1")
        require(0 <= self.final_lr_share <= 1, "optimizer.final_lr_share must lie from 0 to 1")


def build_optimizer(model: nn.Module, config: OptimizerConfig) -> torch.optim.Optimizer:
    learning = [(name, p) for name, p in model.named_parameters() if p.requires_grad]
    biases = [p for name, p in learning if name.endswith("bias")]
    gains = [p for name, p in learning if p.ndim == 1 and not name.endswith("bias")]
    kernels = [p for _, p in learning if p.ndim > 1]
    groups = [
        {"params": kernels, "weight_decay": config.weight_decay, "start_lr": 0.0},
        {"params": gains, "weight_decay": 0.0, "start_lr": 0.0},
        {"params": biases, "weight_decay": 0.0, "start_lr": config.warmup_bias_lr},
    ]
    if config.name == "adamw":
        return torch.optim.AdamW(groups, config.lr, betas=(config.momentum, 0.999), fused=True)
    sgd = torch.optim.SGD(groups, config.lr, config.momentum, nesterov=True, fused=True)
    # The fused kernel would leave these unset if the gradient scaler skipped the first step.
    sgd.state.update({p: {"momentum_buffer": torch.zeros_like(p)} for _, p in learning})
    return sgd


def apply_schedule(
    optimizer: torch.optim.Optimizer, config: OptimizerConfig, epoch: float, epochs: int
) -> None:
    """Set the learning rates for a point in training, given as a fractional `epoch`."""
    lr = config.lr * (1 - (1 - config.final_lr_share) * int(epoch) / epochs)
    warmup_epochs = min(config.warmup_epochs, epochs - 1)
    progress = min(1, epoch / warmup_epochs) if warmup_epochs else 1
    for group in optimizer.param_groups:
        group["lr"] = group["start_lr"] + progress * (lr - group["start_lr"])
        if "momentum" in group:
            group["momentum"] = 0.8 + progress * (config.momentum - 0.8)


class MovingAverage:
    """An exponential moving average (EMA) of a model's state, whose decay rises with time."""

    def __init__(self, model: Detector) -> None:
        self.model = copy.deepcopy(model).eval().requires_grad_(False)
        self._averages, self._live = (
            [tensor for tensor in m.state_dict().values() if tensor.is_floating_point()]
            for m in (self.model, model)
        )

    def update(self, steps_taken: int) -> None:
        decay = 0.9999 * (1 - math.exp(-steps_taken / 2000))
        torch._foreach_lerp_(self._averages, self._live, 1 - decay)
