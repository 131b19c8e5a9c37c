import os
from pathlib import Path

import pytest
import torch
from hypothesis import settings

from tests.builders import lively_model
from yolov8_uq import save_model
from yolov8_uq.commands.main import main
from yolov8_uq.data.scenes import CLASSES, write_scenes
from yolov8_uq.model.dropout import DropoutSettings
from yolov8_uq.study.config import StudyConfig, StudyMethod

settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=60, database=None)
settings.load_profile("seeded")


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    """Tests that share a slow fixture run in one process, and the slowest starts first."""
    for item in items:
        sharing = item.path.name if item.path.parent.name != "parity" else "parity"
        item.add_marker(pytest.mark.xdist_group("demo" if "demo" in item.fixturenames else sharing))
    items.sort(key=lambda item: "demo" not in item.fixturenames)


@pytest.fixture(scope="session")
def assets():
    """The folder of real data and weights. Once it is named, a missing file is a failure."""
    folder = os.environ.get("YOLOV8_UQ_ASSETS")
    if not folder:
        pytest.skip("needs real data and weights: set YOLOV8_UQ_ASSETS")
    return Path(folder).resolve()


@pytest.fixture(scope="session")
def coco_weights(assets):
    return assets / "weights" / "yolov8n-coco-w8.pt"


@pytest.fixture(params=["cpu", "cuda"])
def device(request):
    if request.param == "cuda" and not torch.cuda.is_available():
        pytest.skip("needs a GPU")
    return torch.device("cuda", 0) if request.param == "cuda" else torch.device("cpu")


@pytest.fixture
def model():
    return lively_model()


@pytest.fixture(scope="session")
def scenes(tmp_path_factory):
    """A tiny COCO data set. Its 35 validation images make two unequal chunks."""
    root = tmp_path_factory.mktemp("scenes")
    write_scenes(root, "train", 10)
    write_scenes(root, "val", 35)
    return root


@pytest.fixture(scope="session")
def demo(tmp_path_factory):
    """The folder that `yolov8-uq demo` leaves."""
    out = tmp_path_factory.mktemp("demo")
    assert main(["demo", "--out", str(out)]) == 0
    return out


@pytest.fixture(scope="session")
def members(tmp_path_factory):
    """Two checkpoints, with the scenes' classes in another order and one more."""
    folder = tmp_path_factory.mktemp("members")
    for seed in (0, 1):
        save_model(lively_model(seed, (*CLASSES[::-1], "=<b>x")), folder / f"{seed}.pt")
    return folder / "0.pt", folder / "1.pt"


@pytest.fixture
def study_config(scenes, members, tmp_path):
    dropout = StudyMethod(
        weights=members[0], dropout=DropoutSettings(p=0.05), samples=3, dropout_mode="full"
    )
    return StudyConfig(
        data=scenes,
        out=tmp_path / "study",
        methods={"pair": StudyMethod(weights=members), "dropout": dropout},
        corruptions="gaussian_noise",
        severities=2,
        max_boxes=20,
        resamples=30,
        device="cpu",
    )
