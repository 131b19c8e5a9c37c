import pytest
import torch
from torchvision import ops

from yolov8_uq.ops.boxes import complete_iou, edge_covariance, from_xywh, iou, variances


def random_boxes(count, seed):
    values = torch.rand(count, 4, generator=torch.Generator().manual_seed(seed)) * 50
    return from_xywh(values + 1)


def test_overlaps_equal_torchvision_s():
    a, b = random_boxes(40, 0), random_boxes(30, 1)
    assert torch.equal(iou(a[:, None], b), ops.box_iou(a, b))
    torch.testing.assert_close(complete_iou(a[:, None], b), ops.complete_box_iou(a, b))


@pytest.mark.parametrize("box", [[1.0, 2, 5, 9], [1.0, 2, 5, 2], [3.0, 3, 3, 3]])
def test_ciou_and_its_gradient_are_finite_for_identical_and_flat_boxes(box):
    box = torch.tensor(box, requires_grad=True)
    overlap = complete_iou(box, box.detach())
    overlap.backward()
    assert overlap.isfinite()
    assert box.grad.isfinite().all()


def test_covariance_of_edges_from_variances_of_centre_and_size():
    # x1 = x - w/2 and x2 = x + w/2, so var = vx + vw/4 and cov = vx - vw/4.
    variance = torch.tensor([[1.0, 2, 8, 4]])
    expected = torch.tensor([[3.0, 0, -1, 0], [0, 3, 0, 1], [-1, 0, 3, 0], [0, 1, 0, 3]])
    assert torch.equal(edge_covariance(variance, "xywh")[0], expected)
    assert torch.equal(variances(expected[None], "xywh"), variance)
