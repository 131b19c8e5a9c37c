"""Monte Carlo Dropout (Gal and Ghahramani 2016; thesis 4.2.3)."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from typing import Literal, TypeVar, get_args

import torch
from torch import Tensor, nn

from yolov8_uq.errors import require
from yolov8_uq.model.blocks import ConvBlock
from yolov8_uq.model.detector import Detector
from yolov8_uq.model.dropout import Dropout, DropoutSettings, Streams
from yolov8_uq.model.head import Anchors, Dense, HeadOutput
from yolov8_uq.model.spec import SCALES
from yolov8_uq.ops.groups import sort_within
from yolov8_uq.ops.nms import nms
from yolov8_uq.process import attribute_set
from yolov8_uq.seeding import derive_seed, seeded
from yolov8_uq.structures import Samples
from yolov8_uq.tuning import sample_pixels, tuning, upload
from yolov8_uq.uncertainty.measures import bernoulli_entropy
from yolov8_uq.uncertainty.samplers.base import Sampler, SinglePass, read_out
from yolov8_uq.uncertainty.samplers.selection import run_passes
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
_PIXELS_PER_PATCH = 250  # of an image, which take as much memory as one sample of one box
T = TypeVar("T")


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
        self.blocks = [m for m in self.model.modules() if isinstance(m, ConvBlock) and m.dropout]
        self.uses_streams = shortcuts and dropouts[0].uses_streams()

    @property
    def draws(self) -> int:
        return self.samples

    def train(self, mode: bool = True) -> "MCDropout":
        """Do nothing, so that a habitual `eval()` cannot switch the dropout off."""
        return self

    def forward(self, images: Tensor, min_score: float, seeds: Sequence[int]) -> Samples:
        if self.plain:
            return self._with_spread(self.plain, images, min_score, seeds)

        def finish(result: Pass, image: Tensor, sample: Tensor) -> Samples:
            part = read_out(self.model, anchors_above(self.model, result, min_score))
            rows = part.image
            return replace(part, image=image[rows], sample=sample[rows], count=self.count)

        return Samples.cat(self._passes(images, seeds, finish))

    def _passes(
        self, images: Tensor, seeds: Sequence[int], finish: Callable[[Pass, Tensor, Tensor], T]
    ) -> list[T]:
        """What `finish` makes of each pass, given which image and sample each of its rows is."""
        shared, device = self.shared(images), images.device
        together = self._together(device)
        batch = len(images) if together else 1
        size = max(1, self._pixels(device) // (batch * images.shape[2] * images.shape[3]))
        firsts = range(0, self.samples, size)

        def of_all_images(first: int) -> T:
            samples = range(self.samples)[first : first + size]
            row = torch.arange(len(samples) * batch, device=device)
            with self._streams(seeds, samples, device):
                result = self.random(*(torch.cat([x] * len(samples)) for x in shared))
                return finish(result, row % batch, first + row // batch)

        if together:
            return run_passes(of_all_images, firsts, device)
        results = []
        for index, seed in enumerate(seeds):
            with seeded(seed, device):
                for sample in torch.arange(self.samples, device=device).split(size):
                    inputs = (x[index, None].expand(len(sample), -1, -1, -1) for x in shared)
                    results.append(finish(self.random(*inputs), sample * 0 + index, sample))
        return results

    def _together(self, device: torch.device) -> bool:
        """Whether all images share a pass. A CPU is faster with one image in its cache."""
        return self.uses_streams and tuning(device).asynchronous

    def _pixels(self, device: torch.device) -> int:
        return sample_pixels(device, SCALES[self.spec.size].widths[0])

    @contextmanager
    def _streams(
        self, seeds: Sequence[int], samples: range, device: torch.device
    ) -> Iterator[None]:
        """For a batch that holds all the images once for each of `samples`."""
        streams = Streams(upload([derive_seed(s, t) for t in samples for s in seeds], device))
        with ExitStack() as stack:
            for block in self.blocks:
                stack.enter_context(attribute_set(block.dropout, "streams", streams))
            yield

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
                drawn = self._draw_passes(images, chosen, seeds, top_logits(result).shape)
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
        blocks, like = self.blocks, dense[0].features
        if self._together(like.device):
            with self._streams(seeds, range(self.samples), like.device):
                drawn = [_factors(block, self.samples * len(seeds), like) for block in blocks]
            factors = [own.unflatten(0, (self.samples, -1)).transpose(0, 1) for own in drawn]
        else:
            by_image = []
            for seed in seeds:
                with seeded(seed, like.device):
                    by_image.append([_factors(block, self.samples, like) for block in blocks])
            factors = list(map(torch.stack, zip(*by_image, strict=True)))
        masks: dict[nn.Module, Tensor] = dict(zip(blocks, factors, strict=True))
        size = max(1, self._pixels(like.device) // _PIXELS_PER_PATCH // self.samples)
        parts = torch.arange(len(anchors), device=like.device).split(size)
        return HeadOutput.cat([self.model.head.sample_at(dense, anchors[p], masks) for p in parts])

    def _draw_passes(
        self, images: Tensor, anchors: Anchors, seeds: Sequence[int], shape: torch.Size
    ) -> HeadOutput:
        drawn = anchors.output.map(lambda v: v[:, None].repeat_interleave(self.samples, 1))
        row_of = anchors.image.new_full(shape, -1)  # [B, A]
        row_of[anchors.image, anchors.anchor] = torch.arange(len(anchors), device=images.device)

        def finish(result: Pass, image: Tensor, sample: Tensor) -> None:
            rows = row_of[image]
            own = anchors_at(self.model, result, rows >= 0)
            for name, values in own.output.tensors().items():
                getattr(drawn, name)[rows[own.image, own.anchor], sample[own.image]] = values

        self._passes(images, seeds, finish)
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
