"""The model that a run starts from: new, or taken over from a checkpoint."""

from dataclasses import replace

from torch import nn

from yolov8_uq.data.dataset import Dataset
from yolov8_uq.errors import require
from yolov8_uq.model.checkpoint import load_model
from yolov8_uq.model.detector import Detector
from yolov8_uq.model.spec import ModelSpec
from yolov8_uq.seeding import derive_seed, seeded
from yolov8_uq.training.config import TrainConfig


def initial_model(config: TrainConfig, dataset: Dataset) -> Detector:
    """A model in training mode, except for its frozen parts."""
    source = load_model(config.weights) if config.weights else None
    with seeded(derive_seed(config.seed, "initialisation")):
        model = Detector(_spec(config, dataset, source))
    if source is not None:
        _take_over(model, source)
    frozen: list[nn.Module | None] = (
        [] if config.freeze == "nothing" else [model.backbone, model.neck]
    )
    if source is not None and config.freeze == "detector":
        # Draws and the epistemic head describe the detector, so they last as long as it does.
        frozen += [model.head, model.epistemic]
        model.draws = {n: t for n, t in source.draws.items() if not n.startswith("aleatoric.")}
    for part in filter(None, frozen):
        part.eval().requires_grad_(False)
    return model


def _spec(config: TrainConfig, dataset: Dataset, source: Detector | None) -> ModelSpec:
    if source is None:
        spec = ModelSpec(dataset.classes, config.size or "n")
    else:
        spec = replace(source.spec, class_width=source.head.class_width)
        require(config.size in (None, spec.size), f"{config.weights} is of size {spec.size}")
    if config.freeze != "detector":
        spec = replace(spec, classes=dataset.classes, category_ids=dataset.category_ids)
        spec = replace(spec, image_size=config.image_size or spec.image_size, epistemic=False)
    return replace(
        spec,
        aleatoric=None if config.aleatoric.head == "none" else config.aleatoric.head,
        dropout=config.dropout.over(spec.dropout),
    )


def _take_over(model: Detector, source: Detector) -> None:
    """Copy every weight that still has its meaning. Class outputs are matched by name."""
    weights, old = model.state_dict(), source.state_dict()
    kept = [label for label, name in enumerate(model.spec.classes) if name in source.spec.classes]
    origin = [source.spec.classes.index(model.spec.classes[label]) for label in kept]
    for key, tensor in weights.items():
        if key.startswith("aleatoric.") and source.spec.aleatoric != model.spec.aleatoric:
            continue
        per_class = key.startswith("head.classes.") and ".out." in key
        if per_class and model.spec.classes != source.spec.classes:
            tensor[kept] = old[key][origin]
        else:
            tensor.copy_(old[key])
