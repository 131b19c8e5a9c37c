"""The demo, whose scenes have known label noise, ambiguity and novelty."""

import json

import numpy as np
import pandas as pd
import pytest

from yolov8_uq import Ensemble, InputError, Predictor, load_model
from yolov8_uq.commands.main import main
from yolov8_uq.data.scenes import SIGMAS_PX, draw_scene, write_scenes


@pytest.fixture(params=["ensemble", "mc_dropout"])
def readings(request, demo):
    table = pd.read_csv(demo / "by_kind.csv")
    return table[table.method == request.param].set_index("kind")


def test_the_labels_are_as_noisy_as_stated():
    objects = [o for i in range(300) for o in draw_scene(i, np.random.default_rng(i), False)[1]]
    assert {o.kind for o in objects} == {"plain", "blurred", "ambiguous"}
    for sigma in (0, *SIGMAS_PX):
        noise = [np.subtract(o.labelled_box, o.box) for o in objects if o.sigma_px == sigma]
        assert np.std(noise) == pytest.approx(sigma, rel=0.1)


def test_the_demo_ends_in_pictures_and_a_report(demo):
    assert len(list((demo / "pictures").glob("*.jpg"))) == 8
    assert "mc_dropout" in (demo / "study/report/index.html").read_text()
    results = pd.read_csv(demo / "study/results.csv")
    assert results.query("metric == 'map50' and corruption == 'clean'").value.min() > 0.8


def test_predicted_sigma_tracks_the_label_noise(readings):
    by_noise = readings.loc[["plain", "blurred"]].sort_values("true_sigma")
    assert by_noise.aleatoric_sigma.iloc[1:].is_monotonic_increasing
    assert np.corrcoef(by_noise.true_sigma, by_noise.aleatoric_sigma)[0, 1] > 0.9
    assert 2.0 < by_noise.aleatoric_sigma.iloc[-1] < 4


def test_the_unseen_kind_is_epistemically_uncertain(readings):
    familiar = readings.loc[["plain", "blurred"]]
    assert readings.epistemic_class["unseen"] > 1.5 * familiar.epistemic_class.max()
    assert readings.epistemic_sigma["unseen"] > familiar.epistemic_sigma.mean()


def test_ambiguous_objects_are_aleatorically_uncertain(readings):
    assert readings.aleatoric_class["ambiguous"] > 2 * readings.aleatoric_class["plain"]


def test_calibrating_on_one_split_and_scoring_another(demo, tmp_path, capsys):
    write_scenes(data := tmp_path / "data", "calibration", 400, seed=1)
    write_scenes(data, "val", 400, seed=1)
    write_scenes(data, "few", 5, seed=1)
    file = tmp_path / "calibration.json"
    common = ["--weights", str(demo / "ensemble"), "--data", str(data)]
    assert main(["calibrate", *common, "--split", "few", "--copies", "0", "--out", str(file)]) == 2
    assert "too little data" in capsys.readouterr().err
    assert (
        main(
            ["calibrate", *common, "--split", "calibration", "--copies", "400", "--out", str(file)]
        )
        == 0
    )

    scoring = ["evaluate", *common, "--calibration", str(file), "--out", str(tmp_path / "study")]
    assert main([*scoring, "--split", "calibration"]) == 2
    assert "was fitted on 400 of the images" in capsys.readouterr().err
    assert main(scoring) == 0
    scores = pd.read_csv(tmp_path / "study/results.csv").set_index("metric").value
    assert scores["dece"] < min(0.05, scores["dece_confidence"])
    assert scores["box_nll"] < min(scores["box_nll_dfl"], scores["box_nll_size"])
    assert scores["conformal_coverage"] == pytest.approx(0.9, abs=0.05)

    models = [load_model(f) for f in sorted(demo.glob("ensemble/*/last.pt"))]
    (found,) = Predictor(Ensemble(models), calibration=file, confidence=0.5)(
        data / "images/val/val0000.bmp"
    )
    assert found.confidence.min() > 0.5
    assert found.margin.shape == found.boxes.shape
    with pytest.raises(InputError, match="another predictor"):
        Predictor(models[0], calibration=file)
    assert json.loads(file.read_text())["version"] == 2
