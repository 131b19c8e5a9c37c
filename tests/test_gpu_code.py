"""The GPU's code, run on the CPU: it gives the CPU's results, and seldom waits for the device."""

import copy
from dataclasses import replace
from functools import cache
from types import SimpleNamespace
from unittest import mock

import pytest
import torch

from benchmarks.waits import DEVICE, standing_in
from tests.builders import assert_same_rows, blotches, cluttered_scene, lively_model
from yolov8_uq import TTA, Ensemble, ExternalDetector, MCDropout, Predictor, WeightDraws
from yolov8_uq.data.chunks import Chunk
from yolov8_uq.data.letterbox import network_input
from yolov8_uq.model.dropout import KINDS, Dropout, Streams
from yolov8_uq.ops.nms import nms
from yolov8_uq.seeding import derive_seed
from yolov8_uq.structures import Samples
from yolov8_uq.training.assigner import assign
from yolov8_uq.tuning import GPU, TUNING, sample_pixels, tuning
from yolov8_uq.uncertainty.rules import FusionConfig, matching

IMAGES = [blotches(seed=seed) for seed in range(4)]
BATCH = network_input(torch.stack(list(map(torch.from_numpy, IMAGES[:2]))))
CLOSE = dict(rtol=2e-3, atol=2e-3)
member = cache(lively_model)


def as_gpu(**changes):
    return mock.patch.dict(TUNING, cpu=replace(GPU, **changes))


def drawn():
    model = copy.deepcopy(member())
    bias = model.head.boxes[0].out.bias.detach()
    model.draws = {"head.boxes.0.out.bias": torch.stack([bias, bias * 1.1, bias * 0.9])}
    return WeightDraws(model)


def external():
    def detect(images):
        boxes = torch.arange(4, device=images.device) * 9 + images[:, 0, 0, :3, None] * 30
        return [dict(boxes=b, scores=b[:, 0] / 30, labels=b[:, 0].long() % 2) for b in boxes]

    return ExternalDetector(detect, ["a", "b"], 96)


EXACT = {
    "single": member,
    "views": lambda: TTA(member()),
    "nested": lambda: TTA(Ensemble([member(), member(1)]), scales=[1]),
    "draws": drawn,
    "external": external,
}
RANDOM = {
    f"{site} {mode}": lambda site=site, mode=mode: MCDropout(member(), site, 0.05, 4, mode=mode)
    for site in ("head", "neck")
    for mode in ("full", "spread")
}


@pytest.mark.parametrize("name", EXACT)
def test_the_results_are_the_cpu_s(name):
    predictor = Predictor(EXACT[name](), device="cpu")
    chunk = Chunk([7, 3], IMAGES[:2], [(96, 64)] * 2)
    expected = [*predictor(IMAGES), *predictor.sample_chunk(chunk, 20)[:2]]
    with standing_in(predictor):
        found = [*predictor(IMAGES), *predictor.sample_chunk(chunk, 20)[:2]]
    for ours, theirs in zip(found, expected, strict=True):
        assert len(theirs)
        assert_same_rows(ours, theirs, **CLOSE, equal_nan=True)


@pytest.mark.parametrize("name", [*EXACT, *RANDOM])
def test_more_images_take_no_more_waits_and_operations(name):
    predictor, counts = Predictor((EXACT | RANDOM)[name](), device="cpu"), []
    for copies in (1, 3):
        with standing_in(predictor) as counted:
            predictor(IMAGES[:2] * copies)
        counts.append((counted.waits.total(), counted.operations))
    assert counts[0][0] == counts[1][0] <= 30
    assert counts[0][1] == counts[1][1] or name == "external"  # whose results come image by image


@pytest.mark.parametrize(
    ("wait", "count"),
    [
        (lambda x: (x + 1).topk(2).values.to("cpu", non_blocking=True).tolist(), 0),
        (lambda x: (x.tolist(), x.sum().item(), bool(x[0]), x.cpu(), x.to("cpu")), 5),
        (lambda x: (x[x > 1], x.nonzero(), x.unique(), x.bincount(), x.repeat_interleave(x)), 5),
        (lambda x: (x.new_tensor([1]), torch.ones(1).to(x.device), x[torch.arange(2)]), 3),
    ],
)
def test_the_stand_in_sees_each_kind_of_wait(wait, count):
    with standing_in(SimpleNamespace(sampler=torch.nn.Identity(), device=None)) as counted:
        wait(torch.arange(4, device=DEVICE))
    assert counted.waits.total() == count


def test_a_member_with_far_more_boxes_than_the_first_loses_none():
    shy = copy.deepcopy(member())
    for tower in shy.head.classes:
        tower.out.bias.data -= 9
    ensemble = Ensemble([shy, member(1), member()])
    expected = ensemble(BATCH, 0.1, [0, 1])
    with as_gpu():
        found = ensemble(BATCH, 0.1, [0, 1])
    assert len(expected) > 50
    assert_same_rows(_in_order(found), _in_order(expected), **CLOSE)


def _in_order(found, min_score=0.1):
    found = found[found.scores > min_score]
    return found[(found.sample * 100 + found.image).argsort(stable=True)]


class RowDropout(Dropout):
    def keep(self, shape, device):
        return torch.rand(*shape[:3], 1, device=device) >= self.p


