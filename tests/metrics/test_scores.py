import math

import numpy as np
import pytest
import torch
from scipy import stats
from sklearn.calibration import calibration_curve
from sklearn.metrics import roc_auc_score

from tests.builders import make_boxes, make_dataset, make_detections, make_truth
from yolov8_uq.calibration.spread import EdgeSpread
from yolov8_uq.data.corruptions import BENCHMARK, CLEAN, SEVERITIES, Condition
from yolov8_uq.metrics.bootstrap import Bootstrap, summarise
from yolov8_uq.metrics.box_scores import box_scores, energy_score
from yolov8_uq.metrics.calibration_error import dece, laece
from yolov8_uq.metrics.judgement import Judgement
from yolov8_uq.metrics.ranking import Ranking
from yolov8_uq.metrics.scores import SCORES
from yolov8_uq.metrics.shift import Cohort, robustness, shift_detection

ONCE = Bootstrap(1, resamples=0)


def values(scores):
    return {name: estimate[0].item() for name, estimate in scores.items()}


def test_the_interval_of_a_mean_is_scipy_s():
    data = np.random.default_rng(0).normal(size=300)
    value, *interval = summarise(Bootstrap(300, 4000).mean(torch.arange(300), torch.tensor(data)))
    assert value == pytest.approx(data.mean())
    assert interval == pytest.approx(
        stats.t.interval(0.95, 299, data.mean(), stats.sem(data)), abs=0.01
    )


def test_images_are_resampled_not_boxes_and_differences_are_paired():
    data, bootstrap = torch.linspace(0, 1, 40), Bootstrap(40, 100)
    once = bootstrap.mean(torch.arange(40), data)
    torch.testing.assert_close(bootstrap.mean(torch.arange(40).repeat(9), data.repeat(9)), once)
    assert summarise(bootstrap.mean(torch.arange(40), data + 0.01) - once) == pytest.approx(
        [0.01] * 3, abs=1e-6
    )


def test_auroc_is_scikit_learn_s_in_every_resample():
    rng = np.random.default_rng(0)
    wrong, image = rng.random(300) < 0.3, rng.integers(0, 20, 300)
    tied = np.round(rng.normal(size=300) + wrong, 1)
    bootstrap = Bootstrap(20, 5)
    auroc, _ = Ranking(*map(torch.tensor, (image, wrong, wrong * 1.0)), bootstrap)(
        torch.tensor(tied)
    )
    expected = [
        roc_auc_score(wrong, tied, sample_weight=w[image].numpy()) for w in bootstrap.weights
    ]
    assert auroc.tolist() == pytest.approx(expected)


def test_ause_is_the_area_between_the_sparsification_curves():
    error, uncertainty = np.random.default_rng(0).random((2, 50))

    def area(by):
        remaining = 1 - np.cumsum([0, *error[np.argsort(-by)]]) / error.sum()
        return np.trapezoid(remaining, dx=1 / 50)

    ranking = Ranking(torch.zeros(50).long(), torch.tensor(error > 0.5), torch.tensor(error), ONCE)
    assert ranking(torch.tensor(uncertainty))[1].item() == pytest.approx(
        area(uncertainty) - area(error)
    )
    assert ranking(torch.tensor(error))[1].item() == 0


def test_dece_is_the_weighted_gap_of_scikit_learn_s_reliability_curve():
    rng = np.random.default_rng(0)
    scores = rng.random(500)
    correct = rng.random(500) < scores**2
    precision, confidence = calibration_curve(correct, scores, n_bins=10)
    expected = np.average(abs(precision - confidence), weights=np.histogram(scores, 10, (0, 1))[0])
    ours = dece(make_boxes(np.ones((500, 4)), scores), torch.tensor(correct), ONCE)
    assert ours.item() == pytest.approx(expected)


def test_laece_by_hand():
    found = make_boxes(np.ones((4, 4)), [0.9, 0.9, 0.3, 0.5], labels=[0, 0, 0, 2])
    first_class = 2 / 3 * abs((0.8 + 0) / 2 - 0.9) + 1 / 3 * abs(0.6 - 0.3)
    ours = laece(found, torch.tensor([0.8, 0, 0.6, 0.7]), ONCE)
    assert ours.item() == pytest.approx((first_class + 0.2) / 2)


