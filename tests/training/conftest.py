import pytest
import torch

from yolov8_uq.data.augment import AugmentConfig
from yolov8_uq.training.config import TrainConfig


@pytest.fixture
def config(scenes, tmp_path):
    """Two epochs of three steps, the second without mosaic."""
    return TrainConfig(
        data=scenes,
        out=tmp_path / "run",
        val_split=None,
        epochs=2,
        image_size=64,
        batch_size=4,
        device="cpu",
        augment=AugmentConfig(mosaic_off_epochs=1),
    )


def weights_of(file, live=False):
    checkpoint = torch.load(file)
    return checkpoint["training"]["learner"]["live_weights"] if live else checkpoint["weights"]


def assert_identical(a, b):
    torch.testing.assert_close(a, b, rtol=0, atol=0)
