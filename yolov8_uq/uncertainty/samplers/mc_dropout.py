"""Monte Carlo Dropout (Gal and Ghahramani 2016; thesis 4.2.3)."""

import logging
from collections.abc import Sequence
from dataclasses import replace

import torch
from torch import Tensor, fx, nn

from yolov8_uq.errors import require
from yolov8_uq.model.detector import Detector
from yolov8_uq.model.dropout import Dropout, DropoutSettings
from yolov8_uq.seeding import seeded
from yolov8_uq.structures import Samples
from yolov8_uq.uncertainty.samplers.base import Sampler, read_out

log = logging.getLogger(__name__)

# Samples computed at once: few enough for a CPU's cache, enough to occupy a GPU.
_CHUNK = {"cpu": 4, "cuda": 32}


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
        samples: int = 20,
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
        for module in model.modules():
            if isinstance(module, Dropout):
                module.train()
        super().__init__(model.spec, samples, identity)
        self.model = model
        self.shared, self.random = split_at_dropout(_DensePart(model))

    def train(self, mode: bool = True) -> "MCDropout":
        """Do nothing, so that a habitual `eval()` cannot switch the dropout off."""
        return self

    def forward(self, images: Tensor, min_score: float, seeds: Sequence[int]) -> Samples:
        shared = self.shared(images)
        chunk, parts = _CHUNK[images.device.type], []
        for index, seed in enumerate(seeds):
            with seeded(seed, images.device):
                for first in range(0, self.count, chunk):
                    size = min(chunk, self.count - first)
                    dense = self.random(*(x[index, None].expand(size, -1, -1, -1) for x in shared))
                    part = read_out(self.model, dense, min_score)
                    image, sample = torch.full_like(part.image, index), part.image + first
                    parts.append(replace(part, image=image, sample=sample, count=self.count))
        return Samples.cat(parts)


def split_at_dropout(network: nn.Module) -> tuple[fx.GraphModule, fx.GraphModule]:
    """Cut a network into all that no dropout precedes, and the rest, which takes its outputs."""
    nodes = _DropoutTracer().trace(network).nodes
    random: set[fx.Node] = set()
    for node in nodes:
        drops = node.op == "call_module" and isinstance(network.get_submodule(node.target), Dropout)
        if drops or node.op == "output" or random.intersection(node.all_input_nodes):
            random.add(node)
    handed_over = [node for node in nodes if node not in random and random.intersection(node.users)]

    before, after = fx.Graph(), fx.Graph()
    in_before: dict[fx.Node, fx.Node] = {}
    in_after = {node: after.placeholder(node.name) for node in handed_over}
    for node in nodes:
        graph, copies = (after, in_after) if node in random else (before, in_before)
        copies[node] = graph.node_copy(node, copies.__getitem__)
    before.output([in_before[node] for node in handed_over])
    return fx.GraphModule(network, before), fx.GraphModule(network, after)


class _DropoutTracer(fx.Tracer):
    """Looks only inside modules that hold dropout; all others may contain any Python."""

    def is_leaf_module(self, m: nn.Module, module_qualified_name: str) -> bool:
        return isinstance(m, Dropout) or not any(isinstance(x, Dropout) for x in m.modules())


class _DensePart(nn.Module):
    def __init__(self, model: Detector) -> None:
        super().__init__()
        self.model = model

    def forward(self, images: Tensor) -> list[tuple[Tensor, Tensor]]:
        return self.model.head.dense_part(self.model.features(images))
