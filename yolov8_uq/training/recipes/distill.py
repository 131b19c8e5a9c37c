"""Distilling a sampler into the epistemic head's structured Gaussian.

The teacher detects on each training batch, and its fused detections take the place of labels.
A detector that is not frozen is also drawn towards the teacher's boxes.
"""

import math
from dataclasses import dataclass, replace

import torch
import torch.nn.functional as F
from torch import Tensor

from yolov8_uq.errors import require
from yolov8_uq.model.detector import Detector
from yolov8_uq.model.head import HeadOutput
from yolov8_uq.model.uncertainty_heads import EpistemicHead
from yolov8_uq.ops.boxes import iou
from yolov8_uq.ops.matching import CORRECT_IOU
from yolov8_uq.predictor import Predictor
from yolov8_uq.structures import Detections
from yolov8_uq.training.assigner import assign
from yolov8_uq.training.recipes.base import Recipe, Run
from yolov8_uq.uncertainty.methods import MethodConfig, build_sampler
from yolov8_uq.uncertainty.suppression import suppress


@dataclass(frozen=True)
class DistillConfig:
    teacher: MethodConfig = MethodConfig()

    def __post_init__(self) -> None:
        require(self.teacher.weights, "distill.teacher.weights is needed")
        require(not self.teacher.calibration, "a teacher is raw; calibrate the student afterwards")

    def build(self, model: Detector, run: Run) -> Recipe:
        teacher = build_sampler(self.teacher)
        require(teacher.draws > 1, "distill.teacher needs several samples: members, dropout or tta")
        require(teacher.spec.classes == model.spec.classes, "distill.teacher has other classes")
        model.epistemic = EpistemicHead(model.head.box_width)
        model.spec = replace(model.spec, epistemic=True)
        return Distill(Predictor(teacher, device=run.world.device, precision=run.precision), run)


class Distill(Recipe):
    def __init__(self, teacher: Predictor, run: Run) -> None:
        super().__init__()
        self.teacher, self.run = teacher, run
        self.identity = teacher.sampler.identity

    def penalties(
        self, model: Detector, images: Tensor, outputs: list[HeadOutput], epoch: float
    ) -> dict[str, Tensor]:
        assert model.epistemic is not None
        output, taught = outputs[0], self._teach(images)
        assignment = assign(output, taught, self.run.min_side_px)
        chosen, taught = assignment.select(output), taught[assignment.target]
        student, boxes_px = model.epistemic(chosen), chosen.boxes_px()

        residual_grid = (taught.boxes - boxes_px) / chosen.strides - student.shift_grid
        covariance_grid = taught.epistemic_cov / chosen.strides[..., None].square()
        entropy = (taught.aleatoric_class + taught.epistemic_class).clamp(min=1e-9)
        shares = student.epistemic_share, taught.epistemic_class / entropy
        losses = {
            "distilled_box": cross_entropy(student.cholesky, residual_grid, covariance_grid) / 4,
            "distilled_class": F.binary_cross_entropy(*shares, reduction="none"),
        }
        weights = assignment.quality * (iou(taught.boxes, boxes_px.detach()) >= CORRECT_IOU)
        total = self.run.world.mean(weights.sum()).clamp(min=1)
        return {name: (weights * loss).sum() / total for name, loss in losses.items()}

    @torch.no_grad()
    def _teach(self, images: Tensor) -> Detections:
        config = self.teacher.config
        seeds = torch.randint(2**62, (len(images),), device="cpu").tolist()
        threshold = config.sample_threshold(None)
        candidates = self.teacher.sampler(images.to(self.teacher.dtype), threshold, seeds)
        return config.fuse(suppress(candidates, threshold, config.nms_iou, config.max_boxes))


def cross_entropy(cholesky: Tensor, residual: Tensor, covariance: Tensor) -> Tensor:
    """[N] the mean negative log-density of samples with `covariance` about `residual`.

    The density is a Gaussian's about 0, with the precision L L^T.
    """
    second_moment = covariance + residual[:, :, None] * residual[:, None, :]
    trace = (second_moment @ cholesky * cholesky).sum((1, 2))
    log_determinant = cholesky.diagonal(dim1=1, dim2=2).log().sum(1)
    return trace / 2 - log_determinant + 2 * math.log(2 * math.pi)
