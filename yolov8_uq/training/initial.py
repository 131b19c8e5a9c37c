"""The model that a run starts from: new, or taken over from a checkpoint."""

import logging
from dataclasses import replace

from torch import nn

from yolov8_uq.data.dataset import Dataset, match_names
from yolov8_uq.errors import require
from yolov8_uq.model.checkpoint import load_model
from yolov8_uq.model.detector import Detector
from yolov8_uq.model.dropout import Dropout
from yolov8_uq.model.spec import ModelSpec
from yolov8_uq.seeding import derive_seed, seeded
from yolov8_uq.training.config import TrainConfig

log = logging.getLogger(__name__)


def initial_model(config: TrainConfig, dataset: Dataset) -> Detector:
    """A model in training mode, except for its frozen parts."""
    source = load_model(config.weights) if config.weights else None
    with seeded(derive_seed(config.seed, "initialisation")):
        model = Detector(_spec(config, dataset, source))
    if source is not None:
        _take_over(model, source)
        _freeze(model, source, config)
        _report_changes(model, source, config)
    return model


def _spec(config: TrainConfig, dataset: Dataset, source: Detector | None) -> ModelSpec:
    if source is None:
        spec = ModelSpec(dataset.classes, config.size or "n")
    else:
        spec = replace(source.spec, class_width=source.head.class_width)
        require(config.size in (None, spec.size), f"{config.weights} is of size {spec.size}")
    if config.freeze != "detector":
        spec = replace(spec, classes=dataset.classes, category_ids=dataset.category_ids)
        spec = replace(spec, image_size=config.image_size or spec.image_size)
    head = config.aleatoric.head or spec.aleatoric or "edges"
    return replace(
        spec,
        aleatoric=None if head == "none" else head,
        epistemic=spec.epistemic and _keeps_epistemic(config),
        # A student's epistemic head takes the place of the dropout that it starts with.
        dropout=config.dropout.over(None if config.distill else spec.dropout),
    )


def _keeps_epistemic(config: TrainConfig) -> bool:
    """Draws and the epistemic head describe one detector, and a recipe brings its own instead."""
    return config.freeze == "detector" and not config.chosen()


def _freeze(model: Detector, source: Detector, config: TrainConfig) -> None:
    frozen: list[nn.Module | None] = []
    if config.freeze != "nothing":
        frozen += [model.backbone, model.neck]
    if config.freeze == "detector":
        frozen += [model.head, model.epistemic]
        if config.chosen() and source.aleatoric and not config.aleatoric.head:
            frozen.append(model.aleatoric)
    for part in filter(None, frozen):
        part.eval().requires_grad_(False)
    if config.freeze == "trunk":  # The head learns to cope with dropout in the frozen parts too.
        for module in model.modules():
            if isinstance(module, Dropout):
                module.train()
    if _keeps_epistemic(config):
        model.draws = {n: t for n, t in source.draws.items() if not n.startswith("aleatoric.")}


def _report_changes(model: Detector, source: Detector, config: TrainConfig) -> None:
    old, new = source.spec, model.spec
    changes = {
        f"replacing its {old.aleatoric} aleatoric head": old.aleatoric not in (None, new.aleatoric),
        "adding an aleatoric head": new.aleatoric and not old.aleatoric,
        "keeping its aleatoric head as it is (give aleatoric.head to train it)": (
            model.aleatoric and not model.aleatoric.training
        ),
        "without its dropout": old.dropout and not new.dropout,
        "without its weight draws": source.draws and not model.draws,
        "without its epistemic head": old.epistemic and not new.epistemic,
    }
    if made := [change for change, happens in changes.items() if happens]:
        log.info("Starting from %s, %s", config.weights, ", ".join(made))


def _take_over(model: Detector, source: Detector) -> None:
    """Copy every weight that still has its meaning. Class outputs are matched by name."""
    weights, old = model.state_dict(), source.state_dict()
    places = match_names(model.spec.classes, source.spec.classes)
    kept = [label for label, name in enumerate(model.spec.classes) if name in places]
    origin = [places[model.spec.classes[label]] for label in kept]
    for key, tensor in weights.items():
        if key.startswith("aleatoric.") and source.spec.aleatoric != model.spec.aleatoric:
            continue
        per_class = key.startswith("head.classes.") and ".out." in key
        if per_class and model.spec.classes != source.spec.classes:
            tensor[kept] = old[key][origin]
        else:
            tensor.copy_(old[key])
