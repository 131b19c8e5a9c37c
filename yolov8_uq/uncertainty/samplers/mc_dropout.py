"""Monte Carlo Dropout (Gal and Ghahramani 2016; thesis 4.2.3)."""

import logging
from collections.abc import Sequence
from dataclasses import replace

import torch
from torch import Tensor

from yolov8_uq.errors import require
from yolov8_uq.model.detector import Detector
from yolov8_uq.model.dropout import Dropout, DropoutSettings
from yolov8_uq.seeding import seeded
from yolov8_uq.structures import Samples
from yolov8_uq.uncertainty.samplers.base import Sampler, read_out
from yolov8_uq.uncertainty.samplers.sharing import split_at

log = logging.getLogger(__name__)

DEFAULT_SAMPLES = 20
# Samples computed at once: few enough for a CPU's cache, enough to occupy a GPU.
_CHUNK_PIXELS = {"cpu": 10 * 640**2, "cuda": 32 * 640**2}


class MCDropout(Sampler):
    """`samples` passes with dropout on and BatchNorm off. `model` itself is left as it is.

    `site`, `p` and `kind` default to what the model was trained with; see `DropoutSettings`.
    Whatever no dropout precedes is computed once for all samples.
    """

    def __init__(
        self,
        model: Detector,
        site: str | tuple[str, ...] | None = None,
        p: float | None = None,
        samples: int = DEFAULT_SAMPLES,
        kind: str | None = None,
    ) -> None:
        require(samples >= 1, f"samples must be at least 1, not {samples}")
        dropout = DropoutSettings(site, p, kind).over(model.spec.dropout)
        require(dropout, "there is no dropout to sample; ask for some, as in site='head', p=0.3")
        if model.spec.dropout is None:
            log.warning(
                "Dropout shifts the scores of a model trained without it; fine-tune or calibrate"
            )
        identity = f"{model.fingerprint()} x {samples} with {dropout}"
        model = model.for_inference()
        model.set_dropout(dropout)
        dropouts = [module.train() for module in model.modules() if isinstance(module, Dropout)]
        super().__init__(model.spec, samples, identity)
        self.model = model
        self.shared, self.random = split_at(model, dropouts)

    def train(self, mode: bool = True) -> "MCDropout":
        """Do nothing, so that a habitual `eval()` cannot switch the dropout off."""
        return self

    def forward(self, images: Tensor, min_score: float, seeds: Sequence[int]) -> Samples:
        shared = self.shared(images)
        chunk, parts = max(1, _CHUNK_PIXELS[images.device.type] // images[0, 0].numel()), []
        for index, seed in enumerate(seeds):
            with seeded(seed, images.device):
                for first in range(0, self.count, chunk):
                    size = min(chunk, self.count - first)
                    dense = self.random(*(x[index, None].expand(size, -1, -1, -1) for x in shared))
                    part = read_out(self.model, dense, min_score)
                    image, sample = torch.full_like(part.image, index), part.image + first
                    parts.append(replace(part, image=image, sample=sample, count=self.count))
        return Samples.cat(parts)
