import pytest
import torch
from torchvision.ops import nms

from tests.builders import make_samples
from yolov8_uq.ops.boxes import from_xywh
from yolov8_uq.uncertainty.suppression import suppress


@pytest.mark.parametrize("multi_label", [False, True])
def test_equals_nms_of_each_sample_and_class_alone(multi_label, device):
    rng = torch.Generator().manual_seed(0)
    boxes, probs = (
        from_xywh(torch.rand(900, 4, generator=rng) * 30 + 20),
        torch.rand(900, 3, generator=rng),
    )
    samples = make_samples(
        list(zip([0, 1, 2] * 300, boxes.tolist(), probs.tolist(), strict=True)), 3
    )
    kept = suppress(samples.to(device), 0.3, 0.6, 25, multi_label).to("cpu")
    for t in range(3):
        own, expected = samples[samples.sample == t], []
        for label in range(3):
            rows = own[(own.class_probs[:, label] > 0.3) & (multi_label | (own.labels == label))]
            scores = rows.class_probs[:, label]
            expected += [(scores[i].item(), label) for i in nms(rows.boxes, scores, 0.6)]
        ours = kept[kept.sample == t]
        assert (
            list(zip(ours.scores.tolist(), ours.labels.tolist(), strict=True))
            == sorted(expected)[::-1][:25]
        )


def test_a_box_records_how_the_anchors_it_suppressed_agree():
    rows = [(0, [0, 0, 100, 100], [0.9]), (0, [8, 0, 100, 96], [0.3]), (1, [2, 0, 100, 100], [0.5])]
    kept = suppress(make_samples(rows, count=2), 0.1, 0.7, 300)
    torch.testing.assert_close(kept.anchor_spread, torch.tensor([[2.0, 0, 0, 1], [0, 0, 0, 0]]))
    assert kept.anchor_score.tolist() == pytest.approx([0.6, 0.5])
