import json
from dataclasses import replace

import numpy as np
import pytest
import torch
from scipy import stats
from sklearn.linear_model import LogisticRegression

from tests.builders import make_boxes, make_detections
from yolov8_uq import InputError
from yolov8_uq.calibration import Calibration, fit_calibration
from yolov8_uq.calibration.regression import SpreadModel, fit_logistic


def overconfident(count, seed):
    """Detections that are right with probability score^2, and off by 3 sigma times a t(3)."""
    rng = np.random.default_rng(seed)
    scores, sigma = rng.uniform(0.25, 1, count), rng.uniform(0.5, 4, (count, 4))
    boxes = make_boxes(np.tile([20, 20, 70, 80], (count, 1)), scores, image=range(count))
    errors = 3 * sigma * rng.standard_t(3, (count, 4))
    errors[rng.random(count) > scores**2] = np.nan
    return (
        make_detections(boxes, sigma=sigma),
        torch.full((count, 2), 100),
        torch.tensor(errors).float(),
    )


def fit(count, level=0.9):
    found, sizes, errors = overconfident(count, seed=0)
    judged, images = torch.ones(count, dtype=torch.bool), list(map(str, range(count)))
    return fit_calibration(
        found,
        sizes,
        errors,
        judged,
        level=level,
        confidence=0.25,
        predictor={"image_size": 640},
        images=images,
    )


@pytest.fixture(scope="module")
def calibration():
    return fit(8000)


def test_the_logistic_fit_is_scikit_learn_s():
    rng = np.random.default_rng(0)
    x = rng.normal([0, 5], [1, 3], (400, 2))
    y = rng.random(400) < 1 / (1 + np.exp(2 - x @ [1, 0.5]))
    features = {"a": torch.tensor(x[:, 0]), "b": torch.tensor(x[:, 1]), "constant": torch.ones(400)}
    standardised = (x - x.mean(0)) / x.std(0, ddof=1)
    expected = (
        LogisticRegression(C=1 / 4, tol=1e-8).fit(standardised, y).decision_function(standardised)
    )
    assert fit_logistic(features, torch.tensor(y))(features).numpy() == pytest.approx(
        expected, abs=2e-3
    )


def test_the_student_fit_is_scipy_s():
    errors = 2.5 * np.random.default_rng(0).standard_t(2, (2000, 4))
    features = {"constant": torch.ones(2000, 4)}
    model = SpreadModel.fit(features, torch.tensor(errors))
    tails, _, scale = stats.t.fit(errors.ravel(), floc=0)
    assert (model.degrees_of_freedom, model.scale(features)[0, 0]) == pytest.approx(
        (tails, scale), rel=1e-3
    )


def test_recovers_the_true_probabilities_and_spreads_on_new_data(calibration):
    raw, sizes, errors = overconfident(8000, seed=1)
    found, correct = calibration.apply(raw, sizes), errors.isfinite().all(1)
    assert (found.scores - raw.scores**2).abs().mean() < 0.03
    assert found.degrees_of_freedom == pytest.approx(3, abs=0.4)
    assert (found.edge_scale / (3 * raw.dfl_variance.sqrt())).log().abs().mean() < 0.05
    assert (errors.abs() <= found.margin)[correct].all(1).float().mean() == pytest.approx(
        0.9, abs=0.02
    )
    gaussian_90 = 1.645 * found.total_cov.diagonal(dim1=1, dim2=2).sqrt()
    assert (errors.abs() <= gaussian_90)[correct].float().mean() == pytest.approx(0.9, abs=0.015)


def test_the_same_boxes_come_back_with_consistent_fields(calibration):
    raw, sizes, _ = overconfident(50, seed=2)
    raw = replace(raw, class_probs=raw.class_probs.maximum(0.9 * raw.scores[:, None]))
    found = calibration.apply(raw, sizes)
    assert torch.equal(found.boxes, raw.boxes)
    assert torch.equal(found.confidence, raw.scores)
    torch.testing.assert_close(found.class_probs.amax(1), found.scores)
    assert found.class_probs.sum(1).max() <= 1 + 1e-6
    torch.testing.assert_close(
        found.aleatoric_box, found.aleatoric_cov.diagonal(dim1=1, dim2=2).mean(1)
    )
    assert len(calibration.apply(raw, sizes, confidence=0.6)) == (raw.scores > 0.6).sum()
    assert len(calibration.apply(raw[:0], sizes)) == 0


def test_too_little_data_says_how_much_is_needed():
    with pytest.raises(InputError, match=r"60 images gave \d+ correct .* label about \d+ images"):
        fit(60)
    with pytest.raises(InputError, match=r"level 0.999 needs 1998"):
        fit(600, level=0.999)


def test_it_is_refused_for_another_predictor_or_weaker_boxes(calibration):
    calibration.check({"image_size": 640}, confidence=0.5)
    with pytest.raises(InputError, match="image_size was 640 and is now 320"):
        calibration.check({"image_size": 320}, confidence=0.25)
    with pytest.raises(InputError, match=r"--confidence 0\.1"):
        calibration.check({"image_size": 640}, confidence=0.1)


def test_the_file_round_trips_and_carries_a_version(calibration, tmp_path):
    file = tmp_path / "calibration.json"
    calibration.save(file)
    assert Calibration.load(file) == calibration
    file.write_text(json.dumps(json.loads(file.read_text()) | {"version": 99}))
    with pytest.raises(InputError, match="needs a newer"):
        Calibration.load(file)
    file.write_text("[]")
    with pytest.raises(InputError, match="not a calibration file"):
        Calibration.load(file)
