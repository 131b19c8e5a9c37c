"""A calibration of whole images, with a simple detector whose failures under noise are real."""

import json
import shutil
from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
import torch
from PIL import Image

from tests.builders import assert_same_rows, blotches, find_blobs, lively_model
from yolov8_uq import TTA, Ensemble, ExternalDetector, InputError, MCDropout, Predictor, Verdict
from yolov8_uq.commands.calibrate import CalibrateConfig, calibrate
from yolov8_uq.commands.predict import PredictConfig, predict
from yolov8_uq.data import corruptions
from yolov8_uq.data.degradations import FAULTS, degrade
from yolov8_uq.data.images import list_images, read_image
from yolov8_uq.data.scenes import CLASSES, write_scenes
from yolov8_uq.ops.boxes import iou
from yolov8_uq.study.config import StudyConfig
from yolov8_uq.study.evaluate import evaluate

DETECTOR = ExternalDetector(find_blobs, CLASSES, 96)
STARS = dict(unknown_classes="star")


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    root = tmp_path_factory.mktemp("images")
    for split in ("fit", "val"):
        write_scenes(root, split, 200, stars="labelled")
    return root


@pytest.fixture(scope="module")
def config(data):
    return CalibrateConfig(data=data, split="fit", out=data / "fit.json", copies=600, **STARS)


@pytest.fixture(scope="module")
def predictor(config):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(corruptions, "_apply", None)  # The study's corruptions must stay new to it.
        calibrate(config, Predictor(DETECTOR))
    return Predictor(DETECTOR, calibration=config.out)


@pytest.fixture(scope="module")
def scores(data, predictor):
    conditions = dict(corruptions="gaussian_noise", severities=(1, 5))
    study = StudyConfig(data=data, out=data / "study", resamples=0, **conditions, **STARS)
    return evaluate(study, predictors={"blobs": predictor}).set_index(["metric", "severity"]).value


@pytest.mark.parametrize("fault", range(len(FAULTS)))
def test_each_fault_changes_the_image_repeatably(fault):
    pixels = blotches()
    first, second = (degrade(pixels, fault, np.random.default_rng(4)) for _ in range(2))
    assert (first.shape, first.dtype) == (pixels.shape, np.uint8)
    assert np.array_equal(first, second)
    assert not np.array_equal(first, pixels)
    assert np.array_equal(pixels, blotches())
    assert degrade(pixels[:1, :2], fault, np.random.default_rng(4)).shape == (1, 2, 3)


def test_expected_recall_and_precision_follow_the_true_ones(scores):
    true, expected = scores["recall"], scores["expected_recall"]
    assert expected[0] > expected[1] > expected[5]
    assert (expected - true).abs().max() < (true[0] - true[5]) / 4
    for name in ("recall", "precision"):
        assert scores[f"expected_{name}", 0] == pytest.approx(scores[name, 0], abs=0.05)


def test_the_alarm_has_its_stated_rate_and_finds_the_shift(scores):
    assert scores["unfamiliar", 0] == pytest.approx(0.05, abs=0.04)
    assert scores["shift_auroc_novelty"].min() > 0.95


def test_unknown_objects_are_no_misses_and_are_scored_apart(data, predictor, scores):
    document = json.loads((data / "annotations/instances_val.json").read_text())
    results, mistaken = predictor(list_images(data / "images/val")), []
    for star in (label for label in document["annotations"] if label["category_id"] == 2):
        box = torch.tensor(star["bbox"]).view(2, 2).cumsum(0).flatten()
        mistaken.append(bool((iou(results[star["image_id"]].boxes, box) >= 0.5).any()))
    assert 0 < scores["unknown_mistaken", 0] == pytest.approx(np.mean(mistaken))
    assert scores["unknown_auroc_confidence", 0] > 0.7  # A star fills little of its box.
    with pytest.raises(InputError, match="list them in unknown_classes"):
        evaluate(StudyConfig(data=data, out=data / "other"), predictors={"blobs": predictor})


def test_every_output_scales_with_the_image(data, predictor):
    small = read_image(data / "images/val/val0001.bmp")
    one, five = predictor([small, small.repeat(5, 0).repeat(5, 1)])
    assert len(one)
    powers = dict(boxes=1, margin=1, edge_scale=1, aleatoric_cov=2, aleatoric_box=2, scores=0)
    for name, power in powers.items():
        torch.testing.assert_close(
            getattr(five, name), 5**power * getattr(one, name), rtol=1e-4, atol=0
        )
    assert (five.expected_misses, five.novelty) == pytest.approx((one.expected_misses, one.novelty))


def test_filtered_boxes_become_expected_misses_and_are_offered_as_possibly_missed(data, predictor):
    image = data / "images/val/val0001.bmp"
    (all_boxes,) = predictor(image)
    (none,) = Predictor(DETECTOR, calibration=predictor.calibration, min_probability=1)(image)
    assert (len(none), none.expected_recall) == (0, 0)
    assert none.expected_misses == pytest.approx(all_boxes.expected_misses + all_boxes.scores.sum())
    assert none.possibly_missed.scores[0] == all_boxes.confidence.max()
    assert len(all_boxes.possibly_missed) == 0
    with pytest.raises(InputError, match="needs a calibration"):
        Predictor(DETECTOR, min_probability=0.5)


