"""Detectors that are not ours."""

from dataclasses import replace

import numpy as np
import pytest
import torch

from tests.builders import blotches, find_blobs
from yolov8_uq import TTA, Ensemble, ExternalDetector, FusionConfig, InputError, Predictor
from yolov8_uq.structures import Samples
from yolov8_uq.uncertainty.fusion import fuse

GOOD = dict(boxes=[[1.0, 2, 30, 40]], scores=[0.9], labels=[1])


def square_at(x, y, size=(256, 128)):
    pixels = np.zeros((size[1], size[0], 3), np.uint8)
    pixels[y : y + 40, x : x + 60] = (0, 255, 0)
    return pixels


@pytest.mark.parametrize("wrap", [lambda d: d, lambda d: TTA(d, scales=(0.5, 1))])
def test_boxes_come_back_in_the_image_s_own_pixels(wrap):
    predictor = Predictor(wrap(ExternalDetector(find_blobs, ["red", "green"], image_size=128)))
    found, nothing = predictor([square_at(20, 40), np.zeros((50, 50, 3), np.uint8)])
    assert (found.boxes.tolist(), found.labels.tolist()) == ([[20, 40, 80, 80]], [1])
    assert found.aleatoric_box.isnan().all()
    assert found.get("aleatoric_cov") is None
    assert len(nothing) == 0
    assert predictor.sampler.aleatoric_source == "none"


def test_our_own_model_behind_the_interface_gives_its_own_detections(model):
    def detect(images):
        output = model(images)
        probs = output.class_logits.sigmoid()
        scores, labels = probs.max(-1)
        rows = zip(output.boxes_px(), scores, labels, probs, strict=True)
        return [
            dict(zip(("boxes", "scores", "labels", "class_probs"), r, strict=True)) for r in rows
        ]

    external = ExternalDetector(detect, model.spec.classes, image_size=96)
    (ours,), (theirs,) = (
        Predictor(TTA(source, False, (1, 1.03)))(blotches()) for source in (model, external)
    )
    assert len(ours) > 3
    for name in ("boxes", "scores", "labels", "epistemic_cov", "epistemic_class"):
        torch.testing.assert_close(getattr(theirs, name), getattr(ours, name), rtol=1e-3, atol=1e-3)
    assert model.fingerprint() in external.identity

    (mixed,) = Predictor(Ensemble([model, external]))(blotches())
    assert mixed.support.min() == 1
    assert mixed.get("aleatoric_cov") is None


def test_five_columns_are_enough_to_fuse():
    samples = Samples(
        image=torch.tensor([0, 0]),
        sample=torch.tensor([0, 1]),
        boxes=torch.tensor([[0.0, 0, 100, 100], [4, 0, 100, 100]]),
        labels=torch.tensor([2, 2]),
        scores=torch.tensor([0.8, 0.6]),
        count=2,
    )
    found = fuse(samples, FusionConfig(), 0.25)
    assert (found.labels.item(), found.scores.item()) == (2, pytest.approx(0.7))
    assert found.total_cov[0].diagonal().tolist() == [4, 0, 0, 0]
    with pytest.raises(TypeError, match="FIELDS"):
        replace(samples, colour=samples.scores)


def test_a_function_may_change_its_input(model):
    def careless(images):
        results = find_blobs(images)
        images.zero_()
        return results

    both = Ensemble(ExternalDetector(f, ["red", "green"], 128) for f in (careless, find_blobs))
    assert Predictor(both)(square_at(20, 40))[0].support.tolist() == [1]


@pytest.mark.parametrize(
    ("result", "message"),
    [
        (GOOD, "a list of 1 dicts"),
        ([GOOD, GOOD], "a list of 1 dicts"),
        ([{"boxes": GOOD["boxes"]}], "dict with boxes, scores and labels"),
        ([GOOD | {"boxes": [1.0, 2, 30, 40]}], r"boxes have the shape \[4\], but \[1, 4\]"),
        ([GOOD | {"labels": [0, 1]}], "labels have the shape"),
        ([GOOD | {"class_probs": [[0.1, 0.9, 0]]}], r"class_probs .* \[1, 2\] was expected"),
        ([GOOD | {"boxes": [[1.0, 2, torch.nan, 40]]}], "boxes hold NaN"),
        ([GOOD | {"boxes": [[50.0, 2, 30, 40]]}], "x1 <= x2"),
        ([GOOD | {"scores": [90]}], "scores must lie from 0 to 1"),
        ([GOOD | {"labels": [2]}], r"labels \[2.0\] are not indices of its 2 classes"),
        ([GOOD | {"labels": [-1]}], "not indices"),
        ([GOOD | {"labels": ["b"]}], "labels must be a tensor or an array of numbers"),
    ],
)
def test_mistakes_are_named(result, message):
    with pytest.raises(InputError, match=message):
        Predictor(ExternalDetector(lambda _: result, ["a", "b"], 64))(blotches())
