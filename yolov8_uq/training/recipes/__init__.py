"""Training recipes. To add one, write a module like these and give `Recipes` a field for it."""

from dataclasses import dataclass, fields

from yolov8_uq.errors import require
from yolov8_uq.model.detector import Detector
from yolov8_uq.training.recipes.base import Recipe, Run
from yolov8_uq.training.recipes.distill import DistillConfig
from yolov8_uq.training.recipes.last_layers import LastLayerEnsembleConfig, LastLayerVIConfig
from yolov8_uq.training.recipes.swag import SwagConfig


@dataclass(frozen=True, kw_only=True)
class Recipes:
    """A run follows at most one. Giving any of a recipe's settings chooses it."""

    last_layer_ensemble: LastLayerEnsembleConfig | None = None
    """Train several sets of last layers on shared features."""
    last_layer_vi: LastLayerVIConfig | None = None
    """Learn a Gaussian over the last layers by variational inference."""
    swag: SwagConfig | None = None
    """Fit a Gaussian to the weights that training passes through."""
    distill: DistillConfig | None = None
    """Learn to predict in one pass the uncertainty that a sampler would find."""

    def __post_init__(self) -> None:
        require(len(self.chosen()) <= 1, f"a run follows one recipe, not {self.chosen()}")

    def chosen(self) -> list[str]:
        return [field.name for field in fields(Recipes) if getattr(self, field.name)]

    def recipe(self, model: Detector, run: Run) -> Recipe:
        return getattr(self, self.chosen()[0]).build(model, run) if self.chosen() else Recipe()
