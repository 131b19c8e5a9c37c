"""The training loop."""

import logging
import time
from collections.abc import Iterator
from contextlib import ExitStack
from dataclasses import replace
from itertools import islice, product
from multiprocessing.pool import AsyncResult, ThreadPool
from pathlib import Path

import torch
from torch import Tensor
from torch.utils.tensorboard import SummaryWriter
from tqdm import tqdm

from yolov8_uq.data.dataset import Dataset
from yolov8_uq.data.formats import load_for_training
from yolov8_uq.data.letterbox import network_input
from yolov8_uq.data.loader import Batch, TrainingBatches, default_workers, in_workers
from yolov8_uq.errors import InputError, require
from yolov8_uq.files import check_folder
from yolov8_uq.hardware import World, resolve_device
from yolov8_uq.model.checkpoint import read_checkpoint
from yolov8_uq.model.runs import checkpoint_of
from yolov8_uq.process import attribute_set, reusing_freed_memory
from yolov8_uq.provenance import record_run
from yolov8_uq.seeding import derive_seed, seeded
from yolov8_uq.training.config import TrainConfig
from yolov8_uq.training.initial import initial_model
from yolov8_uq.training.recipes.base import Run
from yolov8_uq.training.run_folder import RunFolder
from yolov8_uq.training.step import Learner
from yolov8_uq.training.validation import validate

log = logging.getLogger(__name__)

_STEPS_BETWEEN_CHECKS = 50  # Reading the losses waits for the device, so it is done rarely.


class DivergedError(InputError):
    """The loss or the weights stopped being finite."""


@reusing_freed_memory()
def train(config: TrainConfig, world: World | None = None) -> list[Path]:
    """Train, resume or skip each run that `config` asks for. Returns their checkpoints."""
    world = world or World(resolve_device(config.device))
    shards = world.size * config.accumulate
    require(
        config.batch_size % shards == 0,
        f"batch_size {config.batch_size} must be a multiple of ranks x accumulate, here {shards}",
    )
    _check_out(config)
    config = replace(config, weights=config.weights and checkpoint_of(config.weights))
    training, validation = _load_data(config)
    # Reading every image takes minutes on a large data set, so training does not wait for it.
    with ThreadPool(1) as background:
        digests = background.apply_async(training.image_digests if world.is_main else list)
        return [_run(run, training, digests, validation, world) for run in config.runs()]


def _check_out(config: TrainConfig) -> None:
    """Other commands take a folder as one model or as an ensemble, so it must not hold both."""
    check_folder(config.out)
    pattern, other = ("member_*", "an ensemble") if config.members == 1 else ("last.pt", "one run")
    require(not any(config.out.glob(pattern)), f"{config.out}: holds {other}; choose another out")


def _load_data(config: TrainConfig) -> tuple[Dataset, Dataset | None]:
    val_split = None if config.freeze == "detector" else config.val_split
    if config.val_split not in (val_split, "val"):
        log.warning("val_split is not used, because a frozen detector's mAP cannot change")
    training, validation = load_for_training(config.data, config.train_split, val_split)
    if training.dummy and (started := sorted(config.out.glob("**/last.pt"))):
        # A run that took Roboflow's dummy category for a class must keep it in order to resume.
        spec = read_checkpoint(started[0], lazily=True).get("spec", {})
        if spec.get("classes") == training.with_dummy().classes:
            training = training.with_dummy()
    return training, validation


