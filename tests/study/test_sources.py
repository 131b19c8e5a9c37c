"""Studies and calibrations of other detectors."""

import json
from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
from pycocotools.coco import COCO
from pycocotools.cocoeval import COCOeval

from tests.builders import find_blobs
from yolov8_uq import TTA, ExternalDetector, InputError, Predictor
from yolov8_uq.commands.calibrate import CalibrateConfig, calibrate
from yolov8_uq.commands.main import main
from yolov8_uq.data.dataset import Dataset
from yolov8_uq.data.scenes import CLASSES, write_scenes
from yolov8_uq.study.config import StudyConfig, StudyMethod
from yolov8_uq.study.evaluate import evaluate


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    """Scenes whose images are not listed in the order of their ids."""
    root = tmp_path_factory.mktemp("sources")
    write_scenes(root, "fit", 150)
    write_scenes(root, "val", 150)
    document = json.loads((file := root / "annotations/instances_val.json").read_text())
    document["images"].reverse()
    for annotation in document["annotations"]:
        annotation |= dict(id=annotation["id"] + 1, iscrowd=0, area=np.prod(annotation["bbox"][2:]))
    file.write_text(json.dumps(document | {"info": {}}))
    return root


def results_file(data, split, seed, folder):
    """Each label three times over, with noise, tied scores, and a box without area."""
    rng, records = np.random.default_rng(seed), []
    for label in json.loads((data / f"annotations/instances_{split}.json").read_text())[
        "annotations"
    ]:
        for sigma, score in ((1, 0.9), (3, 0.4), (9, 0.0005)):
            box = np.add(label["bbox"], rng.normal(0, sigma, 4)).clip(min=0).round(2).tolist()
            ids = {name: label[name] for name in ("image_id", "category_id")}
            records.append(ids | dict(bbox=box, score=round(score * rng.uniform(0.7, 1), 1)))
    records.append(records[0] | dict(bbox=[5, 5, 0, 9], score=1))
    (file := folder / f"{split}{seed}.json").write_text(json.dumps(records))
    return file


def scores_of(folder, method):
    return (
        pd.read_csv(folder / "results.csv").query(f"method == '{method}'").set_index("metric").value
    )


def test_a_results_file_has_pycocotools_map_and_empty_cells(data, tmp_path):
    file, out = results_file(data, "val", 0, tmp_path), tmp_path / "study"
    truth = COCO(data / "annotations/instances_val.json")
    reference = COCOeval(truth, truth.loadRes(str(file)), "bbox")
    reference.evaluate()
    reference.accumulate()
    reference.summarize()
    results = evaluate(StudyConfig(detections=file, data=data, out=out, resamples=9))
    scores = results.set_index("metric").value
    assert scores[["map", "map50", "map75"]].tolist() == pytest.approx(
        reference.stats[:3], abs=1e-9
    )
    assert scores[["box_nll", "coverage_90", "pdq", "aleatoric_box", "auroc_dfl"]].isna().all()
    assert scores[["precision", "box_nll_size", "auroc_score", "aleatoric_class"]].notna().all()


def test_a_results_file_needs_no_pixels(data, tmp_path, monkeypatch):
    monkeypatch.setattr(Dataset, "image", None)
    config = StudyConfig(detections=results_file(data, "val", 0, tmp_path), data=data, out=tmp_path)
    assert evaluate(replace(config, resamples=0)).set_index("metric").value["recall"] > 0.9


def test_beside_a_network_a_results_file_is_scored_on_clean_images(data, tmp_path):
    config = StudyConfig(
        methods={"file": StudyMethod(detections=results_file(data, "val", 0, tmp_path))},
        data=data,
        out=tmp_path,
        images=10,
        corruptions="pixelate",
        severities=1,
        resamples=0,
    )
    blobs = Predictor(ExternalDetector(find_blobs, CLASSES, 96))
    results = evaluate(config, predictors={"blobs": blobs})
    assert results.groupby("method").severity.max().to_dict() == {"blobs": 1, "file": 0}
    assert results.set_index(["method", "metric"]).value["file", "recall"].item() > 0.9


def test_several_files_are_an_ensemble_that_can_be_calibrated(data, tmp_path):
    fit, val = ([results_file(data, s, seed, tmp_path) for seed in (0, 1)] for s in ("fit", "val"))
    file, out = tmp_path / "calibration.json", tmp_path / "study"

    def run(*words):
        return main([*map(str, words), "--data", str(data)])

    assert run("calibrate", "--detections", *fit, "--split", "fit", "--out", file) == 0
    assert run("evaluate", "--detections", *val, "--calibration", file, "--out", out) == 0
    scores = scores_of(out, "detections")
    assert scores["epistemic_box"] > 0
    assert scores["coverage_90"] == pytest.approx(0.9, abs=0.04)
    assert run("evaluate", "--detections", val[0], "--calibration", file, "--out", out) == 2
    assert run("evaluate", "--detections", *val, "--corruptions", "fog", "--out", out) == 2


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (dict(image_id=999), "image_id 999 is not in"),
        (dict(category_id=7), "category_id 7 is not in"),
        (dict(bbox=[1, 2, 3]), "each detection needs"),
        (dict(score=float("nan")), "a score from 0 to 1"),
        (dict(bbox=[1, 2, -3, 4]), "width and height"),
    ],
)
def test_mistakes_in_a_file_are_named(data, tmp_path, change, message):
    record = dict(image_id=0, category_id=0, bbox=[1, 2, 3, 4], score=0.5)
    (file := tmp_path / "a.json").write_text(json.dumps([record, record | change]))
    with pytest.raises(InputError, match=f"a.json: .*{message}"):
        evaluate(StudyConfig(detections=file, data=data, out=tmp_path / "study"))


def test_an_external_detector_gets_the_whole_study(data, tmp_path):
    detector, file = ExternalDetector(find_blobs, CLASSES, 96), tmp_path / "calibration.json"
    calibrate(CalibrateConfig(data=data, split="fit", out=file, copies=150), Predictor(detector))
    predictors = {
        "raw": Predictor(detector),
        "tta": Predictor(TTA(detector, scales=[1])),
        "calibrated": Predictor(detector, calibration=file),
    }
    config = StudyConfig(data=data, out=tmp_path / "study", resamples=9)
    results = evaluate(
        replace(config, corruptions="gaussian_noise", severities=3), None, predictors
    )
    scores = results.set_index(["method", "severity", "metric"]).value
    assert scores["raw", 0, "map50"] > scores["raw", 3, "map50"]
    assert np.isnan(scores["raw", 0, "coverage_90"])
    assert scores["calibrated", 0, "conformal_coverage"] == pytest.approx(0.9, abs=0.05)
    assert scores["calibrated", 0, "pdq"] > 0
