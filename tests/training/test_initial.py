"""What a run keeps of the checkpoint that it starts from."""

from dataclasses import replace

import pytest
import torch

from tests.builders import lively_model
from tests.training.conftest import assert_identical
from yolov8_uq import load_model, save_model
from yolov8_uq.data.formats import load_dataset
from yolov8_uq.data.scenes import CLASSES
from yolov8_uq.model.dropout import DropoutConfig, DropoutSettings
from yolov8_uq.training.initial import initial_model
from yolov8_uq.training.loop import train
from yolov8_uq.training.losses import AleatoricConfig
from yolov8_uq.training.recipes.distill import DistillConfig
from yolov8_uq.training.recipes.last_layers import LastLayerVIConfig
from yolov8_uq.uncertainty.methods import MethodConfig, build_sampler


@pytest.fixture
def start(config, tmp_path):
    """A frozen run from a model that has one of everything."""
    model = lively_model(classes=CLASSES, aleatoric="xywh", epistemic=True, dropout=DropoutConfig())
    model.draws = {"head.boxes.0.out.bias": torch.randn(2, 64)}
    save_model(model, file := tmp_path / "start.pt")
    return replace(config, weights=file, freeze="detector", epochs=1)


def initial(config, **changes):
    return initial_model(replace(config, **changes), load_dataset(config.data, "train"))


def test_dropout_acts_in_a_frozen_trunk(start):
    model, images = (
        initial(start, freeze="trunk", dropout=DropoutSettings("neck")),
        torch.rand(1, 3, 64, 64),
    )
    assert (model.features(images)[0] == 0).float().mean() == pytest.approx(0.3, abs=0.05)
    assert_identical(model.neck.state_dict(), load_model(start.weights).neck.state_dict())


@pytest.mark.parametrize("freeze", ["nothing", "detector"])
def test_the_kind_of_aleatoric_head_changes_only_when_asked(start, freeze):
    assert initial(start, freeze=freeze).spec.aleatoric == "xywh"
    assert (
        initial(start, freeze=freeze, aleatoric=AleatoricConfig("edges")).spec.aleatoric == "edges"
    )


def test_a_recipe_on_a_frozen_detector_trains_nothing_else(start):
    config = replace(start, last_layer_vi=LastLayerVIConfig(), aleatoric=AleatoricConfig(min_iou=0))
    before, after = load_model(start.weights), load_model(*train(config))
    assert after.epistemic is None  # The new draws would be counted on top of it.
    before.epistemic = None
    assert_identical(after.state_dict(), before.state_dict())
    assert initial(config, aleatoric=AleatoricConfig("xywh")).aleatoric.out.weight.requires_grad


def test_a_student_is_one_pass(start, tmp_path):
    save_model(lively_model(classes=CLASSES, dropout=DropoutConfig()), teacher := tmp_path / "t.pt")
    (file,) = train(replace(start, distill=DistillConfig(MethodConfig(weights=teacher, samples=2))))
    assert (load_model(file).spec.dropout, load_model(file).draws) == (None, {})
    save_model(lively_model(epistemic=True, dropout=DropoutConfig()), older := tmp_path / "old.pt")
    assert [build_sampler(MethodConfig(weights=f)).count for f in (file, older)] == [1, 1]
