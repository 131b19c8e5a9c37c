"""What a sampler is, and the simplest one."""

import math
from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import replace

import torch
from torch import Tensor, nn

from yolov8_uq.errors import InputError
from yolov8_uq.model.detector import Detector
from yolov8_uq.model.head import Dense
from yolov8_uq.model.spec import ModelSpec
from yolov8_uq.structures import Samples


class Sampler(nn.Module, ABC):
    """Looks at a batch `count` times, each time with other weights, masks or pixels.

    `identity` names everything that decides the samples, so that stored ones and calibrations are
    never used with another sampler.
    """

    def __init__(self, spec: ModelSpec, count: int, identity: str) -> None:
        super().__init__()
        self.spec = spec
        self.count = count
        self.identity = identity

    @abstractmethod
    def forward(self, images: Tensor, min_score: float, seeds: Sequence[int]) -> Samples:
        """Every sample's anchors that score above `min_score`, before NMS, in px of `images`.

        Whatever is random about an image must come from its entry of `seeds`.
        """

    @property
    def aleatoric_source(self) -> str:
        """Where the aleatoric box variance comes from: "head", "dfl", or "dfl+head" if mixed."""
        models = [module for module in self.modules() if isinstance(module, Detector)]
        return "+".join(sorted({"head" if model.aleatoric else "dfl" for model in models}))


class SinglePass(Sampler):
    """One deterministic pass: aleatoric uncertainty only, unless the model is distilled."""

    def __init__(self, model: Detector) -> None:
        super().__init__(model.spec, count=1, identity=model.fingerprint())
        self.model = model.for_inference()

    def forward(self, images: Tensor, min_score: float, seeds: Sequence[int]) -> Samples:
        dense = self.model.head.dense_part(self.model.features(images))
        return read_out(self.model, dense, min_score)


def as_sampler(source: Detector | Sampler) -> Sampler:
    if isinstance(source, Detector):
        return SinglePass(source)
    if isinstance(source, Sampler):
        return source
    raise InputError(f"expected a model from load_model, or a sampler, not {source!r:.60}")


def read_out(model: Detector, dense: Sequence[Dense], min_score: float) -> Samples:
    """Finish the head where a class scores above `min_score`, giving one sample of each image."""
    # The margin lets rounding decide on the side of keeping; NMS applies the exact threshold.
    min_logit = math.log(min_score / (1 - min_score)) - 1e-3 if min_score > 0 else -math.inf
    image, output = model.head.sparse_part(dense, min_logit)
    class_probs = output.class_logits.float().sigmoid()
    scores, labels = class_probs.max(1)
    samples = Samples(
        image=image,
        boxes=output.boxes_px(),
        labels=labels,
        scores=scores,
        sample=torch.zeros_like(image),
        class_probs=class_probs,
        aleatoric_cov=model.aleatoric_cov_px(output),
        epistemic_cov=scores.new_zeros(len(scores), 4, 4),
        epistemic_share=torch.zeros_like(scores),
        dfl_variance=output.dfl_variance_grid() * output.strides.square(),
        anchor_spread=scores.new_zeros(len(scores), 4),
        anchor_score=scores,
        count=1,
    )
    if model.epistemic is None:
        return samples
    distilled = model.epistemic(output)
    return replace(
        samples,
        boxes=samples.boxes + distilled.shift_grid * output.strides,
        epistemic_cov=distilled.covariance_grid() * output.strides[..., None].square(),
        epistemic_share=distilled.epistemic_share,
    )
