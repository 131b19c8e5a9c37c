from dataclasses import replace
from math import log

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from tests.builders import assert_same_rows, make_samples
from yolov8_uq import FusionConfig
from yolov8_uq.ops.boxes import iou
from yolov8_uq.structures import FIELDS, Field, Samples
from yolov8_uq.uncertainty.fusion import cluster_faults, fuse, fuse_by_label
from yolov8_uq.uncertainty.rules import THESIS_FUSION as THESIS
from yolov8_uq.uncertainty.rules import matching
from yolov8_uq.uncertainty.suppression import suppress

DEFAULT = FusionConfig()
BOX = [0, 0, 100, 100]

# Two of four samples see one object.
PAIR = make_samples(
    [
        (0, [0, 0, 100, 100], [0.9, 0.5], [1, 2, 3, 4]),
        (2, [4, 0, 102, 94], [0.75, 0.2], [3, 2, 5, 4]),
    ],
    count=4,
)


def h(p):
    return -p * log(p) - (1 - p) * log(1 - p)


def test_the_default_measures_by_hand():
    found = fuse(PAIR, DEFAULT, 0.25)
    assert found.boxes.tolist() == [[2, 0, 101, 97]]
    assert found.support.item() == 0.5
    assert found.class_probs[0].tolist() == pytest.approx([1.65 / 4, 0.7 / 4])
    assert found.scores.item() == pytest.approx(1.65 / 4)

    half_gap = torch.tensor([2.0, 0, 1, -3])
    assert torch.equal(found.epistemic_cov[0], half_gap.outer(half_gap))
    assert found.epistemic_box.item() == (4 + 0 + 1 + 9) / 4
    assert torch.equal(found.aleatoric_cov[0], torch.diag(torch.tensor([2.0, 2, 4, 4])))
    assert found.aleatoric_box.item() == 3
    # The two samples that missed the object are certain that there is none.
    expected = (h(0.9) + h(0.5) + h(0.75) + h(0.2)) / 4
    assert found.aleatoric_class.item() == pytest.approx(expected)
    assert found.epistemic_class.item() == pytest.approx(
        h(1.65 / 4) + h(0.7 / 4) - expected, abs=1e-6
    )


def test_the_thesis_measures_by_hand():
    found = fuse(PAIR, THESIS, 0.25)
    assert found.scores.item() == pytest.approx(0.825)
    # var(x) = (2 + 4) / 4 and var(w) = 2 + 4, and likewise for y and h.
    assert found.aleatoric_box.item() == (1.5 + 1.5 + 6 + 6) / 4
    # The odds are 9 : 1 and 3 : 1/4, so the softmax gives the first class 9/10 and 12/13.
    expected = (h(9 / 10) + h(12 / 13)) / 2
    assert found.aleatoric_class.item() == pytest.approx(expected, abs=1e-6)
    mutual_information = h((9 / 10 + 12 / 13) / 2) - expected
    assert found.epistemic_class.item() == pytest.approx(mutual_information, abs=1e-6)


@pytest.mark.parametrize(
    ("seen", "count", "consensus"), [(10, 20, 0.5), (3, 10, 0.3), (7, 10, 0.7)]
)
@pytest.mark.parametrize("config", [DEFAULT, THESIS])
def test_consensus_is_inclusive(seen, count, consensus, config):
    rows, config = [(t, BOX, [0.99]) for t in range(seen)], replace(config, consensus=consensus)
    assert len(fuse(make_samples(rows, count), config, 0.1)) == 1
    assert len(fuse(make_samples(rows[1:], count), config, 0.1)) == 0


def test_the_thesis_rule_chains_and_counts_a_sample_once():
    rows = [(0, BOX, [0.9]), (1, [30, 0, 130, 100], [0.8]), (0, [60, 0, 160, 100], [0.7])]
    samples = make_samples(rows, count=4)
    assert fuse(samples, THESIS, 0.25).support.tolist() == [0.5]
    assert [column.tolist() for column in cluster_faults(samples, THESIS, 0.25)] == [
        [0],
        [True],
        [True],
    ]
    assert [column.tolist() for column in cluster_faults(samples, DEFAULT, 0.25)] == [
        [0],
        [False],
        [False],
    ]


def test_disagreement_about_the_class_is_one_epistemically_uncertain_detection():
    found = fuse(make_samples([(0, BOX, [0.9, 0.1]), (1, BOX, [0.1, 0.9])], 2), DEFAULT, 0.25)
    assert found.epistemic_class.tolist() == pytest.approx([2 * (log(2) - h(0.9))])


def test_a_score_just_below_the_threshold_is_not_a_miss():
    found = fuse(make_samples([(0, BOX, [0.3]), (1, BOX, [0.24])], 2), DEFAULT, 0.25)
    assert found.scores.tolist() == pytest.approx([0.27])


