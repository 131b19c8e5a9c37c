"""The COCO-trained weights on coco-mini, against figures measured with Ultralytics."""

import pytest

from yolov8_uq import Detections, Predictor, load_model
from yolov8_uq.commands.calibrate import CalibrateConfig, calibrate
from yolov8_uq.data.corruptions import Condition, corrupt
from yolov8_uq.data.formats import load_dataset
from yolov8_uq.metrics.coco_map import coco_map
from yolov8_uq.study.config import StudyConfig
from yolov8_uq.study.evaluate import evaluate


@pytest.fixture(scope="module")
def score(assets, coco_weights, tmp_path_factory):
    common = dict(
        weights=coco_weights, data=assets / "data/coco-mini", out=tmp_path_factory.mktemp("study")
    )

    def score(**settings):
        results = evaluate(StudyConfig(**common, resamples=0, **settings))
        return results.set_index(["corruption", "metric"]).value

    return score


def reference_row(assets, corruption, severity):
    lines = (assets / "reference/README.md").read_text().splitlines()
    (line,) = (line for line in lines if line.startswith(f"| {corruption} | {severity} |"))
    return map(float, line.split("|")[3:6])


def test_map(score):
    assert score()["clean", "map"] == pytest.approx(0.3807, abs=0.003)
    assert score(padding="square")["clean", "map"] == pytest.approx(0.3854, abs=0.003)


@pytest.mark.parametrize(
    ("corruption", "severity", "random"),
    [
        ("clean", 0, False),
        ("gaussian_noise", 3, True),
        ("motion_blur", 1, True),
        ("pixelate", 5, False),
    ],
)
def test_corruptions(score, assets, corruption, severity, random):
    ours = score(corruptions=corruption, severities=severity)[corruption]
    mean_ap, boxes, diameter = reference_row(assets, corruption, severity)
    assert ours["map"] == pytest.approx(mean_ap, abs=0.02 if random else 0.01)
    assert ours["detections_per_image"] == pytest.approx(boxes, rel=0.1 if random else 0.05)
    assert ours["mean_diameter"] == pytest.approx(diameter, rel=0.05)


def test_brightness_with_one_label_per_box_as_the_reference_has_it(assets, coco_weights):
    data, condition = load_dataset(assets / "data/coco-mini", "val"), Condition("brightness", 5)
    images = (corrupt(data.image(i), condition, data.name(i)) for i in range(len(data)))
    found = Detections.cat(Predictor(load_model(coco_weights), confidence=0.001)(images))
    mean_ap, boxes, _ = reference_row(assets, *condition)
    assert coco_map(found, data.truth, len(data), 80)["map"] == pytest.approx(mean_ap, abs=0.002)
    assert (found.scores > 0.25).sum() / len(data) == pytest.approx(boxes, abs=0.02)


def test_a_calibration_beats_the_free_baselines(score, assets, coco_weights, tmp_path):
    file = tmp_path / "calibration.json"
    calibrate(
        CalibrateConfig(
            weights=coco_weights, data=assets / "data/coco-mini", split="train", out=file
        )
    )
    ours = score(calibration=file)["clean"]
    baselines = ours[["auroc_confidence", "box_nll_dfl", "box_nll_size"]].tolist()
    assert baselines == pytest.approx([0.808, 2.90, 2.95], abs=0.005)
    assert ours["auroc_score"] > 0.84
    assert ours["box_nll"] <= 2.85
    assert ours[["coverage_50", "coverage_90", "coverage_95"]].tolist() == pytest.approx(
        [0.5, 0.9, 0.95], abs=0.03
    )
