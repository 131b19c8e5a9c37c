import pytest
import torch

from tests.parity.oracle import CASES, targets
from tests.parity.test_inference import assert_within
from yolov8_uq import load_model
from yolov8_uq.model.ultralytics import our_key
from yolov8_uq.structures import Targets
from yolov8_uq.training.assigner import assign
from yolov8_uq.training.losses import LossConfig, detection_losses


@pytest.mark.parametrize("case", CASES)
def test_assignments_losses_and_gradients(answers, case):
    theirs = answers["training"][case]
    model = load_model(answers["checkpoint"]).train()
    image, labels, boxes = targets(case)
    truth = Targets(image, boxes, labels)
    output = model(answers["images"])

    assignment = assign(output, truth)
    chosen = assignment[assignment.positive]
    positive = torch.zeros_like(theirs["positive"])
    positive[chosen.image, chosen.anchor] = True
    scores = torch.zeros_like(theirs["scores"])
    scores[chosen.image, chosen.anchor, labels[chosen.target]] = chosen.quality
    assert torch.equal(positive, theirs["positive"])
    assert (case == "empty") == (len(chosen) == 0)
    torch.testing.assert_close(boxes[chosen.target], theirs["boxes"][chosen.image, chosen.anchor])
    torch.testing.assert_close(scores, theirs["scores"], rtol=1e-4, atol=1e-6)

    terms = detection_losses(output, truth, assignment)
    losses = torch.stack([getattr(LossConfig(), name) * term for name, term in terms.items()])
    torch.testing.assert_close(losses, theirs["losses"], rtol=1e-4, atol=0)

    for loss, (box_gradient, class_gradient) in zip(
        losses, theirs["output_gradients"], strict=True
    ):
        raw = output.box_logits, output.class_logits
        ours = torch.autograd.grad(loss, raw, retain_graph=True)
        assert_within(ours[0].flatten(2).mT, box_gradient)
        assert_within(ours[1].mT, class_gradient)

    losses.sum().backward()
    for key, gradient in theirs["weight_gradients"].items():
        error = model.get_parameter(our_key(key)).grad - gradient
        assert error.norm() <= 1e-4 * gradient.norm(), key