@pytest.mark.parametrize("tails", [math.inf, 2.5])
def test_errors_drawn_from_the_spread_are_covered_at_the_nominal_rates(tails):
    law, rng = stats.t(tails), np.random.default_rng(0)
    scale = rng.uniform(0.5, 5, (5000, 4))
    errors = scale * law.ppf(rng.random((5000, 4)))
    spread = EdgeSpread(torch.tensor(scale).float(), tails)
    scores = values(
        box_scores(spread, torch.tensor(errors).float(), torch.zeros(5000).long(), ONCE)
    )
    assert scores["box_nll"] == pytest.approx(
        -stats.t(tails, 0, scale).logpdf(errors).mean(), rel=1e-5
    )
    for level in (50, 90, 95):
        assert scores[f"coverage_{level}"] == pytest.approx(level / 100, abs=0.01)
        assert scores[f"width_{level}"] == pytest.approx(
            2 * law.interval(level / 100)[1] * scale.mean(), rel=1e-5
        )


def test_the_energy_score_against_closed_forms():
    # A perfect mean: |Z| is chi with four degrees of freedom, and Z - Z' is sqrt(2) Z.
    centred = energy_score(EdgeSpread(torch.full((1, 4), 3.0)), torch.zeros(1, 4))
    assert centred.item() == pytest.approx(3 * stats.chi(4).mean() * (1 - 2**-0.5), rel=0.02)
    # One uncertain edge: the CRPS of a Gaussian.
    z = 0.7
    crps = 2 * (z * (2 * stats.norm.cdf(z) - 1) + 2 * stats.norm.pdf(z) - math.pi**-0.5)
    one_edge = energy_score(
        EdgeSpread(torch.tensor([[2.0, 0, 0, 0]])), torch.tensor([[2 * z, 0, 0, 0]])
    )
    assert one_edge.item() == pytest.approx(crps, rel=0.02)


SMALL, LARGE, CROWD = [0, 0, 10, 10], [0, 0, 100, 100], [50, 50, 100, 100]
DATA = make_dataset(make_truth([SMALL, LARGE, CROWD], [0, 1, 2], [0, 1, 1], [0, 0, 1]), images=4)
FOUR = Bootstrap(4, resamples=20)


def judged(boxes, labels, image, sigma=1.0, score=0.8):
    found = make_boxes(boxes, [score] * len(labels), labels, image)
    return Judgement.of(make_detections(found, sigma=sigma), DATA)


def all_scores(judgement):
    return values({name: e for score in SCORES for name, e in score(judgement, FOUR).items()})


def test_crowds_and_images_without_objects_or_detections():
    # One hit, one box in the crowd, one on an image without objects, and one object missed.
    scores = all_scores(judged([SMALL, [60, 60, 70, 70], SMALL], [0, 2, 0], [0, 1, 2]))
    assert scores["detections_per_image"] == 3 / 4
    assert scores["precision"] == scores["recall"] == 1 / 2
    assert scores["dece"] == pytest.approx(0.8 - 0.5)
    assert scores["mean_diameter"] == pytest.approx(200**0.5)
    assert scores["aleatoric_box_relative"] == pytest.approx(1 / 100)
    assert scores["aleatoric_box_small"] == 1
    assert math.isnan(scores["aleatoric_box_large"])


def test_without_detections_means_are_missing_and_counts_are_zero():
    defined = {k: v for k, v in all_scores(judged([], [], [])).items() if not math.isnan(v)}
    assert defined == {"detections_per_image": 0, "recall": 0}


def test_following_objects_removes_survivorship_bias():
    clean = judged([SMALL, LARGE], [0, 1], [0, 1], sigma=torch.tensor([[1.0], [5.0]]))
    only_large, only_small = judged([LARGE], [1], [1], sigma=5.0), judged([SMALL], [0], [0])
    assert (all_scores(clean)["aleatoric_box"], all_scores(only_large)["aleatoric_box"]) == (13, 25)
    cohort = Cohort(clean)
    followed = values(cohort.follow(only_large, FOUR))
    assert followed["aleatoric_box_followed"] == followed["aleatoric_box_followed_clean"] == 25
    assert followed["followed_share"] == 0.5
    assert values(cohort.follow(only_small, FOUR))["followed_share"] == 0


def test_an_image_without_detections_is_the_most_uncertain():
    clean = judged([SMALL] * 4, [0] * 4, [0, 1, 2, 3], score=0.8)
    corrupted = judged([SMALL] * 2, [0] * 2, [0, 1], score=0.9)
    assert values(shift_detection(clean, corrupted, FOUR))["shift_auroc_confidence"] == 0.5


def test_mpc_needs_the_whole_benchmark_and_nothing_else():
    grid = {Condition(n, s): {"map": torch.tensor([s / 20])} for n in BENCHMARK for s in SEVERITIES}
    grid |= {c: {"map": torch.tensor([0.6])} for c in (CLEAN, Condition("spatter", 1))}
    assert values(robustness(grid)) == pytest.approx({"mpc": 0.15, "rpc": 0.25})
    del grid[Condition("fog", 2)]
    assert robustness(grid) == {}
