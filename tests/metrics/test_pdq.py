from dataclasses import replace

import numpy as np
import pytest
import torch
from pycocotools import mask as coco_mask
from scipy.optimize import linear_sum_assignment
from scipy.stats import norm

from benchmarks.pdq import score_reference_detections
from tests.builders import make_boxes, make_dataset, make_detections, make_truth
from yolov8_uq.metrics.bootstrap import Bootstrap
from yolov8_uq.metrics.pdq import pdq, true_positives
from yolov8_uq.metrics.regions import true_regions

WIDTH, HEIGHT = SIZE = (60, 50)


def quality_pixel_by_pixel(box, sigma, mask):
    """Hall et al.'s spatial quality, written out as it is defined."""
    y, x = np.mgrid[:HEIGHT, :WIDTH]
    x1, y1, x2, y2 = (norm(mean, s) for mean, s in zip(box, sigma, strict=True))
    p = (x1.cdf(x + 1) - x1.cdf(0)) * (y1.cdf(y + 1) - y1.cdf(0))
    p *= (x2.cdf(WIDTH) - x2.cdf(x)) * (y2.cdf(HEIGHT) - y2.cdf(y))
    p[p < 0.0027] = 0
    outside = ~np.outer(mask.any(1), mask.any(0))
    loss = -np.log(p[mask] + 1e-14).sum() - np.log(1 - p[outside] + 1e-14).sum()
    quality = np.exp(-loss / mask.sum())
    return quality if quality > 1e-8 else 0


def matched(boxes, sigmas, probs, truth, masks):
    """The spatial and label quality of the true positives in one image."""
    data = replace(make_dataset(truth, images=1), sizes=torch.tensor([SIZE]))
    codes = [m if m is None else coco_mask.encode(np.asfortranarray(m, np.uint8)) for m in masks]
    found = (torch.as_tensor(np.array(values, float)) for values in (boxes, sigmas, probs))
    image = torch.zeros(len(boxes), dtype=torch.long)
    return true_positives(*found, image, truth, true_regions(data, codes), data.sizes)[1:]


@pytest.mark.parametrize("seed", range(12))
def test_equals_the_definition(seed):
    rng = np.random.default_rng(seed)
    mask = np.zeros((HEIGHT, WIDTH), bool)
    mask[3:40, 10:58] = rng.random((37, 48)) < 0.7
    box, sigma = [10, 3, 58, 40] + rng.normal(0, 4, 4), rng.uniform(1, 5, 4)
    spatial, _ = matched([box], [sigma], [[0.64]], make_truth([[10, 3, 58, 40]]), [mask])
    assert spatial.sum().item() == pytest.approx(quality_pixel_by_pixel(box, sigma, mask), rel=2e-3)


@pytest.mark.parametrize("seed", range(6))
def test_a_crowded_image_gets_the_best_assignment(seed):
    rng = np.random.default_rng(seed)
    corners = rng.integers(0, 25, (8, 2))
    objects = np.hstack([corners, corners + rng.integers(4, 24, (8, 2))])
    masks, labels = np.zeros((8, HEIGHT, WIDTH), bool), rng.integers(0, 2, 8)
    for mask, (x1, y1, x2, y2) in zip(masks, objects, strict=True):
        mask[y1 : y2 + 1, x1 : x2 + 1] = True
    boxes, sigmas = rng.choice(objects, 9) + rng.normal(0, 2, (9, 4)), rng.uniform(1, 3, (9, 4))
    probs = rng.random((9, 2)) ** 6
    table = [
        [quality_pixel_by_pixel(*found, m) for m in masks]
        for found in zip(boxes, sigmas, strict=True)
    ]
    table = np.sqrt(table * probs[:, labels])
    best = table[linear_sum_assignment(table, maximize=True)]
    spatial, label = matched(boxes, sigmas, probs, make_truth(objects, labels), [None] * 8)
    assert sorted((spatial * label).sqrt().tolist()) == pytest.approx(
        sorted(best[best > 0]), rel=2e-3
    )


def test_each_object_takes_one_detection():
    truth = make_truth([[5, 5, 19, 19], [40, 30, 55, 45]])
    boxes = [[5.5, 5.5, 19.5, 19.5]] * 2 + [[25, 5, 35, 15]]
    spatial, label = matched(boxes, np.full((3, 4), 0.01), [[0.25], [1], [1]], truth, [None] * 2)
    assert (*spatial.tolist(), *label.tolist()) == pytest.approx((1, 1))


def test_nothing_found_and_nothing_to_find():
    truth = make_truth([[0, 0, 50, 50]])
    found = make_detections(make_boxes(truth.boxes, [1]), sigma=2.0)
    for boxes, objects in ((found[:0], truth), (found, truth[:0])):
        data = make_dataset(objects, images=1)
        regions = true_regions(data, [None] * len(objects))
        assert pdq(boxes, objects, regions, data.sizes, Bootstrap(1, 0))["pdq"] == 0


def test_a_box_on_the_border_keeps_its_probability():
    data = make_dataset(make_truth([[0, 0, 100, 100]]), images=2)
    found = make_detections(make_boxes([[0, 0, 100, 100]], [1]), sigma=5.0)
    scores = pdq(found, data.truth, true_regions(data, [None]), data.sizes, Bootstrap(2, 0))
    assert scores["pdq"].item() > 0.98


@pytest.mark.parametrize(
    ("masks", "expected", "counts"),
    [
        (True, (0.19807, 0.45117, 0.72436), (664, 44, 1122)),
        (False, (0.20378, 0.47816, 0.72365), (663, 45, 1123)),
    ],
)
def test_equals_the_authors_evaluator(assets, masks, expected, counts):
    scores, our_counts = score_reference_detections(assets, masks)
    assert tuple(our_counts) == counts
    assert scores == pytest.approx(expected, abs=0.002)
