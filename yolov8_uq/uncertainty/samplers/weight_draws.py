"""Sampling a model that holds draws from a distribution over its weights."""

from collections.abc import Sequence

from torch import Tensor, nn

from yolov8_uq.errors import require
from yolov8_uq.model.detector import Detector
from yolov8_uq.seeding import derive_seed
from yolov8_uq.structures import Samples
from yolov8_uq.uncertainty.samplers.base import Sampler, read_out
from yolov8_uq.uncertainty.samplers.selection import run_passes
from yolov8_uq.uncertainty.samplers.shortcuts import agrees_with_forward, anchors_above, split_at


class WeightDraws(Sampler):
    """One sample from each of the first `samples` draws that training left in `model`.

    Last-layer ensembles, variational inference and SWAG all leave such draws. The layers before
    the first drawn weight run once for all samples.
    """

    def __init__(self, model: Detector, samples: int | None = None) -> None:
        require(
            model.draws, "the model holds no drawn weights; train it with a recipe such as swag"
        )
        stored = len(next(iter(model.draws.values())))
        count = stored if samples is None else samples
        require(1 <= count <= stored, f"samples must lie from 1 to the model's {stored} draws")
        # A drawn BatchNorm is folded into the convolution beside it.
        varying = {name.rpartition(".")[0].replace(".norm", ".conv") for name in model.draws}
        scratch, members, fingerprints = model.without_draws(), [], []
        for index in range(count):
            scratch.load_state_dict({n: t[index] for n, t in model.draws.items()}, strict=False)
            fingerprints.append(scratch.fingerprint())
            members.append(scratch.for_inference())
            for part in {"backbone", "neck"} - {name.partition(".")[0] for name in varying}:
                setattr(members[-1], part, getattr(members[0], part))  # to save memory
        super().__init__(model.spec, count, f"{count} draws {derive_seed(*fingerprints):x}")
        shortcuts = agrees_with_forward(members[0])
        halves = [split_at(m, map(m.get_submodule, varying), shortcuts) for m in members]
        self.members, self.shared = nn.ModuleList(members), halves[0][0]
        self.own = nn.ModuleList(own for _, own in halves)

    def forward(self, images: Tensor, min_score: float, seeds: Sequence[int]) -> Samples:
        shared = self.shared(images)

        def run(index: int) -> Samples:
            member, own = self.members[index], self.own[index]
            assert isinstance(member, Detector)
            return read_out(member, anchors_above(member, own(*shared), min_score))

        return Samples.join(run_passes(run, range(self.count), images.device))
