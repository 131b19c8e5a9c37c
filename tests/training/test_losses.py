from dataclasses import replace
from unittest import mock

import pytest
import torch
import torch.nn.functional as F

from tests.builders import assert_same_rows, lively_model, make_truth
from yolov8_uq.ops.boxes import from_xywh
from yolov8_uq.structures import Targets
from yolov8_uq.training.assigner import assign
from yolov8_uq.training.losses import (
    AleatoricConfig,
    aleatoric_loss,
    detection_losses,
    heteroscedastic,
)
from yolov8_uq.training.optim import MovingAverage, OptimizerConfig, apply_schedule, build_optimizer

IMAGES = torch.rand(2, 3, 64, 96, generator=torch.Generator().manual_seed(0))


def crowded(count=200):
    values = torch.rand(count, 4, generator=torch.Generator().manual_seed(0))
    boxes = from_xywh(values * torch.tensor([96, 64, 40, 40]) + 1)
    return Targets(torch.arange(count) * 2 // count, boxes, torch.arange(count) % 3)


def test_the_assignment_does_not_depend_on_the_memory_budget(model, device):
    output, targets = model.to(device)(IMAGES.to(device)), crowded().to(device)
    whole = assign(output, targets)
    with mock.patch("yolov8_uq.training.assigner.PAIR_BUDGET", 1000):
        assert_same_rows(assign(output, targets), whole, rtol=1e-5, atol=1e-7)


def test_a_box_between_anchor_centres_is_matched_only_when_widened(model):
    output, tiny = model(IMAGES), make_truth([[29, 29, 35, 35]])
    assert assign(output, tiny).positive.any()
    assert not assign(output, tiny, min_side_px=0).positive.any()


def test_the_losses_never_read_a_value_back_from_the_device(model):
    """Tensors on "meta" have no values, so whatever would wait for a GPU raises here."""
    model, targets = model.to("meta"), crowded().to("meta")
    output = model(IMAGES.to("meta"))
    assignment = assign(output, targets)
    terms = detection_losses(output, targets, assignment)
    terms["aleatoric"] = aleatoric_loss(
        model.aleatoric, output, targets, assignment, AleatoricConfig()
    )
    sum(terms.values()).backward()
    assert all(p.grad is not None for p in model.parameters())


def test_losses_are_float32_whatever_the_network_used(model):
    with torch.autocast("cpu", torch.bfloat16):
        output = model(IMAGES)
    terms = detection_losses(output, crowded(), assign(output, crowded()))
    assert output.class_logits.dtype == torch.bfloat16
    assert {term.dtype for term in terms.values()} == {output.boxes_px().dtype} == {torch.float32}


def test_the_heteroscedastic_loss_is_torch_s_gaussian_nll():
    residual, log_variance = torch.linspace(-9, 9, 20), torch.linspace(-3, 4, 20)
    expected = F.gaussian_nll_loss(residual, residual * 0, log_variance.exp(), reduction="none")
    torch.testing.assert_close(heteroscedastic(residual, log_variance), expected)


@pytest.mark.parametrize("bias", [-1000, 1000])
def test_extreme_variances_stay_finite(model, bias):
    model.aleatoric.out.bias.data.fill_(bias)
    output = model(IMAGES)
    loss = aleatoric_loss(
        model.aleatoric, output, crowded(), assign(output, crowded()), AleatoricConfig(min_iou=0)
    )
    assert loss.isfinite()


@pytest.mark.parametrize("coordinates", ["edges", "xywh"])
@pytest.mark.parametrize("coupled", [False, True])
def test_the_aleatoric_loss_reaches_the_features_only_if_coupled_and_never_the_means(
    coupled, coordinates
):
    model = lively_model(aleatoric=coordinates)
    output = model(IMAGES)
    config = AleatoricConfig(coordinates, coupled)
    aleatoric_loss(model.aleatoric, output, crowded(), assign(output, crowded()), config).backward()
    assert model.aleatoric.out.weight.grad.any()
    assert (model.backbone.stem.conv.weight.grad is not None) == coupled
    assert model.head.boxes[0].out.weight.grad is None


def test_the_aleatoric_weight_anneals_linearly():
    config = AleatoricConfig(weight=0.2, anneal_epochs=4)
    assert [config.weight_at(epoch) for epoch in (0, 1, 4, 9)] == pytest.approx([0, 0.05, 0.2, 0.2])
    assert replace(config, anneal_epochs=0).weight_at(0) == 0.2


def test_the_schedule_by_hand(model):
    config = OptimizerConfig("sgd", lr=0.01, momentum=0.9, warmup_epochs=1, warmup_bias_lr=0.1)
    optimizer = build_optimizer(model, config)
    kernels, gains, biases = optimizer.param_groups
    assert (kernels["weight_decay"], gains["weight_decay"], biases["weight_decay"]) == (
        0.0005,
        0,
        0,
    )
    apply_schedule(optimizer, config, epoch=0.5, epochs=10)
    assert (kernels["lr"], biases["lr"], kernels["momentum"]) == pytest.approx((0.005, 0.055, 0.85))
    apply_schedule(optimizer, config, epoch=5.5, epochs=10)
    assert (kernels["lr"], biases["lr"], kernels["momentum"]) == pytest.approx(
        (0.00505, 0.00505, 0.9)
    )


def test_the_moving_average_by_hand(model):
    weight = model.backbone.stem.conv.weight.data.zero_()
    average = MovingAverage(model)
    weight.fill_(1)
    average.update(steps_taken=2000)
    assert average.model.backbone.stem.conv.weight.mean().item() == pytest.approx(
        1 - 0.9999 * (1 - 1 / torch.e)
    )