def test_a_stored_threshold_applies_with_its_own_confidence(config, data, tmp_path):
    config = replace(
        config, out=tmp_path / "c.json", copies=0, confidence=0.1, target_precision=0.9
    )
    calibration = calibrate(config, Predictor(DETECTOR, confidence=0.1))
    predictor = Predictor(DETECTOR, calibration=config.out)
    assert (predictor.config.confidence, predictor.calibration) == (0.1, calibration)
    study = StudyConfig(data=data, out=tmp_path / "study", resamples=0, **STARS)
    scores = evaluate(study, predictors={"blobs": predictor}).set_index("metric").value
    assert scores["precision"] == pytest.approx(0.91, abs=0.03)


@pytest.mark.parametrize("listed", [1, 2])
def test_only_the_classes_that_were_labelled_are_reported(config, data, tmp_path, listed, caplog):
    document = json.loads((data / "annotations/instances_fit.json").read_text())
    document["annotations"] = [a for a in document["annotations"] if a["category_id"] == 0]
    document["categories"] = document["categories"][:listed]
    shutil.copytree(data / "images/fit", tmp_path / "images")
    (tmp_path / "discs.json").write_text(json.dumps(document))
    discs = CalibrateConfig(data=tmp_path / "discs.json", out=tmp_path / "c.json", copies=0)
    predictor = Predictor(DETECTOR, calibration=calibrate(discs, Predictor(DETECTOR)))
    results = predictor(list_images(data / "images/val")[:20])
    assert {label for found in results for label in found.labels.tolist()} == {0}
    assert "labelled are reported: disc" in caplog.text


def test_a_lossless_copy_of_a_calibration_image_is_not_scored(data, predictor, tmp_path):
    Image.open(data / "images/fit/fit0003.bmp").save(tmp_path / "copy.png")
    (tmp_path / "copy.txt").write_text("0 0.5 0.5 0.2 0.2")
    (tmp_path / "data.yaml").write_text("val: .\nnames: [disc, square]")
    with pytest.raises(InputError, match="fitted on 1 of the images"):
        evaluate(StudyConfig(data=tmp_path, out=tmp_path / "out"), predictors={"blobs": predictor})


def test_predict_gives_a_verdict_on_the_folder(data, predictor, scores, tmp_path, monkeypatch):
    monkeypatch.setattr(PredictConfig, "predictor", lambda _: predictor)
    settings = PredictConfig(images=str(data / "images/val"), out=tmp_path / "own", pictures=False)
    verdict = predict(settings)
    low, high = map(
        float, verdict.split("recall")[1].split("interval ")[1].split(")")[0].split(" to ")
    )
    assert low <= scores["recall", 0] <= high < low + 0.3
    assert "cannot be trusted" not in verdict
    assert (
        str(Verdict(predictor.calibration, predictor(list_images(data / "images/val")))) in verdict
    )
    images = pd.read_csv(settings.out / "images.csv", index_col="file")
    ranking = pd.read_csv(settings.out / "ranking.csv", index_col="file").expected_mistakes
    mistakes = images.detections - images.expected_correct + images.expected_misses
    assert ranking.tolist() == pytest.approx(
        mistakes.sort_values(ascending=False).tolist(), abs=1e-4
    )

    for seed in range(6):
        Image.fromarray(blotches(96, 96, seed)).save(tmp_path / f"{seed}.png")
    verdict = predict(replace(settings, images=str(tmp_path / "*.png"), pictures=True))
    assert "Unfamiliar images: 6 of 6" in verdict
    assert "cannot be trusted" in verdict


@pytest.mark.parametrize(
    ("wrap", "passes"),
    [
        (lambda model: TTA(model), 6),
        (lambda model: Ensemble([model, lively_model(1)]), 1),
        (lambda model: MCDropout(model, "head", 0.1, 2), 1),
        (lambda model: MCDropout(model, "backbone.stride8", 0.1, 2, mode="full"), 1),
        (lambda model: TTA(model, scales=[0.5]), 3),
    ],
)
def test_every_sampler_sees_the_plain_backbone_and_mostly_for_free(model, wrap, passes):
    images, predictor, calls = (
        [blotches(seed=seed) for seed in range(2)],
        Predictor(wrap(model)),
        [],
    )
    first = next(
        module for module in predictor.sampler.modules() if isinstance(module, type(model))
    )
    first.backbone.stem.conv.register_forward_hook(lambda *_: calls.append(1))
    sampled, plain = (p.sample(images, context=True) for p in (predictor, Predictor(model)))
    assert_same_rows(sampled.context.appearance, plain.context.appearance, rtol=1e-4, atol=1e-4)
    assert len(calls) <= passes + ("backbone" in predictor.sampler.identity)
    assert sampled.samples.embedding.any(1).all()
