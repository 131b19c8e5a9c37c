"""Deep Ensembles (Lakshminarayanan et al. 2017; thesis 4.2.2)."""

import warnings
from collections.abc import Iterable, Sequence

from torch import Tensor, nn

from yolov8_uq.errors import require
from yolov8_uq.model.detector import Detector
from yolov8_uq.seeding import derive_seed
from yolov8_uq.structures import Samples
from yolov8_uq.uncertainty.samplers.base import Sampler, as_sampler
from yolov8_uq.uncertainty.samplers.selection import run_passes


class Ensemble(Sampler):
    """One sample from each model. A member may itself be a sampler, which gives all of its own."""

    def __init__(self, members: Iterable[Detector | Sampler]) -> None:
        samplers = [as_sampler(member) for member in members]
        require(samplers, "an ensemble needs at least one member")
        for index, member in enumerate(samplers):
            check_alike(member, samplers[0], f"ensemble member {index}")
        identities = [member.identity for member in samplers]
        count = sum(member.count for member in samplers)
        super().__init__(samplers[0].spec, count, f"ensemble({', '.join(identities)})")
        self.members = nn.ModuleList(samplers)
        # The names of two external detectors can be equal although their functions differ.
        if len(set(identities)) < len(identities) and self.aleatoric_source != "none":
            warnings.warn(
                "some ensemble members are identical, so epistemic uncertainty will be too low",
                stacklevel=2,
            )

    def forward(self, images: Tensor, min_score: float, seeds: Sequence[int]) -> Samples:
        def run(index: int) -> Samples:
            return self.members[index](images, min_score, [derive_seed(s, index) for s in seeds])

        return Samples.join(run_passes(run, range(len(self.members)), images.device))


def check_alike(member: Sampler, first: Sampler, name: str) -> None:
    """All members of an ensemble see the same input, and must mean the same by a label."""
    require(
        member.spec.classes == first.spec.classes,
        f"{name} has other classes than the first member, or another order",
    )
    require(
        member.spec.image_size == first.spec.image_size,
        f"{name} was trained at image size {member.spec.image_size} and the first member at "
        f"{first.spec.image_size}; an ensemble needs members of one size",
    )
