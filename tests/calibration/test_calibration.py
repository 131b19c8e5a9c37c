import json
from dataclasses import replace

import numpy as np
import pytest
import torch
from scipy import stats
from scipy.spatial.distance import mahalanobis
from sklearn.linear_model import LogisticRegression, PoissonRegressor
from sklearn.linear_model import Ridge as TheirRidge

from tests.builders import make_boxes, make_detections
from yolov8_uq import InputError
from yolov8_uq.calibration import Calibration, Outcomes, fit_calibration
from yolov8_uq.calibration.regression import (
    Mahalanobis,
    Ridge,
    SpreadModel,
    cross_fit,
    fit_logistic,
    fit_poisson,
)
from yolov8_uq.calibration.thresholds import choose_threshold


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
    ones = torch.ones(count)
    data = Outcomes(found, errors, ones.bool(), sizes, ones, torch.arange(count), 0 * ones.long())
    settings = dict(level=level, confidence=0.25, predictor={"image_size": 640}, images=[])
    return fit_calibration(data, **settings).calibration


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
    found, correct = calibration.apply(raw, sizes).found, errors.isfinite().all(1)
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
    found = calibration.apply(raw, sizes).found
    assert torch.equal(found.boxes, raw.boxes)
    assert torch.equal(found.confidence, raw.scores)
    torch.testing.assert_close(found.class_probs.amax(1), found.scores)
    assert found.class_probs.sum(1).max() <= 1 + 1e-6
    torch.testing.assert_close(
        found.aleatoric_box, found.aleatoric_cov.diagonal(dim1=1, dim2=2).mean(1)
    )
    assert len(calibration.apply(raw, sizes, confidence=0.6).found) == (raw.scores > 0.6).sum()
    assert len(calibration.apply(raw[:0], sizes).found) == 0


def test_too_little_data_says_how_much_is_needed():
    with pytest.raises(InputError, match=r"60 images gave \d+ correct .* label about \d+ images"):
        fit(60)
    with pytest.raises(InputError, match=r"level 0.999 needs 999"):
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


def test_the_poisson_and_ridge_fits_are_scikit_learn_s():
    rng = np.random.default_rng(0)
    x, weight = rng.normal([0, 5], [1, 3], (400, 2)), rng.uniform(0.5, 1.5, 400)
    counts, z = rng.poisson(weight * np.exp(x @ [0.5, 0.1])), (x - x.mean(0)) / x.std(0, ddof=1)
    features = dict(zip("ab", torch.tensor(x).T, strict=True))
    ours = fit_poisson(features, torch.tensor(counts), torch.tensor(weight))(features).exp()
    theirs = PoissonRegressor(alpha=4 / weight.sum(), tol=1e-9).fit(z, counts / weight, weight)
    assert ours.numpy() == pytest.approx(theirs.predict(z), rel=1e-3)

    ours = Ridge.fit(*map(torch.tensor, (x, counts, weight)), penalty=30)(torch.tensor(x))
    theirs = TheirRidge(30).fit(z, counts, weight / weight.mean()).predict(z)
    assert ours.numpy() == pytest.approx(theirs.clip(counts.min(), counts.max()), abs=1e-5)


def test_the_distance_is_scipy_s_under_the_shrunk_covariance():
    x = np.random.default_rng(0).normal(size=(200, 3)) @ [[1, 2, 0], [0, 1, 0], [0, 3, 5]]
    precision = np.linalg.inv(np.cov(x.T, ddof=0) + 0.03 * np.diag(x.var(0, ddof=1)))
    expected = [mahalanobis(row, x.mean(0), precision) for row in x]
    vectors = torch.tensor(x).float()
    assert Mahalanobis.fit(vectors)(vectors).tolist() == pytest.approx(expected, rel=1e-4)


def test_a_held_out_prediction_never_saw_its_fold():
    values, fold = torch.tensor([1.0, 2, 4, 8]), torch.tensor([0, 1, 0, 2])
    total, held_out = cross_fit(lambda rows: values[rows].sum(), lambda m: m.expand(4), fold)
    assert (total.item(), held_out.tolist()) == (15, [10, 13, 10, 7])


def test_nothing_goes_beyond_what_the_fit_saw(calibration):
    boxes = make_boxes([[20, 20, 70, 80]] * 2, [0.5, 0.5])
    wild = make_detections(boxes, sigma=torch.tensor([[4.0], [4000.0]]))
    found = calibration.apply(wild, torch.full((1, 2), 100)).found
    torch.testing.assert_close(found.edge_scale[1], found.edge_scale[0], rtol=0.2, atol=0)
    assert found.margin.max() <= 80


@pytest.mark.parametrize(("name", "target"), [("recall", 0.5), ("precision", 0.8)])
def test_a_threshold_meets_its_target_on_new_images_and_wastes_little(name, target):
    rng, totals = torch.Generator().manual_seed(0), torch.zeros(2)
    boxes = torch.empty(3000).geometric_(1 / 6, generator=rng).long()
    image = torch.repeat_interleave(boxes)
    probability = torch.rand(len(image), generator=rng)
    luck = torch.rand(len(boxes), generator=rng)[image]  # The boxes of an image err together.
    correct = (torch.rand(len(image), generator=rng) + luck) / 2 < probability
    objects = image.bincount(correct) + boxes // 4
    for _ in range(300):
        chosen = torch.zeros_like(boxes, dtype=torch.bool)
        chosen[torch.randperm(len(boxes), generator=rng)[:150]] = True
        columns = (column[chosen[image]] for column in (probability, correct, image))
        targets = {"recall": None, "precision": None, name: target}
        kept = (probability >= choose_threshold(*columns, objects[chosen], **targets)) & ~chosen[
            image
        ]
        whole = objects[~chosen].sum() if name == "recall" else kept.sum()
        totals += torch.stack([correct[kept].sum(), whole])
    assert target <= totals[0] / totals[1] < target + 0.04


def test_a_target_out_of_reach_is_refused_with_the_best():
    columns = torch.linspace(0.9, 0.1, 9), torch.arange(9) % 3 < 2, torch.arange(9), torch.ones(9)
    with pytest.raises(InputError, match=r"target_recall 0\.9 .* is 0\.6;"):
        choose_threshold(*columns, recall=0.9, precision=None)
    with pytest.raises(InputError, match=r"target_precision 0\.7 .* is 0\.666"):
        choose_threshold(*columns, recall=None, precision=0.7)
    assert choose_threshold(*columns, recall=0.4, precision=None) == pytest.approx(0.5)
