"""The training loop."""

import logging
import time
from collections.abc import Iterator
from contextlib import ExitStack, nullcontext
from dataclasses import replace
from itertools import islice, product
from math import isfinite
from multiprocessing.pool import ThreadPool
from pathlib import Path

import torch
from torch import Tensor
from torch.utils.tensorboard import SummaryWriter
from tqdm import tqdm

from yolov8_uq.data.dataset import Dataset
from yolov8_uq.data.formats import load_for_training
from yolov8_uq.data.letterbox import network_input
from yolov8_uq.data.loader import Batch, TrainingBatches, Workers, default_workers
from yolov8_uq.errors import InputError, require
from yolov8_uq.files import check_folder, file_digest
from yolov8_uq.hardware import World, available_cores, resolve_device
from yolov8_uq.model.checkpoint import read_checkpoint
from yolov8_uq.model.runs import checkpoint_of
from yolov8_uq.process import attribute_set, reusing_freed_memory
from yolov8_uq.seeding import derive_seed, seeded
from yolov8_uq.training.config import TrainConfig
from yolov8_uq.training.initial import initial_model
from yolov8_uq.training.recipes.base import Run
from yolov8_uq.training.run_folder import RunFolder
from yolov8_uq.training.step import Learner
from yolov8_uq.training.validation import validate, validation_images
from yolov8_uq.tuning import tuning

log = logging.getLogger(__name__)

_STEPS_BETWEEN_CHECKS = 50  # Reading the losses waits for the device, so it is done rarely.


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
    checkpoints = []
    with ThreadPool(min(available_cores(), 8)) as background:  # Its threads do not delay an exit.
        files = map(Path, training.paths.tolist() if world.is_main else ())
        digests = background.map_async(file_digest, files, chunksize=64)
        for member in config.runs():
            folder = RunFolder(member, digests)
            with folder.claimed() if world.is_main else nullcontext():
                _run(folder, training, validation, world)
            world.barrier()
            checkpoints.append(folder.checkpoint)
    return checkpoints


def _check_out(config: TrainConfig) -> None:
    """Other commands take a folder as one model or as an ensemble, so it must not hold both."""
    check_folder(config.out)
    pattern, other = ("member_*", "an ensemble") if config.members == 1 else ("last.pt", "one run")
    require(not any(config.out.glob(pattern)), f"{config.out}: holds {other}; choose another out")
    is_study = (config.out / "study.json").exists()
    require(not is_study, f"{config.out}: holds a study; choose another out")


def _load_data(config: TrainConfig) -> tuple[Dataset, Dataset | None]:
    val_split = None if config.freeze == "detector" else config.val_split
    if config.val_split not in (val_split, "val"):
        log.warning("val_split is not used, because a frozen detector's mAP cannot change")
    training, validation = load_for_training(
        config.data, config.train_split, val_split, config.white_level
    )
    if training.dummy and (started := sorted(config.out.glob("**/last.pt"))):
        # A run that took Roboflow's dummy category for a class must keep it in order to resume.
        spec = read_checkpoint(started[0], lazily=True).get("spec", {})
        if spec.get("classes") == training.with_dummy().classes:
            training = training.with_dummy()
    return training, validation


def _run(folder: RunFolder, training: Dataset, validation: Dataset | None, world: World) -> None:
    checkpoint = folder.open()
    model = initial_model(folder.config, training)
    training = training.with_classes(model.spec.classes)
    validation = validation and validation.with_classes(model.spec.classes)
    size, epochs = folder.config.image_size or model.spec.image_size, folder.config.total_epochs
    config = replace(folder.config, size=model.spec.size, image_size=size, epochs=epochs)
    shards = world.size * config.accumulate
    batches = TrainingBatches(
        training, config.augment, size, config.batch_size, epochs, config.seed, shards
    )
    objects, min_side_px = training.trainable_boxes(), config.loss.min_side_px
    run = Run(epochs, objects, min_side_px, config.precision, world, config.accumulate)
    with seeded(derive_seed(config.seed, "recipe")):
        recipe = config.recipe(model, run)
    learner = Learner(model, recipe, config, world, batches.steps_per_epoch)

    folder.identify(learner, training)
    if checkpoint:
        learner.restore(checkpoint)
    del checkpoint
    done = len(folder.facts.history)
    require(
        len(set(world.gather(done))) == 1,
        f"{config.out}: the ranks see different checkpoints; use a folder that all can read",
    )
    if folder.facts.finished and (not validation or "map" in folder.facts.history[-1]):
        log.info("%s is finished", folder.checkpoint)
        if world.is_main:
            folder.write_history()
    else:
        log.info("%s %s (%d epochs done)", "Resuming" if done else "Starting", config.out, done)
        _learn(learner, batches, validation, folder)


