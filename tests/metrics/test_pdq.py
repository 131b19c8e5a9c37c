import numpy as np
import pytest
from pycocotools import mask as coco_mask
from scipy.stats import norm

from benchmarks.pdq import score_reference_detections
from tests.builders import make_boxes, make_dataset, make_detections, make_truth
from yolov8_uq.metrics.bootstrap import Bootstrap
from yolov8_uq.metrics.pdq import pdq, tally_image
from yolov8_uq.metrics.regions import box_region, mask_region, true_regions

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


@pytest.mark.parametrize("seed", range(12))
def test_equals_the_definition(seed):
    rng = np.random.default_rng(seed)
    mask = np.zeros((HEIGHT, WIDTH), bool)
    mask[3:40, 10:58] = rng.random((37, 48)) < 0.7
    box, sigma = [10, 3, 58, 40] + rng.normal(0, 4, 4), rng.uniform(1, 5, 4)
    region = mask_region(coco_mask.encode(np.asfortranarray(mask, np.uint8)), SIZE)
    tally = tally_image(box[None], sigma[None], np.array([[0.64]]), [region], SIZE)
    expected = quality_pixel_by_pixel(box, sigma, mask)
    assert tally.spatial == pytest.approx(expected, rel=2e-3)
    assert tally.quality == pytest.approx(0.8 * expected**0.5, rel=2e-3)


def test_each_object_takes_one_detection():
    regions = [box_region(np.array(box), SIZE) for box in ([5, 5, 19, 19], [40, 30, 55, 45])]
    boxes = np.array([[5.5, 5.5, 19.5, 19.5]] * 2 + [[25, 5, 35, 15]])
    tally = tally_image(
        boxes, np.full((3, 4), 0.01), np.array([[0.25] * 2, [1] * 2, [1] * 2]), regions, SIZE
    )
    assert tally == pytest.approx((1, 1, 1, 1, 2, 1))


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
    total = score_reference_detections(assets, masks)
    assert total[3:] == counts
    ours = total.quality / sum(counts), total.spatial / counts[0], total.label / counts[0]
    assert ours == pytest.approx(expected, abs=0.002)
