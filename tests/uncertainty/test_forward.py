"""Whatever a researcher does to `forward` takes effect."""

import copy
from dataclasses import replace

import onnxruntime
import pytest
import torch

from tests.builders import assert_same_rows, blotches, lively_model
from yolov8_uq import MCDropout, Predictor, WeightDraws, load_model
from yolov8_uq.model.blocks import ConvBlock
from yolov8_uq.model.detector import Detector, Exportable
from yolov8_uq.model.head import Head
from yolov8_uq.uncertainty.samplers import SinglePass
from yolov8_uq.uncertainty.samplers.shortcuts import agrees_with_forward


def drawn(model):
    model.draws = {"head.boxes.0.out.bias": torch.stack([torch.zeros(64), torch.arange(64.0) / 9])}
    return WeightDraws(model)


SAMPLERS = {
    "single": SinglePass,
    "full": lambda model: MCDropout(model, "head", 0.02, samples=2, mode="full"),
    "spread": lambda model: MCDropout(model, "head", 0.02, samples=2),
    "draws": drawn,
}


class Blind(Detector):
    def forward(self, images):
        return super().forward(images * 0)


@pytest.mark.parametrize("sampler", SAMPLERS.values(), ids=SAMPLERS)
def test_an_edit_to_the_head_s_source_takes_effect(model, sampler, monkeypatch):
    assert len(Predictor(sampler(model))(blotches())[0]) > 3

    def forward(self, features, original=Head.forward):
        output = original(self, features)
        return replace(output, class_logits=output.class_logits - 10)

    monkeypatch.setattr(Head, "forward", forward)
    assert len(Predictor(sampler(model))(blotches())[0]) == 0


@pytest.mark.parametrize("sampler", [SinglePass, drawn])
def test_a_subclass_s_forward_takes_effect(model, sampler):
    blind = copy.deepcopy(model)
    blind.__class__ = Blind
    (expected,) = Predictor(sampler(model), confidence=0.02)(blotches() * 0)
    (found,) = Predictor(sampler(blind), confidence=0.02)(blotches())
    assert len(found)
    assert_same_rows(found, expected, rtol=1e-3, atol=1e-3)


def test_hooks_and_edited_blocks_switch_the_shortcuts_off(model, monkeypatch):
    assert agrees_with_forward(model.for_inference())
    hooked = model.for_inference()
    hooked.head.boxes[1].out.register_forward_hook(lambda *_: None)
    assert not agrees_with_forward(hooked)
    monkeypatch.setattr(ConvBlock, "forward", lambda self, x: self.before_dropout(x).clamp(max=6))
    assert not agrees_with_forward(model.for_inference())


def test_trained_weights_take_the_shortcuts(coco_weights):
    assert agrees_with_forward(load_model(coco_weights).for_inference())


@torch.no_grad()
def test_export_gives_the_boxes_and_their_aleatoric_variance(tmp_path):
    model, images = lively_model(aleatoric="xywh"), torch.rand(2, 3, 64, 96)
    output = model(images)
    anchors = output.map(lambda values: values.flatten(0, 1))
    covariances = model.aleatoric_cov_px(anchors).unflatten(0, (2, -1))
    expected = output.boxes_px(), output.class_logits.sigmoid(), covariances

    program = torch.export.export(Exportable(model), (torch.zeros_like(images),))
    torch.testing.assert_close(program.module()(images), expected, rtol=1e-3, atol=1e-3)
    torch.onnx.export(program, f=tmp_path / "model.onnx", dynamo=True)
    session = onnxruntime.InferenceSession(tmp_path / "model.onnx")
    results = tuple(map(torch.from_numpy, session.run(None, {"images": images.numpy()})))
    torch.testing.assert_close(results, expected, rtol=1e-3, atol=1e-3)
