from dataclasses import replace

import numpy as np
import pytest
import torch

from tests.builders import blotches, make_samples
from yolov8_uq import FusionConfig, Predictor
from yolov8_uq.uncertainty.bayesod import merge_anchors
from yolov8_uq.uncertainty.suppression import suppress


@pytest.mark.parametrize("multi_label", [False, True])
def test_the_posterior_by_hand(multi_label):
    rows = [
        (0, [0, 0, 100, 100], [0.9, 0.0], [1, 1, 4, 4]),
        (0, [4, 0, 100, 90], [0.5, 0.08], [3, 1, 4, 1]),
        (0, [9, 0, 100, 100], [0.3, 0.0]),  # too weak beside the first
        (1, [2, 0, 100, 100], [0.6, 0.0]),  # of another sample
    ]
    kept = suppress(make_samples(rows, 2), 0.1, 0.7, 300, multi_label, merge_anchors)
    torch.testing.assert_close(kept.boxes, torch.tensor([[1.0, 0, 100, 92], [2, 0, 100, 100]]))
    torch.testing.assert_close(kept.aleatoric_cov[0], torch.tensor([0.75, 0.5, 2, 0.8]).diag())
    torch.testing.assert_close(kept.class_probs, torch.tensor([[0.7, 0.04], [0.6, 0]]))
    assert kept.scores.tolist() == pytest.approx([0.7, 0.6])


def test_correlated_anchors_give_what_a_kalman_filter_does():
    rng = np.random.default_rng(0)
    boxes, factors = rng.normal([0, 0, 200, 200], 2, (5, 4)), rng.normal(size=(5, 4, 6))
    covariances = factors @ factors.transpose(0, 2, 1)
    mean, covariance = boxes[0], covariances[0]
    for box, noise in zip(boxes[1:], covariances[1:], strict=True):
        gain = covariance @ np.linalg.inv(covariance + noise)
        mean, covariance = mean + gain @ (box - mean), covariance - gain @ covariance
    anchors = make_samples([(0, box.tolist(), [0.8]) for box in boxes], 1)
    anchors = replace(anchors, aleatoric_cov=torch.tensor(covariances).float())
    kept = suppress(anchors, 0.1, 0.7, 300, merge=merge_anchors)
    np.testing.assert_allclose(kept.boxes, [mean], atol=1e-3)
    np.testing.assert_allclose(kept.aleatoric_cov, [covariance], atol=1e-4)


def test_no_anchors_give_no_boxes(model):
    assert (
        len(Predictor(model, fusion=FusionConfig("bayesod"), confidence=0.9999)(blotches())[0]) == 0
    )


def test_a_box_is_the_same_at_every_threshold(model, device):
    fusion = FusionConfig("bayesod")
    strict, lenient = (
        Predictor(model, fusion=fusion, confidence=confidence, nms_iou=0.4, device=device)(
            blotches()
        )[0]
        for confidence in (0.3, 0.1)
    )
    assert len(strict)
    torch.testing.assert_close(strict.boxes, lenient.boxes[: len(strict)])
    torch.testing.assert_close(strict.total_cov, lenient.total_cov[: len(strict)])
