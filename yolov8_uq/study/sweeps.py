"""Fusing the stored samples again under other settings, with no network pass."""

from collections import ChainMap, defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from yolov8_uq.data.corruptions import CLEAN, Condition
from yolov8_uq.hardware import on_all_cores
from yolov8_uq.metrics.judgement import Counts, Judgement
from yolov8_uq.process import reusing_freed_memory
from yolov8_uq.structures import Detections, Samples
from yolov8_uq.study.study import Method
from yolov8_uq.uncertainty.fusion import average
from yolov8_uq.uncertainty.measures import MEASURES, bernoulli_entropy
from yolov8_uq.uncertainty.rules import RULES, THESIS_FUSION, FusionConfig

THRESHOLDS = {"iou": (0.1, 0.3, 0.5, 0.7), "consensus": (0.0, 0.25, 0.5, 0.75)}
SAMPLE_COUNTS = (2, 3, 5, 7, 10, 15, 20)
CONFIDENCES = (0.01, 0.05, 0.1, 0.25, 0.35, 0.5, 0.65, 0.8)
FUSIONS = {"default": FusionConfig(), "thesis": THESIS_FUSION}
_SUBSETS = 3
_BATCH_ROWS = 2**16
_KEYS = ["method", "corruption", "severity", "knob", "setting", "samples"]


@dataclass(frozen=True)
class Variant:
    """One way to fuse. Variants that differ only in `subset` are averaged."""

    knob: str
    setting: str
    fusion: FusionConfig
    confidence: float
    subset: tuple[int, ...]


@reusing_freed_memory()
def sweep(method: Method, condition: Condition, variants: Sequence[Variant]) -> pd.DataFrame:
    """The measures, the count, precision and recall of each variant, in one reading."""

    def read(chunk: int) -> Samples:
        samples = method.store.samples_of(condition, chunk)
        probs = samples.class_vectors(samples.class_count)
        return samples.with_fields(class_entropy=bernoulli_entropy(probs))

    sums = torch.zeros(len(variants), len(Counts._fields) + len(MEASURES), dtype=torch.float64)
    for chunks in method.store.batches(condition, _BATCH_ROWS):
        sums += _sums(Samples.cat(on_all_cores(read, chunks)), method, variants)
    detections, judged, correct, _, *totals = sums.T
    counts = Counts(detections, judged, correct, (~method.dataset.truth.crowd).sum())
    scores = counts.rates(len(method.dataset))
    scores |= {name: total / detections for name, total in zip(MEASURES, totals, strict=True)}
    keys = [(method.name, *condition, v.knob, v.setting, len(v.subset)) for v in variants]
    table = pd.DataFrame(keys, columns=_KEYS).assign(**{n: s.numpy() for n, s in scores.items()})
    return table.groupby(_KEYS, as_index=False, sort=False).mean()


def _sums(samples: Samples, method: Method, variants: Sequence[Variant]) -> Tensor:
    """For each variant, on some images: its `Counts`, and the sum of each measure."""
    truth, config = method.dataset.truth, method.config
    dataset = replace(method.dataset, truth=truth[torch.isin(truth.image, samples.image.unique())])

    def judge(found: Detections) -> Tensor:
        judgement = Judgement.of(found, dataset)
        totals = (judgement.raw.optional[name].double().sum() for name in MEASURES)
        return torch.stack([*judgement.counts(lambda _, values: values.double().sum()), *totals])

    def vary_consensus(own: list[Variant]) -> dict[Variant, Tensor]:
        fused = average(_subset(samples, own[0].subset), own[0].fusion, own[0].confidence)
        measures = {name: fused.found.optional[name] for name in MEASURES}
        fused = replace(fused, found=replace(fused.found, optional=measures))
        # Variants that keep as many clusters keep the same ones.
        kept = {v: int((fused.found.support >= v.fusion.consensus).sum()) for v in own}
        sums = {
            count: judge(fused.select(consensus, config.nms_iou, config.max_boxes))
            for count, consensus in {kept[v]: v.fusion.consensus for v in own}.items()
        }
        return {variant: sums[kept[variant]] for variant in own}

    sharing = defaultdict(list)  # Variants that differ only in their consensus share the clusters.
    for v in variants:
        sharing[replace(v.fusion, consensus=0), v.confidence, v.subset].append(v)
    sums = ChainMap(*on_all_cores(vary_consensus, sharing.values()))
    return torch.stack([sums[variant] for variant in variants])


def fusion_variants(method: Method) -> Iterator[Variant]:
    """Our default fusion and the thesis's, as far as the stored scores reach down."""
    for name, fusion in FUSIONS.items():
        if _is_stored(method, fusion, method.config.confidence):
            yield replace(_own(method), knob="fusion", setting=name, fusion=fusion)


def threshold_variants(method: Method, condition: Condition) -> Iterator[Variant]:
    """Each threshold in turn; on clean images also for random subsets of the samples."""
    own, total = _own(method), method.samples_per_image
    subsets, rng = [own.subset], np.random.default_rng(0)
    if condition == CLEAN:
        counts = [count for count in SAMPLE_COUNTS if count < total] * _SUBSETS
        subsets += [tuple(sorted(rng.permutation(total)[:count].tolist())) for count in counts]
        for confidence in CONFIDENCES:
            if _is_stored(method, own.fusion, confidence):
                yield Variant("confidence", str(confidence), own.fusion, confidence, own.subset)
    for knob, settings in THRESHOLDS.items():
        for setting in settings:
            fusion = replace(own.fusion, **{knob: setting})  # type: ignore[arg-type]
            yield from (Variant(knob, str(setting), fusion, own.confidence, s) for s in subsets)


def _own(method: Method) -> Variant:
    everything = tuple(range(method.samples_per_image))
    return Variant("", "", method.config.fusion, method.config.confidence, everything)


def _is_stored(method: Method, fusion: FusionConfig, confidence: float) -> bool:
    stored = method.config.fusion.sample_threshold(method.fusion_confidence)
    same_boxes = RULES[fusion.rule].merge == RULES[method.config.fusion.rule].merge
    return same_boxes and fusion.sample_threshold(confidence) >= stored


def _subset(samples: Samples, subset: tuple[int, ...]) -> Samples:
    """The other samples' boxes get no score, so that fusion drops them with no further copy."""
    chosen = torch.tensor(subset)
    place = torch.full((samples.count,), -1).index_put_((chosen,), torch.arange(len(chosen)))
    sample = place.index_select(0, samples.sample)
    return replace(samples, scores=samples.scores * (sample >= 0), sample=sample, count=len(subset))
