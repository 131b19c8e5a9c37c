"""One optimiser step, and the state that it changes."""

import inspect
from collections.abc import Sequence
from contextlib import nullcontext
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from yolov8_uq.data.letterbox import network_input
from yolov8_uq.data.loader import Batch
from yolov8_uq.errors import require
from yolov8_uq.hardware import World, resolve_dtype
from yolov8_uq.model.blocks import cast_convolutions
from yolov8_uq.model.detector import Detector
from yolov8_uq.model.head import HeadOutput
from yolov8_uq.seeding import derive_seed, seeded
from yolov8_uq.structures import Targets
from yolov8_uq.training.assigner import assign
from yolov8_uq.training.config import TrainConfig
from yolov8_uq.training.losses import aleatoric_loss, detection_losses
from yolov8_uq.training.optim import MovingAverage, apply_schedule, build_optimizer
from yolov8_uq.training.recipes.base import Recipe

# Torch 2.14 renamed this argument.
_RENAMED = "forward_sync_buffers" in inspect.signature(DistributedDataParallel).parameters
_NO_BUFFER_SYNC: dict[str, Any] = {
    "forward_sync_buffers" if _RENAMED else "broadcast_buffers": False
}


class Objective(nn.Module):
    """Images and targets to unweighted losses: a module, so that DDP sees every parameter used."""

    def __init__(self, model: Detector, recipe: Recipe, config: TrainConfig, world: World) -> None:
        super().__init__()
        self.model, self.recipe, self.config, self.world = model, recipe, config, world
        self.dtype = resolve_dtype(config.precision, world.device)
        self.predict = torch.compile(recipe.predict) if config.compile else recipe.predict

    def forward(self, pixels: Tensor, targets: Targets, epoch: float) -> dict[str, Tensor]:
        images = network_input(pixels, self.dtype)
        with torch.autocast(pixels.device.type, self.dtype, enabled=self.dtype != torch.float32):
            outputs = self.predict(self.model, images)
        each = [self._losses(output, targets) for output in outputs]
        terms = {name: torch.stack([own[name] for own in each]).mean() for name in each[0]}
        return terms | self.recipe.penalties(self.model, images, outputs, epoch)

    def _losses(self, output: HeadOutput, targets: Targets) -> dict[str, Tensor]:
        assignment = assign(output, targets, self.config.loss.min_side_px)
        terms = {}
        if output.class_logits.requires_grad:
            terms = detection_losses(output, targets, assignment, self.world.mean)
        if (head := self.model.aleatoric) and head.training:
            terms["aleatoric"] = aleatoric_loss(
                head, output, targets, assignment, self.config.aleatoric, self.world.mean
            )
        anchors = assignment.quality.new_zeros(len(targets))
        anchors.index_add_(0, assignment.target, assignment.positive.float())
        terms["unmatched"] = (anchors == 0).sum() / max(len(targets), 1)
        return terms


class Learner:
    """A model with its optimiser and its moving average."""

    def __init__(
        self,
        model: Detector,
        recipe: Recipe,
        config: TrainConfig,
        world: World,
        steps_per_epoch: int,
    ) -> None:
        self.config, self.world, self.steps_per_epoch = config, world, steps_per_epoch
        self.model = cast_convolutions(model.to(world.device))
        if config.sync_batchnorm:
            require(world.device.type == "cuda", "sync_batchnorm works only on GPUs")
            nn.SyncBatchNorm.convert_sync_batchnorm(self.model)
        self.average = MovingAverage(self.model)
        self.recipe = recipe.to(world.device)
        objective = Objective(self.model, self.recipe, config, world)
        self.optimizer = build_optimizer(objective, config.optimizer)
        self.dtype = objective.dtype
        self.scaler = torch.GradScaler(world.device.type, enabled=self.dtype == torch.float16)
        self.objective: nn.Module = objective
        if world.size > 1:  # No step reads a buffer, and only the main rank's are saved.
            self.objective = DistributedDataParallel(objective, **_NO_BUFFER_SYNC)
        self.steps_taken = 0

        # Clipping the other heads on their own keeps them from changing the detector's steps.
        heads = [self.model.epistemic, None if config.aleatoric.coupled else self.model.aleatoric]
        learning = [p for p in objective.parameters() if p.requires_grad]
        groups = [[p for p in head.parameters() if p.requires_grad] for head in heads if head]
        apart = {parameter for group in groups for parameter in group}
        groups.append([parameter for parameter in learning if parameter not in apart])
        self.clipped_together = list(filter(None, groups))

    def step(self, batches: Sequence[Batch]) -> dict[str, Tensor]:
        """Learn from this rank's part of a batch. Returns the terms, still on the device."""
        config, device = self.config, self.world.device
        epoch = self.steps_taken / self.steps_per_epoch
        apply_schedule(self.optimizer, config.optimizer, epoch, config.total_epochs)
        for parameters in self.optimizer.param_groups:
            parameters["lr"] *= self.recipe.rate_share(epoch)
        weights = {"box": config.loss.box, "classes": config.loss.classes, "dfl": config.loss.dfl}
        weights |= {"aleatoric": config.aleatoric.weight_at(epoch), "unmatched": 0}

        means: dict[str, Tensor] = {}
        with seeded(derive_seed(config.seed, "dropout", self.steps_taken, self.world.rank), device):
            for number, (pixels, targets) in enumerate(batches, 1):
                with self._gradients_shared(number == len(batches)):
                    on_device = (x.to(device, non_blocking=True) for x in (pixels, targets))
                    terms = self.objective(*on_device, epoch)
                    loss = torch.stack([weights.get(n, 1) * terms[n] for n in terms]).sum()
                    # YOLOv8's learning rates are meant for the sum over a batch, not the mean.
                    self.scaler.scale(loss * (config.batch_size / len(batches))).backward()
                for name, term in terms.items():
                    means[name] = means.get(name, 0) + term.detach() / len(batches)

        self.scaler.unscale_(self.optimizer)
        for group in self.clipped_together:
            nn.utils.clip_grad_norm_(group, config.optimizer.max_grad_norm, foreach=True)
        self.scaler.step(self.optimizer)
        self.scaler.update()
        self.optimizer.zero_grad()
        self.steps_taken += 1
        self.average.update(self.steps_taken)
        return means

    def _gradients_shared(self, shared: bool) -> Any:
        if isinstance(self.objective, DistributedDataParallel) and not shared:
            return self.objective.no_sync()
        return nullcontext()

    def state_dict(self) -> dict[str, Any]:
        """All but the averaged weights, which are the checkpoint's model."""
        return {
            "steps_taken": self.steps_taken,
            "live_weights": self.model.state_dict(),
            "recipe": self.recipe.state_dict(),
            "optimizer": self.optimizer.state_dict(),
            "scaler": self.scaler.state_dict(),
        }

    def restore(self, checkpoint: dict[str, Any]) -> None:
        state = checkpoint["training"]["learner"]
        self.steps_taken = state["steps_taken"]
        pairs = (self.model, state["live_weights"]), (self.average.model, checkpoint["weights"])
        for model, weights in pairs:  # Version 1 could hold an epistemic head beside new draws.
            model.load_state_dict({name: weights[name] for name in model.state_dict()})
        self.average.model.draws = checkpoint["draws"]
        self.recipe.load_state_dict(state.get("recipe", {}))
        self.optimizer.load_state_dict(state["optimizer"])
        if state["scaler"]:
            self.scaler.load_state_dict(state["scaler"])