def _run(
    config: TrainConfig,
    training: Dataset,
    digests: AsyncResult[list[str]],
    validation: Dataset | None,
    world: World,
) -> Path:
    place = (config.member, config.members) if config.members > 1 else (None, None)
    config = config.alone()
    model = initial_model(config, training)
    training = training.with_classes(model.spec.classes)
    validation = validation and validation.with_classes(model.spec.classes)
    size, epochs = config.image_size or model.spec.image_size, config.total_epochs
    config = replace(config, size=model.spec.size, image_size=size, epochs=epochs)
    shards = world.size * config.accumulate
    batches = TrainingBatches(
        training, config.augment, size, config.batch_size, epochs, config.seed, shards
    )
    run = Run(epochs, training.trainable_boxes(), config.loss.min_side_px, config.precision, world)
    with seeded(derive_seed(config.seed, "recipe")):
        recipe = config.recipe(model, run)
    learner = Learner(model, recipe, config, world, batches.steps_per_epoch)
    folder = RunFolder(config, training, digests, recipe, *place)

    with ExitStack() as stack:
        if world.is_main:
            stack.enter_context(folder.writing())
        if checkpoint := folder.open():
            learner.restore(checkpoint)
        done = len(folder.history)
        require(
            len(set(world.gather(done))) == 1,
            f"{config.out}: the ranks see different checkpoints; use a folder that all can read",
        )
        if done == epochs:
            log.info("%s is finished", folder.checkpoint)
            return folder.checkpoint
        log.info("%s %s at epoch %d", "Resuming" if done else "Starting", config.out, done + 1)
        if world.is_main:
            setting = {
                "device": str(world.device),
                "ranks": world.size,
                "dtype": str(learner.dtype),
            }
            record_run(config.out, config, **setting, threads=torch.get_num_threads())
            curves = stack.enter_context(SummaryWriter(str(config.out), purge_step=done + 1))

        workers = default_workers(world.device) if config.workers is None else config.workers
        stream = _stream(batches, learner.steps_taken, config.accumulate, world, workers)
        for epoch in range(done + 1, epochs + 1):
            with attribute_set(torch.backends.cudnn, "benchmark", True):  # Batches have one shape.
                results = _epoch(learner, stream, f"epoch {epoch}/{epochs}")
            recipe.after_epoch(model, epoch)
            if epoch == epochs:
                _store_draws(learner, replace(batches, shards=1))
            if validation and (epoch % config.validate_every == 0 or epoch == epochs):
                results |= validate(learner.average.model, validation, world, workers)
            if world.is_main:
                folder.save(learner, {"epoch": epoch, **results})
                for name, value in results.items():
                    curves.add_scalar(name, value, epoch)
            log.info("epoch %d  %s", epoch, "  ".join(f"{k} {v:.4g}" for k, v in results.items()))
    world.barrier()
    return folder.checkpoint


def _stream(
    batches: TrainingBatches, first_step: int, accumulate: int, world: World, workers: int
) -> Iterator[Batch]:
    """This rank's batches to the end of training, so that workers load across epochs."""
    steps = range(first_step, batches.epochs * batches.steps_per_epoch)
    shards = range(world.rank * accumulate, (world.rank + 1) * accumulate)
    return in_workers(batches, product(steps, shards), workers, world.device.type == "cuda")


def _store_draws(learner: Learner, batches: TrainingBatches) -> None:
    averaged, device = learner.average.model, learner.world.device

    def images() -> Iterator[Tensor]:
        for step in range(batches.steps_per_epoch):
            yield network_input(batches[step, 0].pixels.to(device))

    with seeded(derive_seed(batches.seed, "draws"), device):
        averaged.draws = learner.recipe.draws(averaged, learner.model, images) or averaged.draws


def _epoch(learner: Learner, stream: Iterator[Batch], title: str) -> dict[str, float]:
    world, steps, start = learner.world, learner.steps_per_epoch, time.perf_counter()
    sums: dict[str, Tensor] = {}
    with tqdm(total=steps, desc=title, leave=False, disable=None if world.is_main else True) as bar:
        for step in range(1, steps + 1):
            terms = learner.step(list(islice(stream, learner.config.accumulate)))
            # Once a term is lost, keep the sums as they are, so that only the culprit is named.
            healthy = torch.stack(list((sums or terms).values())).isfinite().all() | (not sums)
            sums = {
                name: sums.get(name, 0) + term.where(healthy, 0) for name, term in terms.items()
            }
            if world.device.type == "cpu" or step % _STEPS_BETWEEN_CHECKS == 0 or step == steps:
                means = _checked_means(sums, step, learner)
                bar.set_postfix(means, refresh=False)
            bar.update()
    weights = [tensor.isfinite().all() for tensor in learner.model.state_dict().values()]
    _require_finite([] if torch.stack(weights).all() else ["weights"], learner)
    speed = steps * learner.config.batch_size / (time.perf_counter() - start)
    return {**means, "lr": learner.optimizer.param_groups[0]["lr"], "images_per_second": speed}


def _checked_means(sums: dict[str, Tensor], steps: int, learner: Learner) -> dict[str, float]:
    """The terms' means over steps and ranks. All ranks see the same, so all stop together."""
    means = learner.world.mean(torch.stack(list(sums.values())) / steps).cpu()
    lost = [f"{name} loss" for name, mean in zip(sums, means, strict=True) if not mean.isfinite()]
    _require_finite(lost, learner)
    return dict(zip(sums, means.tolist(), strict=True))


def _require_finite(lost: list[str], learner: Learner) -> None:
    if lost:
        epoch = -(-learner.steps_taken // learner.steps_per_epoch)
        kept = f"last.pt holds epoch {epoch - 1}" if epoch > 1 else "nothing was saved"
        raise DivergedError(
            f"{learner.config.out}: non-finite {' and '.join(lost)} in epoch {epoch}; {kept}. "
            "Try a lower optimizer.lr, or precision float32"
        )
