from contextlib import ExitStack, contextmanager
from dataclasses import replace
from unittest import mock

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from scipy.sparse.csgraph import connected_components
from torch.overrides import TorchFunctionMode
from torchvision.ops import box_iou

from benchmarks.clustering import weak_boxes, worst_cases
from yolov8_uq import InputError, cluster_boxes
from yolov8_uq.ops import clustering, overlaps
from yolov8_uq.structures import Samples
from yolov8_uq.tuning import CPU, TUNING
from yolov8_uq.uncertainty.rules import matching

# A coarse grid makes ties at the threshold, duplicates and boxes without area common.
grid_boxes = st.lists(
    st.tuples(
        *[st.integers(-3, 5)] * 2, *[st.integers(0, 5)] * 2, st.sampled_from([-2, 0, 3, 900])
    ),
    max_size=50,
)
thresholds = st.sampled_from([1e-3, 0.25, 1 / 3, 0.5, 0.6, 0.75, 1.0])
budgets, units = st.sampled_from([1, 7, 2**17]), st.sampled_from([1, 0.1, 1e4])


def assert_scipy_s_partition(boxes, image, threshold, device="cpu"):
    ids = cluster_boxes(boxes.to(device), image.to(device), threshold).cpu().numpy()
    linked = (box_iou(boxes, boxes) >= threshold) & (image[:, None] == image)
    count, expected = connected_components(linked.numpy(), directed=False)
    assert np.array_equal(ids[:, None] == ids, expected[:, None] == expected)
    assert sorted(set(ids.tolist())) == list(range(count))
    return count


def on_grid(rows, unit=1):
    x, y, width, height, image = torch.tensor(rows, dtype=torch.long).reshape(-1, 5).T
    return torch.stack([x, y, x + width, y + height], dim=1).float() * unit, image


@contextmanager
def searching(budget, tree):
    """In pieces of `budget`, and with `tree` as if every image were crowded."""
    with ExitStack() as stack:
        small = replace(CPU, box_pairs=budget, clustered_boxes=budget)
        stack.enter_context(mock.patch.dict(TUNING, cpu=small))
        if tree or budget == 7:
            stack.enter_context(mock.patch.object(overlaps, "_SORT_COST", 0))
        if tree:
            stack.enter_context(mock.patch.multiple(overlaps, _STORE_COST=0, _SEARCH_COST=0))
            stack.enter_context(mock.patch.object(clustering, "_MOST_HULLS", 5))
        yield


@given(grid_boxes, thresholds, budgets, units, st.booleans())
def test_equals_connected_components_however_it_searches(rows, threshold, budget, unit, tree):
    with searching(budget, tree):
        assert_scipy_s_partition(*on_grid(rows, unit), threshold)


@given(grid_boxes, grid_boxes, thresholds, budgets, units, st.booleans())
def test_overlaps_are_those_of_trying_every_pair(first, second, threshold, budget, unit, tree):
    (a, a_image), (b, b_image) = on_grid(first, unit), on_grid(second, unit)

    def table(pairs, columns):
        i, j, overlap = overlaps.join_pairs(pairs, a)
        return torch.zeros(len(a), len(columns)).index_put_((i, j), overlap, accumulate=True)

    def expected(boxes, image):
        every = box_iou(a, boxes)
        return every.where((every >= threshold) & (a_image[:, None] == image), 0)

    with searching(budget, tree):
        between = table(overlaps.overlaps_between(a, b, a_image << 40, b_image << 40, threshold), b)
        within = table(overlaps.overlaps_within(a, a_image, threshold), a)
    assert torch.equal(between, expected(b, b_image))
    assert torch.equal(within + within.T, expected(a, a_image).fill_diagonal_(0))


@pytest.mark.parametrize("shape", worst_cases(1))
def test_worst_cases_are_exact_and_far_from_quadratic(shape):
    with searching(2**12, tree=True):
        assert_scipy_s_partition(worst_cases(1500)[shape], torch.zeros(1500).long(), 0.5)
    work = []
    for count in (4000, 16000):
        with CountElements() as counter:
            cluster_boxes(worst_cases(count)[shape], torch.zeros(count).long())
        work.append(counter.elements)
    assert work[1] < 8 * work[0]  # Quadratic would be 16 times.


class CountElements(TorchFunctionMode):
    """Work, measured without a clock."""

    elements = 0

    def __torch_function__(self, function, types, args=(), kwargs=None):
        result = function(*args, **kwargs or {})
        self.elements += result.numel() if isinstance(result, torch.Tensor) else 0
        return result


def plain_matching(samples, threshold):
    """The rule of `matching` over a full table of pairs; each box's leader."""
    boxes, scores, sample = samples.boxes, samples.scores.tolist(), samples.sample.tolist()
    overlap, same = box_iou(boxes, boxes), samples.labels[:, None] == samples.labels
    linked = (overlap >= threshold) & (same | (overlap >= 0.7))
    linked &= (samples.image[:, None] == samples.image) & (
        samples.sample[:, None] != samples.sample
    )
    linked, affinity = linked.tolist(), (overlap + same).tolist()
    free, leader = sorted(range(len(boxes)), key=lambda i: boxes[i, 0].item()), {}
    while free:
        ranked = sorted(free, key=lambda i: -scores[i])
        leads = {i for n, i in enumerate(ranked) if not any(linked[i][j] for j in ranked[:n])}
        offers = {}
        for i in sorted(set(free) - leads):
            if near := [j for j in free if j in leads and linked[i][j]]:
                offers.setdefault((max(near, key=affinity[i].__getitem__), sample[i]), []).append(i)
        leader |= {i: i for i in leads}
        leader |= {max(own, key=affinity[j].__getitem__): j for (j, _), own in offers.items()}
        free = [i for i in free if i not in leader]
    return torch.tensor([leader[i] for i in range(len(boxes))])


@pytest.mark.parametrize(("budget", "tree"), [(2**17, False), (500, False), (500, True)])
@pytest.mark.parametrize("count", [2, 7, 20])
def test_matching_gives_the_same_clusters_whichever_links_it_lists(count, budget, tree):
    generator = torch.Generator().manual_seed(count)
    x, y, w, h, image, label, score = torch.randint(4, (7, 400), generator=generator)
    boxes = torch.stack([x, y, x + w + 3, y + h + 3], dim=1).float()  # Ties are everywhere.
    sample = torch.randint(count, (400,), generator=generator)
    samples = Samples(
        image=image % 2, boxes=boxes, labels=label % 2, scores=score / 4, sample=sample, count=count
    )
    with searching(budget, tree):
        ids = matching(samples, samples.image, 0.5)
    assert torch.equal(ids, plain_matching(samples, 0.5).unique(return_inverse=True)[1])


def test_matching_is_linear_in_the_samples():
    work = []
    for count in (30, 300):
        samples = weak_boxes(count, places=200)
        with CountElements() as counter:
            matching(samples, samples.image, 0.5)
        work.append(counter.elements)
    assert work[1] < 15 * work[0]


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