@pytest.mark.parametrize(
    ("site", "mode", "kind"),
    [
        *(("head", "full", kind) for kind in ("element", "channel", "block", "rows")),
        ("head", "spread", "element"),
        ("head", "spread", "rows"),
        ("neck", "spread", "element"),
    ],
)
def test_masks_follow_from_the_pixels_and_the_seed_alone(site, mode, kind):
    with mock.patch.dict(KINDS, rows=RowDropout):
        sampler = MCDropout(member(), site, 0.05, 4, kind, mode)
    assert sampler.uses_streams == (kind != "rows")
    predictor = Predictor(sampler, device="cpu")
    with as_gpu():
        together = predictor(IMAGES)[2]
    with as_gpu(**{} if kind == "rows" else {"sample_pixels": 3 * 96 * 64}):
        (alone,) = predictor(IMAGES[2])
        predictor.config = replace(predictor.config, seed=1)
        (reseeded,) = predictor(IMAGES[2])
    assert_same_rows(replace(together, image=together.image * 0), alone, **CLOSE)
    assert 0 < alone.epistemic_box.sum() != reseeded.epistemic_box.sum()


@pytest.mark.parametrize("site", ["head", "neck", "backbone"])
@torch.no_grad()
def test_dropout_equals_the_plain_module_with_the_same_streams(site):
    sampler, seeds = MCDropout(member(), site, 0.1, 3, mode="full"), [5, 6]
    with as_gpu(sample_pixels=4 * 96 * 64):
        found = _in_order(sampler(BATCH, 0.1, seeds))
        spread = MCDropout(member(), site, 0.1, 3, mode="spread")(BATCH, 0, seeds)
    # `forward` runs the towers in another order, so each module starts where the sampler's did.
    starts, original = {}, Dropout.forward

    def forward(module, x):
        module.streams.used = starts.setdefault(module, module.streams.used)
        return original(module, x)

    with as_gpu(), mock.patch.object(Dropout, "forward", forward):
        sampler(BATCH, 0.1, seeds)
        with sampler._streams(seeds, range(3), BATCH.device):
            output = sampler.model(BATCH.repeat(3, 1, 1, 1))
    passing = output.class_logits.sigmoid().amax(-1) > 0.1
    assert torch.equal(found.sample * 2 + found.image, passing.nonzero()[:, 0])
    torch.testing.assert_close(found.boxes, output[passing].boxes_px(), **CLOSE)
    if site != "head":
        variance = output.boxes_px().view(3, -1, 4).var(0, correction=0)
        torch.testing.assert_close(spread.epistemic_cov.diagonal(0, 1, 2), variance, **CLOSE)


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("p", [0.1, 0.5])
def test_streams_drop_each_position_with_probability_p(kind, p):
    dropout = KINDS[kind](p)
    dropout.streams = Streams(torch.tensor([derive_seed(row) for row in range(100)]))
    dropped = dropout(torch.ones(100, 99, 7, 9)) == 0
    assert (dropped.float().mean((0, 1)) - p).abs().max() < 5 * (p * (1 - p) / 9900) ** 0.5


def test_streams_are_independent_along_every_axis_and_between_calls():
    streams = Streams(torch.arange(16))  # Even neighbouring seeds will do.
    draws = torch.stack([streams.draw((16, 64, 64, 16)) for _ in range(2)])
    z = ((draws < int(0.3 * 2**16) - 2**15).float() - 0.3) / 0.21**0.5
    shifts = [(1, axis) for axis in range(1, 5)] + [(2, 4), (4, 4), (8, 4)]
    for product in (z, z[0] * z[1], *(z * z.roll(*shift) for shift in shifts)):
        assert product.mean().abs() < 4.5 / product.numel() ** 0.5


@pytest.mark.parametrize("seed", range(6))
def test_nms_and_matching_are_the_cpu_s_with_ties_and_chains(seed):
    found, _ = cluttered_scene(seed, images=4)
    samples = Samples(**found.tensors(), sample=torch.arange(len(found)) % 5, count=5)
    chain = torch.arange(50.0)[:, None] * torch.tensor([1, 0, 1, 0]) + torch.tensor([0, 0, 4, 1])

    def results():
        kept = nms(found.boxes, found.image, 0.5).keep, nms(chain, torch.zeros(50).long(), 0.5).keep
        return *kept, matching(samples, samples.image, FusionConfig().iou)

    expected = results()
    with as_gpu():
        torch.testing.assert_close(results(), expected)
    assert expected[1].tolist() == list(range(0, 50, 2))


@torch.no_grad()
def test_the_assignment_is_the_cpu_s():
    output, truth = member()(BATCH), cluttered_scene(0, images=3, objects=8)[1]
    expected = assign(output, truth, 8)
    with as_gpu():
        assert_same_rows(assign(output, truth, 8), expected)


def test_other_devices_count_as_gpus_and_small_gpus_take_fewer_samples_at_once():
    assert tuning(torch.device("mps")) == tuning(torch.device("cuda", 1)) == GPU
    with mock.patch("torch.cuda.get_device_properties") as properties:
        properties.return_value.total_memory = 8 * 2**30
        n, x = (sample_pixels(torch.device("cuda", 0), width) // 640**2 for width in (16, 80))
    assert (n, x) == (81, 16)
