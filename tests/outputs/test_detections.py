"""What a predictor's result offers in Python."""

import numpy as np
import pytest
import torch

from yolov8_uq import TTA, Predictor
from yolov8_uq.outputs.pictures import draw
from yolov8_uq.uncertainty.measures import MEASURES

PIXELS = np.random.default_rng(0).integers(0, 256, (96, 128, 3), np.uint8)


@pytest.fixture
def found(model):
    (found,) = Predictor(TTA(model, scales=(1.0,)), device="cpu", confidence=0.01)(PIXELS)
    assert len(found) > 10
    return found


def test_it_prints_as_a_short_table(found, model):
    title, header, *rows, more = repr(found).splitlines()
    assert (title, len(rows), more) == (f"Detections: {len(found)} boxes", 10, "...")
    assert header.split() == ["class", "x1", "y1", "x2", "y2", "score", *MEASURES]
    assert rows[0].split()[1] == model.spec.classes[found.labels[0]]
    assert repr(found[:0]) == "Detections: 0 boxes"


def test_its_table_and_its_picture(found, model):
    table = found.to_dataframe()
    assert np.array_equal(table[["x1", "y1", "x2", "y2"]], found.boxes)
    assert np.allclose(table.epistemic_sigma_y1**2, found.epistemic_cov[:, 1, 1])
    assert list(found[:0].to_dataframe()) == list(table)
    assert np.array_equal(found.draw(PIXELS), draw(PIXELS, found, model.spec.classes))


def test_the_uncertainty_stays_with_its_box_through_a_tracker(found):
    trackers = pytest.importorskip("trackers")
    found = found[:6].with_fields(
        boxes=torch.tensor([0.0, 0, 30, 30]) + 50 * torch.arange(6)[:, None],
        scores=torch.full((6,), 0.9),
        aleatoric_box=torch.arange(6.0),
    )
    tracker, ids = trackers.ByteTrackTracker(), []
    for frame in range(5):
        moved = found.with_fields(boxes=found.boxes + frame)[torch.arange(6).roll(frame)]
        tracked = tracker.update(moved.to_supervision())
        objects = tracked.data["aleatoric_box"].astype(int)
        assert np.array_equal(tracked.xyxy[:, 0], 50 * objects + frame)
        assert list(tracked.data["class_name"]) == [found.names[n] for n in objects]
        ids.append(tracked.tracker_id[objects.argsort()].tolist())
    assert ids[-1] == ids[-2]
    assert len(set(ids[-1])) == 6
    assert len(tracker.update(found[:0].to_supervision())) == 0
