"""What a sampler is, and the simplest one."""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence

from torch import Tensor, nn

from yolov8_uq.errors import InputError
from yolov8_uq.model.detector import Detector
from yolov8_uq.model.head import Anchors
from yolov8_uq.model.spec import ModelSpec
from yolov8_uq.structures import Samples
from yolov8_uq.uncertainty.samplers.shortcuts import DensePart, agrees_with_forward, anchors_above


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
        self.reported = (0.0, 1.0)

    @abstractmethod
    def forward(self, images: Tensor, min_score: float, seeds: Sequence[int]) -> Samples:
        """Every sample's anchors that score above `min_score`, before NMS, in px of `images`.

        Weaker anchors may be among them. Whatever is random about an image must come from its entry
        of `seeds`.
        """

    def focus(self, min_score: float, nms_iou: float) -> None:
        """Learn that only boxes above `min_score` that survive NMS will need an uncertainty."""
        for module in self.modules():
            if isinstance(module, Sampler):
                module.reported = (min_score, nms_iou)

    @property
    def draws(self) -> int:
        """The samples that are drawn of an image. Some may be summarised in one row."""
        inner = list(_outermost_samplers(self))
        if not inner:
            return self.count
        return self.count * sum(s.draws for s in inner) // sum(s.count for s in inner)

    @property
    def has_epistemic(self) -> bool:
        return self.draws > 1 or self.spec.epistemic

    @property
    def aleatoric_source(self) -> str:
        """Where the aleatoric box variance comes from: "head", "dfl", "dfl+head" or "none"."""
        if sources := {sampler.aleatoric_source for sampler in _outermost_samplers(self)}:
            parts = sorted({part for source in sources for part in source.split("+")})
            return "none" if "none" in parts else "+".join(parts)
        if any(isinstance(module, Detector) for module in self.modules()):
            return "head" if self.spec.aleatoric else "dfl"
        return "none"


class SinglePass(Sampler):
    """One deterministic pass: aleatoric uncertainty only, unless the model is distilled."""

    def __init__(self, model: Detector) -> None:
        super().__init__(model.spec, count=1, identity=model.fingerprint())
        self.model = model.for_inference()
        self.network = DensePart(self.model) if agrees_with_forward(self.model) else self.model

    def forward(self, images: Tensor, min_score: float, seeds: Sequence[int]) -> Samples:
        return read_out(self.model, anchors_above(self.model, self.network(images), min_score))


def _outermost_samplers(module: nn.Module) -> Iterator[Sampler]:
    for child in module.children():
        yield from [child] if isinstance(child, Sampler) else _outermost_samplers(child)


def as_sampler(source: Detector | Sampler) -> Sampler:
    if isinstance(source, Detector):
        return SinglePass(source)
    if isinstance(source, Sampler):
        return source
    raise InputError(
        f"expected a model from load_model, an ExternalDetector or a sampler, not {source!r:.60}"
    )


def read_out(model: Detector, anchors: Anchors) -> Samples:
    """The anchors as one sample of each image."""
    fields = model.box_fields(anchors.output)
    scores, labels = fields["class_probs"].max(1)
    image, boxes = anchors.image, fields.pop("boxes")
    return Samples(fields, image=image, boxes=boxes, labels=labels, scores=scores, sample=image * 0)
