"""Computing once whatever all samples of a network have in common."""

from collections.abc import Iterable

from torch import Tensor, fx, nn

from yolov8_uq.model.detector import Detector
from yolov8_uq.model.head import Dense


def split_at(model: Detector, varying: Iterable[nn.Module]) -> tuple[nn.Module, nn.Module]:
    """Cut the dense part of `model` into all that no `varying` module precedes, and the rest.

    The first maps images to a list of tensors. The second maps those to what `read_out` takes.
    """
    varying = {inner for module in varying for inner in module.modules()}
    first_layers = [model.get_submodule(f"head.boxes.{level}.first.conv") for level in range(3)]
    shares_first = varying.isdisjoint(
        [*model.backbone.modules(), *model.neck.modules(), *first_layers]
    )
    network = _DensePart(model, shares_first)
    nodes = _Tracer(varying).trace(network).nodes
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


class _DensePart(nn.Module):
    def __init__(self, model: Detector, box_first: bool) -> None:
        super().__init__()
        self.model, self.box_first = model, box_first

    def forward(self, images: Tensor) -> list[Dense]:
        return self.model.head.dense_part(self.model.features(images), self.box_first)