candidates = st.lists(
    st.tuples(
        st.integers(0, 3),
        st.tuples(*[st.integers(0, 4)] * 2, *[st.integers(6, 10)] * 2),
        st.tuples(*[st.sampled_from([0.01, 0.2, 0.3, 0.55, 0.9, 1.0])] * 3),
    ),
    min_size=1,
    max_size=30,
)


@given(candidates, st.integers(2, 7))
def test_identical_samples_give_exactly_the_single_model(rows, count):
    one = make_samples([(0, box, probs) for _, box, probs in rows], count=1)
    one = suppress(replace(one, boxes=one.boxes * 1.37), 0.1, 0.7, 300)
    many = Samples.cat([replace(one, sample=one.sample + t, count=count) for t in range(count)])
    alone, fused = (_by_position(fuse(samples, DEFAULT, 0.25)) for samples in (one, many))
    assert_same_rows(fused, alone)
    assert not fused.epistemic_cov.any()
    assert not fused.epistemic_class.any()


def _by_position(found):
    keys = torch.column_stack([found.boxes, found.labels]).tolist()
    return found[sorted(range(len(found)), key=keys.__getitem__)]


@given(candidates)
def test_matching_takes_one_box_per_sample_and_does_not_chain(rows):
    samples = make_samples(rows, count=4)
    ids = matching(samples, samples.image, 0.5)
    for cluster in (samples[ids == id] for id in range(ids.max() + 1)):
        assert len(cluster.sample.unique()) == len(cluster) > 0
        assert (iou(cluster.boxes[:, None], cluster.boxes) >= 0.5).all(1).any()


@pytest.mark.parametrize("config", [DEFAULT, THESIS])
def test_the_order_of_samples_does_not_matter(config):
    rng = torch.Generator().manual_seed(0)
    boxes = (
        torch.tensor(BOX)
        + 25 * torch.randn(60, 4, generator=rng)
        + 60 * (torch.arange(60) % 3)[:, None]
    )
    probs = torch.rand(60, 2, generator=rng)
    samples = make_samples(
        list(zip([*range(5)] * 12, boxes.tolist(), probs.tolist(), strict=True)), 5
    )
    shuffled = replace(samples, sample=4 - samples.sample)[torch.randperm(60, generator=rng)]
    assert_same_rows(
        fuse(shuffled, config, 0.25), fuse(samples, config, 0.25), rtol=1e-4, atol=1e-3
    )


@pytest.mark.parametrize("config", [DEFAULT, THESIS])
def test_no_boxes(config):
    found = fuse(PAIR[:0], config, 0.25)
    assert found.epistemic_cov.shape == (0, 4, 4)
    assert found.class_probs.shape == (0, 2)


@pytest.mark.parametrize("entropy", ["bernoulli", "softmax"])
def test_a_miss_is_the_strongest_disagreement(entropy):
    def disagreement(other):
        samples = make_samples([(0, BOX, [0.9, 0.01]), (1, BOX, [other, 0.001])], 2)
        return fuse(samples, FusionConfig(entropy=entropy), 0.25).epistemic_class.item()

    assert disagreement(0.12) > disagreement(0.13) > 0
    by_hand = h(0.45) + h(0.005) - (h(0.9) + h(0.01)) / 2 if entropy == "bernoulli" else log(2)
    assert disagreement(0.12) == pytest.approx(by_hand, abs=1e-5)


@given(candidates)
def test_fusion_leaves_no_pair_that_nms_would_merge(rows):
    samples = suppress(make_samples(rows, count=4), 0.1, 0.7)
    config = FusionConfig(consensus=0)
    for found in (fuse(samples, config, 0.01), fuse_by_label(samples, config)):
        overlap = iou(found.boxes[:, None], found.boxes) * (found.labels[:, None] == found.labels)
        assert (overlap.triu(1) <= 0.7).all()


def test_boxes_that_averaging_moves_onto_each_other_become_one():
    rows = [(0, BOX, [0.9, 0.0]), (0, [0, 0, 100, 90], [0.4, 0.5]), (1, BOX, [0.8, 0.0])]
    rows += [(1, [0, 0, 100, 69], [0.6, 0.0])]
    assert fuse(make_samples(rows, 2), DEFAULT, 0.25).scores.tolist() == pytest.approx([0.85])


@pytest.mark.parametrize(("average", "expected"), [("mean", 2), ("amax", 3), ("strongest", 1)])
def test_a_field_says_once_how_it_rescales_mirrors_and_averages(average, expected, monkeypatch):
    monkeypatch.setitem(FIELDS, "reach", Field(edge_axes=1, px_power=1, average=average))
    monkeypatch.setitem(FIELDS, "stride", Field(px_power=1))
    samples = PAIR.with_fields(
        reach=torch.tensor([[1.0, 0, 0, 0], [3, 0, 0, 0]]), stride=torch.ones(2)
    )
    found = fuse(samples.moved(torch.full((4,), 5.0), torch.zeros(())).mirrored(900), DEFAULT, 0.25)
    assert (found.reach.tolist(), found.stride.tolist()) == ([[0, 0, 5 * expected, 0]], [5])
