"""Running a detector faster than by `forward`, wherever that gives the same result.

There are two shortcuts. On a CPU the box tower runs only at anchors whose class score passes a
threshold, and the layers that all samples have in common run once. A model whose `forward` has been
edited or overridden takes neither.
"""

import math
from collections.abc import Iterable

import torch
from torch import Tensor, fx, nn

from yolov8_uq.model.blocks import ConvBlock
from yolov8_uq.model.detector import Detector
from yolov8_uq.model.dropout import Dropout
from yolov8_uq.model.head import Anchors, Dense, Head, HeadOutput
from yolov8_uq.tuning import tuning
from yolov8_uq.uncertainty.samplers.selection import at_least

Pass = list[Dense] | HeadOutput
"""One pass over a batch: either up to the box tower, or all that `forward` returns."""

_BYPASSED = (Detector, Head, ConvBlock, Dropout)
_SPARSE_OUTPUTS = {"class_logits", "box_logits", "box_features", "anchors_px", "strides"}


@torch.no_grad()
def agrees_with_forward(model: Detector) -> bool:
    """Whether the shortcuts may be taken. `model` is from `for_inference`, with dropout off."""
    for module in model.modules():
        kind = next((kind for kind in _BYPASSED if isinstance(module, kind)), None)
        overridden = kind and getattr(module.forward, "__func__", None) is not kind.forward
        if overridden or module._forward_hooks or module._forward_pre_hooks:
            return False
    # An edit to the source shows only in the numbers. The brighter image reaches extreme logits.
    noise = torch.rand(1, 3, 64, 96, generator=torch.Generator().manual_seed(0), device="cpu")
    images = torch.cat([noise, 8 * noise]).to(next(model.parameters()))
    expected = model(images)
    if expected.tensors().keys() != _SPARSE_OUTPUTS:
        return False
    dense = DensePart(model)(images)
    wanted = torch.ones_like(top_logits(dense), dtype=torch.bool)
    if wanted.shape != expected.strides.shape[:2]:
        return False
    ours = anchors_at(model, dense, wanted)
    expected = expected[ours.image, ours.anchor]
    pairs = zip(ours.output.tensors().values(), expected.tensors().values(), strict=True)
    return all(a.shape == b.shape and torch.allclose(a, b, 1e-4, 1e-3) for a, b in pairs)


def top_logits(result: Pass) -> Tensor:
    """[B, A] each anchor's greatest class logit."""
    if isinstance(result, HeadOutput):
        return result.class_logits.float().amax(-1)
    levels = (level.class_logits.permute(0, 2, 3, 1).float().amax(-1) for level in result)
    return torch.cat([logits.flatten(1) for logits in levels], dim=1)


def anchors_above(model: Detector, result: Pass, min_score: float) -> Anchors:
    """Every anchor that scores above `min_score`, and perhaps others, which NMS will leave out."""
    # The margin lets rounding decide on the side of keeping.
    min_logit = math.log(min_score / (1 - min_score)) - 1e-3 if min_score > 0 else -math.inf
    return anchors_at(model, result, top_logits(result) > min_logit, exactly=False)


def anchors_at(model: Detector, result: Pass, wanted: Tensor, exactly: bool = True) -> Anchors:
    """Finish the pass where `wanted` [B, A] is true."""
    if not isinstance(result, HeadOutput):
        if not tuning(wanted.device).asynchronous:
            return model.head.sparse_part(result, wanted)
        result = model.head.rest(result)
    image, anchor = wanted.nonzero(as_tuple=True) if exactly else at_least(wanted)
    return Anchors(image, anchor, result[image, anchor])


def split_at(
    model: Detector, varying: Iterable[nn.Module], shortcuts: bool
) -> tuple[nn.Module, nn.Module]:
    """Cut `model` into the layers that come before every `varying` module, and the rest.

    The first maps images to a list of tensors, and the second maps those to a `Pass`.
    """
    if not shortcuts:
        return _Unshared(), model
    varying = {inner for module in varying for inner in module.modules()}
    first_layers = [model.get_submodule(f"head.boxes.{level}.first.conv") for level in range(3)]
    shares_first = varying.isdisjoint(
        [*model.backbone.modules(), *model.neck.modules(), *first_layers]
    )
    network = DensePart(model, shares_first)
    try:
        nodes = _Tracer(varying).trace(network).nodes
    except fx.proxy.TraceError:  # An edited layer branches on its input.
        return _Unshared(), network
    later: set[fx.Node] = set()
    for node in nodes:
        varies = node.op == "call_module" and network.get_submodule(node.target) in varying
        packs = node.op == "output" or node.target is Dense  # Only tensors are handed over.
        if varies or packs or later.intersection(node.all_input_nodes):
            later.add(node)
    handed_over = [node for node in nodes if node not in later and later.intersection(node.users)]

    before, after = fx.Graph(), fx.Graph()
    in_before: dict[fx.Node, fx.Node] = {}
    in_after = {node: after.placeholder(node.name) for node in handed_over}
    for node in nodes:
        graph, copies = (after, in_after) if node in later else (before, in_before)
        copies[node] = graph.node_copy(node, copies.__getitem__)
    before.output([in_before[node] for node in handed_over])
    return fx.GraphModule(network, before), fx.GraphModule(network, after)


class _Tracer(fx.Tracer):
    """Looks only inside modules that vary in part; all others may contain any Python."""

    def __init__(self, varying: set[nn.Module]) -> None:
        super().__init__()
        self.varying = varying

    def is_leaf_module(self, m: nn.Module, module_qualified_name: str) -> bool:
        return m in self.varying or self.varying.isdisjoint(m.modules())


class _Unshared(nn.Module):
    def forward(self, images: Tensor) -> list[Tensor]:
        return [images]


class DensePart(nn.Module):
    """The part of a pass that every anchor needs."""

    def __init__(self, model: Detector, box_first: bool = False) -> None:
        super().__init__()
        self.model, self.box_first = model, box_first

    def forward(self, images: Tensor) -> list[Dense]:
        return self.model.head.dense_part(self.model.features(images), self.box_first)
