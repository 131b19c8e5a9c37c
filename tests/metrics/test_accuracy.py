import math
from dataclasses import replace

import numpy as np
import pytest
import torch
from pycocotools.coco import COCO
from pycocotools.cocoeval import COCOeval

from tests.builders import cluttered_scene, make_boxes, make_truth
from yolov8_uq.metrics.average_precision import resampled_map
from yolov8_uq.metrics.bootstrap import Bootstrap
from yolov8_uq.metrics.coco_map import Caps, _results, coco_document, coco_map
from yolov8_uq.ops.matching import Matcher

BACKENDS = ["hotcoco", "pycocotools"]


@pytest.mark.parametrize("seed", range(4))
def test_hotcoco_equals_pycocotools(seed):
    fast, reference = (coco_map(*cluttered_scene(seed), 12, 3, backend) for backend in BACKENDS)
    assert 0 < reference["map"] < 1
    assert fast == pytest.approx(reference, abs=1e-12, nan_ok=True)


@pytest.mark.parametrize("backend", BACKENDS)
def test_perfect_none_and_nothing_to_find(backend):
    truth = make_truth([[0, 0, 10, 10], [5, 5, 25, 25]], labels=[0, 2], image=[0, 2])
    perfect = make_boxes(truth.boxes, [1, 1], truth.labels, truth.image)
    assert coco_map(perfect, truth, 3, 3, backend)["map"] == pytest.approx(1)
    assert math.isnan(coco_map(perfect, truth, 3, 3, backend)["map_large"])
    assert coco_map(perfect[:0], truth, 3, 3, backend)["map"] == 0
    assert math.isnan(coco_map(perfect, truth[:0], 3, 3, backend)["map"])


@pytest.mark.parametrize("seed", range(4))
def test_matches_are_pycocotools_own(seed):
    found, truth = cluttered_scene(seed)
    labels = COCO()
    labels.dataset = coco_document(truth, 12, 3)
    labels.createIndex()
    evaluation = COCOeval(labels, labels.loadRes(_results(found)), "bbox")
    evaluation.params.iouThrs = thresholds = np.array([0, 0.5, 0.75])
    evaluation.params.areaRng, evaluation.params.areaRngLbl = [[0, 1e10]], ["all"]
    evaluation.evaluate()
    for index, threshold in enumerate(thresholds):
        matches = Matcher(found, truth).at(threshold)
        for record in filter(None, evaluation.evalImgs):
            ours, ignored = matches[np.array(record["dtIds"], int) - 1], record["dtIgnore"][index]
            assert ours.ignored.tolist() == ignored.tolist()
            assert (
                ours.target.tolist()
                == np.where(ignored, -1, record["dtMatches"][index] - 1).tolist()
            )


def test_a_detection_finds_nothing_in_another_image():
    truth = make_truth([[0, 0, 10, 10]] * 2, image=[0, 5000])
    found = make_boxes([[0, 0, 10, 10]] * 3, [0.9, 0.8, 0.7], image=[904, 4096, 5000])
    assert Matcher(found, truth).at(0.5).target.tolist() == [-1, -1, 1]


def repeated(rows, weights):
    """The rows of a data set in which each image occurs as often as its weight says."""
    sources = torch.repeat_interleave(weights.long())
    parts = [rows[rows.image == image] for image in sources]
    return type(rows).cat([replace(p, image=p.image * 0 + new) for new, p in enumerate(parts)])


@pytest.mark.parametrize("seed", range(3))
def test_a_resample_s_map_is_that_of_the_data_set_it_stands_for(seed, monkeypatch):
    monkeypatch.setattr("yolov8_uq.metrics.bootstrap._BLOCK", 50**seed)  # one resample, some, all
    found, truth = cluttered_scene(seed)
    found = replace(found, scores=found.scores - torch.linspace(0, 0.01, len(found)))
    bootstrap = Bootstrap(12, resamples=3, seed=seed)
    ours = resampled_map(found, truth, 4, bootstrap)
    for index, weights in enumerate(bootstrap.weights):
        theirs = coco_map(repeated(found, weights), repeated(truth, weights), 12, 4, "pycocotools")
        assert ours["map"][index] == pytest.approx(theirs["map"], abs=1e-9)
        assert ours["map50"][index] == pytest.approx(theirs["map50"], abs=1e-9)


@pytest.mark.parametrize("backend", BACKENDS)
def test_the_caps_grow_with_the_labels(backend):
    corners = torch.cartesian_prod(*[torch.arange(12.0) * 20] * 2)
    truth = make_truth(torch.cat([corners, corners + 15], dim=1))
    perfect = make_boxes(truth.boxes, torch.linspace(0.9, 0.5, 144))
    assert (Caps.of(truth[:33]), Caps.of(truth)) == ((300, 100), (600, 500))
    assert coco_map(perfect, truth, 1, 1, backend)["map"] == pytest.approx(1)
    assert resampled_map(perfect, truth, 1, Bootstrap(1, 0))["map"].item() == pytest.approx(1)
