"""Monte Carlo Dropout (Gal and Ghahramani 2016; thesis 4.2.3)."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Literal, get_args

import torch
from torch import Tensor, nn

from yolov8_uq.errors import require
from yolov8_uq.model.blocks import ConvBlock
from yolov8_uq.model.detector import Detector
from yolov8_uq.model.dropout import Dropout, DropoutSettings
from yolov8_uq.model.head import Anchors, Dense, HeadOutput
from yolov8_uq.ops.groups import sort_within
from yolov8_uq.ops.nms import nms
from yolov8_uq.seeding import seeded
from yolov8_uq.structures import Samples
from yolov8_uq.tuning import tuning
from yolov8_uq.uncertainty.measures import bernoulli_entropy
from yolov8_uq.uncertainty.samplers.base import Sampler, SinglePass, read_out
from yolov8_uq.uncertainty.samplers.shortcuts import (
    Pass,
    agrees_with_forward,
    anchors_above,
    anchors_at,
    split_at,
    top_logits,
)

DropoutMode = Literal["auto", "full", "spread"]
DEFAULT_SAMPLES = 20
_CHUNK_PATCHES = 2**14


class MCDropout(Sampler):
    """`samples` passes with dropout on and BatchNorm off. `model` itself is left as it is.

    `site`, `p` and `kind` default to what the model was trained with; see `DropoutSettings`.

    In the `mode` "full", each sample detects on its own. In "spread", one plain pass decides the
    boxes and scores, and the samples give only their epistemic uncertainty. "auto" is "full" for a
    model that was trained with this dropout; any other model's scores would be inflated by it.
    """

    def __init__(
        self,
        model: Detector,
        site: str | tuple[str, ...] | None = None,
        p: float | None = None,
        samples: int = DEFAULT_SAMPLES,
        kind: str | None = None,
        mode: DropoutMode = "auto",
    ) -> None:
        require(samples >= 1, f"samples must be at least 1, not {samples}")
        require(mode in get_args(DropoutMode), f"mode must be auto, full or spread, not {mode!r}")
        own = model.spec.dropout
        dropout = DropoutSettings(site, p, kind).over(own)
        require(dropout, "there is no dropout to sample; ask for some, as in site='head', p=0.3")
        assert dropout
        trained = (
            own and set(own.site) == set(dropout.site) and own == replace(dropout, site=own.site)
        )
        full = mode == "full" or (mode == "auto" and trained)
        identity = f"{model.fingerprint()} x {samples} with {dropout}"
        identity += "" if full else " in dropout_mode spread"
        super().__init__(replace(model.spec, dropout=dropout), samples if full else 1, identity)

        self.samples, self.plain = samples, None if full else SinglePass(model)
        self.model = model.for_inference()
        self.model.set_dropout(dropout)
        shortcuts = agrees_with_forward(self.model)
        dropouts = [m.train() for m in self.model.modules() if isinstance(m, Dropout)]
        self.shared, self.random = split_at(self.model, dropouts, shortcuts)
        self.by_patches = shortcuts and set(dropouts) <= set(self.model.head.modules())

    @property
    def draws(self) -> int:
        return self.samples

    def train(self, mode: bool = True) -> "MCDropout":
        """Do nothing, so that a habitual `eval()` cannot switch the dropout off."""
        return self

    def forward(self, images: Tensor, min_score: float, seeds: Sequence[int]) -> Samples:
        if self.plain:
            return self._with_spread(self.plain, images, min_score, seeds)
        parts = []
        for index, first, result in self._passes(images, seeds):
            part = read_out(self.model, anchors_above(self.model, result, min_score))
            image, sample = torch.full_like(part.image, index), part.image + first
            parts.append(replace(part, image=image, sample=sample, count=self.count))
        return Samples.cat(parts)

    def _passes(self, images: Tensor, seeds: Sequence[int]) -> Iterator[tuple[int, int, Pass]]:
        """An image, its first sample, and a pass with that and later samples as its batch.

        The image's random stream stays in place while the caller finishes the pass.
        """
        shared = self.shared(images)
        chunk = max(1, tuning(images.device).sample_pixels // images[0, 0].numel())
        for index, seed in enumerate(seeds):
            with seeded(seed, images.device):
                for first in range(0, self.samples, chunk):
                    size = min(chunk, self.samples - first)
                    inputs = (x[index, None].expand(size, -1, -1, -1) for x in shared)
                    yield index, first, self.random(*inputs)

    def _with_spread(
        self, plain: SinglePass, images: Tensor, min_score: float, seeds: Sequence[int]
    ) -> Samples:
        result = plain.network(images)
        anchors = anchors_above(plain.model, result, min_score)
        found = read_out(plain.model, anchors)
        covariance, share = found.boxes.new_zeros(len(found), 4, 4), torch.zeros_like(found.scores)
        if len(rows := self._reported_rows(found)):
            chosen = anchors[rows]
            if self.by_patches:
                drawn = self._draw_patches(result, chosen, seeds)
            else:
                drawn = self._draw_passes(images, chosen, seeds)
            covariance[rows], share[rows] = _spread(drawn, chosen.output)
        return found.with_fields(epistemic_cov=covariance, epistemic_share=share)

    def _reported_rows(self, found: Samples) -> Tensor:
        min_score, nms_iou = self.reported
        rows = (found.scores > min_score).nonzero()[:, 0]
        rows = rows[sort_within(found.image[rows], found.scores[rows])]
        group = (found.image * found.class_count + found.labels)[rows]
        return rows[nms(found.boxes[rows], group, nms_iou).keep]

    def _draw_patches(
        self, dense: list[Dense], anchors: Anchors, seeds: Sequence[int]
    ) -> HeadOutput:
        """All boxes of an image get the same masks, so that none depends on the others."""
        blocks = [m for m in self.model.head.modules() if isinstance(m, ConvBlock) and m.dropout]
        like, keep = dense[0].features, []
        for seed in seeds:
            with seeded(seed, like.device):
                keep.append([_factors(block, self.samples, like) for block in blocks])
        masks: dict[nn.Module, Tensor] = {
            block: torch.stack(own) for block, *own in zip(blocks, *keep, strict=True)
        }
        parts = torch.arange(len(anchors), device=like.device)
        return HeadOutput.cat(
            [
                self.model.head.sample_at(dense, anchors[rows], masks)
                for rows in parts.split(max(1, _CHUNK_PATCHES // self.samples))
            ]
        )

    def _draw_passes(self, images: Tensor, anchors: Anchors, seeds: Sequence[int]) -> HeadOutput:
        drawn = anchors.output.map(
            lambda values: values[:, None].repeat_interleave(self.samples, 1)
        )
        for index, first, result in self._passes(images, seeds):
            rows = (anchors.image == index).nonzero()[:, 0]
            wanted = torch.zeros_like(top_logits(result), dtype=torch.bool)
            wanted[:, anchors.anchor[rows]] = True
            row_of = rows.new_zeros(wanted.shape[1]).index_put_((anchors.anchor[rows],), rows)
            own = anchors_at(self.model, result, wanted)
            for name, values in own.output.tensors().items():
                getattr(drawn, name)[row_of[own.anchor], first + own.image] = values
        return drawn


def _factors(block: ConvBlock, samples: int, like: Tensor) -> Tensor:
    """[T, 3, 3, F] what the block's dropout multiplies a square of cells by."""
    assert block.dropout
    return block.dropout(like.new_ones(samples, block.conv.out_channels, 3, 3)).permute(0, 2, 3, 1)


def _spread(drawn: HeadOutput, plain: HeadOutput) -> tuple[Tensor, Tensor]:
    """The covariance of samples [N, T], and the epistemic fraction of their class entropy."""
    offsets = drawn.boxes_px()
    offsets = offsets - offsets.mean(1, keepdim=True)
    logits = drawn.class_logits.float()
    probs = (logits - logits.mean(1, keepdim=True) + plain.class_logits[:, None]).sigmoid()
    expected = bernoulli_entropy(probs.flatten(0, 1)).view(len(probs), -1).mean(1)
    share = 1 - expected / bernoulli_entropy(probs.mean(1))
    return offsets.mT @ offsets / offsets.shape[1], share.nan_to_num(0).clamp(0, 1)
