import pytest

from tests.builders import lively_model
from yolov8_uq import save_model
from yolov8_uq.data.scenes import CLASSES
from yolov8_uq.model.dropout import DropoutSettings
from yolov8_uq.study.config import StudyConfig, StudyMethod


@pytest.fixture(scope="session")
def members(tmp_path_factory):
    """Two checkpoints, with the scenes' classes in another order and one more."""
    folder = tmp_path_factory.mktemp("members")
    for seed in (0, 1):
        save_model(lively_model(seed, (*CLASSES[::-1], "=<b>x")), folder / f"{seed}.pt")
    return folder / "0.pt", folder / "1.pt"


@pytest.fixture
def config(scenes, members, tmp_path):
    dropout = StudyMethod(weights=members[0], dropout=DropoutSettings(p=0.05), samples=3)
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