def _learn(
    learner: Learner, batches: TrainingBatches, validation: Dataset | None, folder: RunFolder
) -> None:
    """Each epoch is saved before whatever follows it, and a resumed run first repeats that."""
    config, world, history = learner.config, learner.world, folder.facts.history
    workers = default_workers(world.device) if config.workers is None else config.workers
    stream = _stream(batches, learner.steps_taken, config.accumulate, world, workers)
    loaded = validation_images(validation, world, workers) if validation else None
    images_per_pass = config.batch_size // batches.shards  # What can be trained on fits in memory.
    first = max(len(history), 1)

    def save() -> None:
        if world.is_main:
            folder.save(learner)

    with ExitStack() as stack:
        if world.is_main:
            device, dtype, threads = str(world.device), str(learner.dtype), torch.get_num_threads()
            folder.record(config, device=device, ranks=world.size, dtype=dtype, threads=threads)
            curves = stack.enter_context(SummaryWriter(str(config.out), purge_step=first))
        for epoch in range(first, batches.epochs + 1):
            if epoch > len(history):
                with attribute_set(torch.backends.cudnn, "benchmark", True):  # All have one shape.
                    results = _epoch(learner, stream, f"epoch {epoch}/{batches.epochs}")
                learner.recipe.after_epoch(learner.model, epoch)
                history.append({"epoch": epoch, **results})
                save()
            row, last = history[-1], epoch == batches.epochs
            if last and not folder.facts.finished:
                _store_draws(learner, batches)
                folder.facts = replace(folder.facts, finished=True)
                save()
            if validation and "map" not in row and (last or epoch % config.validate_every == 0):
                model = learner.average.model
                row |= validate(model, validation, world, loaded, max_batch_size=images_per_pass)
                save()
            results = {name: value for name, value in row.items() if name != "epoch"}
            for name, value in results.items() if world.is_main else ():
                curves.add_scalar(name, value, epoch)
            log.info("epoch %d  %s", epoch, "  ".join(f"{k} {v:.4g}" for k, v in results.items()))


def _stream(
    batches: TrainingBatches, first_step: int, accumulate: int, world: World, workers: int
) -> Iterator[Batch]:
    """This rank's batches to the end of training, so that workers load across epochs."""
    steps = range(first_step, batches.epochs * batches.steps_per_epoch)
    shards = range(world.rank * accumulate, (world.rank + 1) * accumulate)
    return iter(Workers(batches, product(steps, shards), workers, world.device.type == "cuda"))


def _store_draws(learner: Learner, batches: TrainingBatches) -> None:
    averaged, world, accumulate = learner.average.model, learner.world, learner.config.accumulate

    def images() -> Iterator[Tensor]:
        stream = _stream(batches, 0, accumulate, world, workers=0)
        for batch in islice(stream, batches.steps_per_epoch * accumulate):
            yield network_input(batch.pixels.to(world.device))

    with seeded(derive_seed(batches.seed, "draws"), world.device):
        averaged.draws = learner.recipe.draws(averaged, learner.model, images) or averaged.draws


def _epoch(learner: Learner, stream: Iterator[Batch], title: str) -> dict[str, float]:
    world, steps, start = learner.world, learner.steps_per_epoch, time.perf_counter()
    sums: dict[str, Tensor] = {}
    with tqdm(total=steps, desc=title, leave=False, disable=None if world.is_main else True) as bar:
        for step in range(1, steps + 1):
            terms = learner.step(list(islice(stream, learner.config.accumulate)))
            # Once a term is NaN, keep the sums as they are, so that only that term is named.
            healthy = torch.stack(list((sums or terms).values())).isfinite().all() | (not sums)
            sums = {n: sums.get(n, 0) + term.where(healthy, 0) for n, term in terms.items()}
            due = step % _STEPS_BETWEEN_CHECKS == 0 or step == steps
            if due or not tuning(world.device).asynchronous:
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
    by_name = dict(zip(sums, means.tolist(), strict=True))
    _require_finite([f"{n} loss" for n, mean in by_name.items() if not isfinite(mean)], learner)
    return by_name


def _require_finite(non_finite: list[str], learner: Learner) -> None:
    if non_finite:
        epoch = -(-learner.steps_taken // learner.steps_per_epoch)
        kept = f"last.pt holds epoch {epoch - 1}" if epoch > 1 else "nothing was saved"
        raise InputError(
            f"{learner.config.out}: non-finite {' and '.join(non_finite)} in epoch {epoch}; "
            f"{kept}. Try a lower optimizer.lr, or precision float32"
        )
