from dataclasses import replace
from unittest import mock

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from scipy.sparse.csgraph import connected_components
from torchvision.ops import box_iou

from yolov8_uq import InputError, cluster_boxes
from yolov8_uq.tuning import CPU, TUNING

# A coarse grid makes ties at the threshold, duplicates and boxes without area common.
grid_boxes = st.lists(
    st.tuples(
        *[st.integers(-3, 5)] * 2, *[st.integers(0, 5)] * 2, st.sampled_from([-2, 0, 3, 900])
    ),
    max_size=50,
)
thresholds = st.sampled_from([1e-3, 0.25, 1 / 3, 0.5, 0.6, 0.75, 1.0])


def assert_scipy_s_partition(boxes, image, threshold, device="cpu"):
    ids = cluster_boxes(boxes.to(device), image.to(device), threshold).cpu().numpy()
    linked = (box_iou(boxes, boxes) >= threshold) & (image[:, None] == image)
    count, expected = connected_components(linked.numpy(), directed=False)
    assert np.array_equal(ids[:, None] == ids, expected[:, None] == expected)
    assert sorted(set(ids.tolist())) == list(range(count))
    return count


@given(grid_boxes, thresholds, st.sampled_from([1, 7, 2**17]), st.sampled_from([1, 0.1, 1e4]))
def test_equals_connected_components_however_it_is_chunked(rows, threshold, budget, unit):
    x, y, width, height, image = torch.tensor(rows, dtype=torch.long).reshape(-1, 5).T
    boxes = torch.stack([x, y, x + width, y + height], dim=1).float() * unit
    with mock.patch.dict(TUNING, cpu=replace(CPU, box_pairs=budget, clustered_boxes=budget)):
        assert_scipy_s_partition(boxes, image, threshold)


@pytest.mark.parametrize("seed", range(5))
def test_noisy_samples_of_crowded_images(seed, device):
    rng = np.random.default_rng(seed)
    corner, size = rng.uniform(0, 200, (90, 2)), rng.uniform(10, 120, (90, 2))
    pick = rng.integers(0, 90, 1500)
    boxes = np.hstack([corner, corner + size])[pick] + rng.normal(0, 5, (1500, 4))
    assert_scipy_s_partition(torch.tensor(boxes).float(), torch.tensor(pick % 4), 0.5, device)


@pytest.mark.parametrize("along", ["x", "y"])
@pytest.mark.parametrize("budget", [50, 2**17])
def test_a_long_shuffled_chain_at_the_threshold_is_one_cluster(along, budget, device):
    # Neighbours overlap by 2 of 4 units: an IoU of exactly 0.5.
    start = torch.randperm(600, generator=torch.Generator().manual_seed(0)).float()
    boxes = torch.stack([start, start * 0, start + 3, start * 0 + 1], dim=1)
    boxes = boxes if along == "x" else boxes[:, [1, 0, 3, 2]]
    image = torch.zeros(600, dtype=torch.long)
    with mock.patch.dict(TUNING, cpu=replace(CPU, box_pairs=budget)):
        assert assert_scipy_s_partition(boxes, image, 0.5, device) == 1
        assert assert_scipy_s_partition(boxes, image, 0.5001, device) == 600


@pytest.mark.parametrize(
    ("boxes", "image", "threshold"),
    [
        (torch.ones(2, 5), torch.zeros(2).long(), 0.5),
        (torch.ones(2, 4), torch.zeros(3).long(), 0.5),
        (torch.ones(2, 4), torch.zeros(2), 0.5),
        (torch.full((2, 4), torch.nan), torch.zeros(2).long(), 0.5),
        (torch.ones(2, 4), torch.zeros(2).long(), 50),
    ],
)
def test_bad_arguments(boxes, image, threshold):
    with pytest.raises(InputError):
        cluster_boxes(boxes, image, threshold)
