from dataclasses import replace

import numpy as np
import pytest
import torch
from PIL import Image

from tests.builders import assert_same_rows, blotches, lively_model
from yolov8_uq import (
    TTA,
    Ensemble,
    ExternalDetector,
    FusionConfig,
    InputError,
    MCDropout,
    Predictor,
    WeightDraws,
)
from yolov8_uq.uncertainty.rules import RULES

ROUNDING = dict(rtol=1e-3, atol=1e-3)
SHAPES = [(96, 64), (50, 130), (96, 64), (200, 140), (8, 8), (400, 8)]


def in_place(found):
    return replace(found, image=found.image * 0)


def test_paths_arrays_and_pil_images_are_the_same(model, tmp_path):
    pixels = blotches()
    Image.fromarray(pixels).save(tmp_path / "a.png")
    sources = [pixels, str(tmp_path / "a.png"), tmp_path / "a.png", Image.fromarray(pixels)]
    predictor = Predictor(model)
    (expected,) = predictor(pixels)
    for found in predictor(iter(sources)):
        assert_same_rows(in_place(found), expected, **ROUNDING)
    assert predictor([]) == []


def test_a_result_depends_on_the_seed_and_not_on_its_company(model, device):
    images = [blotches(*shape, seed) for seed, shape in enumerate(SHAPES)]
    sampler, stream = MCDropout(model, "head", 0.05, samples=6, mode="full"), torch.get_rng_state()
    together = Predictor(sampler, device=device)(images[::-1])[::-1]
    for image, found in zip(images, together, strict=True):
        (alone,) = Predictor(sampler, device=device, batch_size=1)([image])
        assert_same_rows(in_place(found), alone, rtol=1e-2, atol=1e-2)
    assert torch.equal(stream, torch.get_rng_state())
    (reseeded,) = Predictor(sampler, device=device, seed=1)(images[:1])
    assert reseeded.epistemic_box.sum() != together[0].epistemic_box.sum()


def test_boxes_and_covariances_are_in_the_original_pixels(model):
    small = blotches()
    one, three = Predictor(model)([small, small.repeat(3, 0).repeat(3, 1)])
    torch.testing.assert_close(three.boxes, 3 * one.boxes, **ROUNDING)
    torch.testing.assert_close(three.aleatoric_cov, 9 * one.aleatoric_cov, **ROUNDING)
    torch.testing.assert_close(three.aleatoric_box, 9 * one.aleatoric_box, **ROUNDING)


def test_fields_are_indexed_together_and_consistent(model):
    (found,) = Predictor(MCDropout(model, "head", 0.05, samples=8, mode="full"), confidence=0.3)(
        [blotches()]
    )
    assert torch.equal(found.scores, found.scores.sort(descending=True).values)
    assert found.scores.min() > 0.3
    assert torch.equal(found.scores, found.class_probs[range(len(found)), found.labels])
    assert torch.linalg.eigvalsh(found.epistemic_cov).min() > -1e-3
    strong = found[found.scores > found.scores[2]]
    assert {len(value) for value in strong.tensors().values()} == {2}
    assert_same_rows(found[1], strong[1:])


def test_a_model_without_the_head_falls_back_on_the_dfl_variance():
    predictor = Predictor(lively_model(aleatoric=None))
    (found,) = predictor([blotches()])
    assert predictor.sampler.aleatoric_source == "dfl"
    torch.testing.assert_close(found.aleatoric_cov, torch.diag_embed(found.dfl_variance))


def test_an_image_without_detections_has_empty_fields(model):
    (found,) = Predictor(MCDropout(model, "head", 0.01, mode="full"), confidence=0.999999)(
        [blotches()]
    )
    assert (found.boxes.shape, found.class_probs.shape) == ((0, 4), (0, 3))


def test_reduced_precision_finds_nearly_the_same(model):
    (exact,), (rough,) = (
        Predictor(model, precision=p)([blotches()]) for p in ("float32", "bfloat16")
    )
    assert rough.boxes.dtype == torch.float32
    assert 0 < abs(rough.scores[0] - exact.scores[0]) < 0.1


@pytest.mark.parametrize("rule", RULES)
def test_no_tensor_is_made_on_the_default_device(model, rule):
    """Whatever forgets to name its device lands on "meta" and fails, as it would beside a GPU."""
    members = [
        MCDropout(model, "head", 0.05, 2, kind, mode="full")
        for kind in ("element", "channel", "block")
    ]
    distilled = lively_model(epistemic=True)
    model.draws = {"head.boxes.0.out.bias": torch.stack([torch.zeros(64), torch.arange(64.0) / 9])}
    sampler = Ensemble([*members, TTA(distilled), WeightDraws(model)])
    fusion = FusionConfig(rule, consensus=0.2, absent="ignored")
    predictor = Predictor(sampler, device="cpu", fusion=fusion)
    (expected,) = predictor([blotches()])
    with torch.device("meta"):
        (found,) = predictor([blotches()])
        assert len(predictor.sample([blotches()], map_boxes=300).ranked) > 0
    assert len(found)
    assert_same_rows(found, expected)


@pytest.mark.parametrize(
    ("image", "message"),
    [
        ("nowhere.jpg", "nowhere.jpg: no such image"),
        (np.zeros((8, 8, 3)), "uint8"),
        (np.zeros((3, 8, 8), np.uint8), r"\[H, W, 3\]"),
        (torch.zeros(3, 8, 8), "not Tensor"),
    ],
)
def test_bad_images(model, image, message):
    with pytest.raises(InputError, match=message):
        Predictor(model)([image])


def test_no_default_cap_costs_a_detection():
    corners = torch.cartesian_prod(*[torch.arange(200.0) * 3] * 2)
    boxes = torch.cat([corners, corners + 2], dim=1)
    result = dict(boxes=boxes, scores=torch.full((40_000,), 0.5), labels=torch.zeros(40_000))
    detector, image = ExternalDetector(lambda _: [result], ["dot"]), blotches(640, 640)
    assert len(Predictor(detector)(image)[0]) == 40_000
    assert len(Predictor(detector, max_boxes=300)(image)[0]) == 300


@pytest.mark.parametrize("batch_size", [1, 3])
def test_a_camera_is_answered_after_one_batch_and_may_reuse_its_buffer(model, batch_size):
    taken, frame = [], blotches()

    def camera():
        for seed in range(6):
            frame[:] = blotches(seed=seed)
            taken.append(seed)
            yield frame

    predictor = Predictor(model, batch_size=batch_size)
    for seed, found in enumerate(predictor.stream(camera())):
        assert len(taken) <= seed + batch_size
        assert_same_rows(in_place(found), predictor(blotches(seed=seed))[0], **ROUNDING)
