"""The tensors that pass between the parts of the package.

Shape letters, here and everywhere:

    B  images in a batch        A  anchors in an image      C  classes
    T  samples of an image      N  boxes                    R  bins of an edge's distribution
    H  height                   W  width                    F  feature channels

Boxes are xyxy in float32 and colours are RGB. A name ends in `_px` or `_grid` (units of the
anchor's stride) where both units are near.
"""

import math
from collections.abc import Sequence
from dataclasses import MISSING, dataclass, field, replace
from itertools import accumulate
from typing import TYPE_CHECKING, Any, Literal, NamedTuple, Self

import torch
from torch import Tensor

from yolov8_uq.ops.rows import Rows
from yolov8_uq.tuning import upload

if TYPE_CHECKING:
    from pandas import DataFrame
    from PIL.Image import Image

    from yolov8_uq.data.images import ImageSource


@dataclass(frozen=True, eq=False)
class ImageRows(Rows):
    """Rows that each belong to one of several images, in image order."""

    image: Tensor  # [N] which image

    def by_image(self, start: int, stop: int) -> list[Self]:
        """The rows of each image from `start` up to `stop`, which must cover them all."""
        sizes = (self.image - start).bincount(minlength=stop - start).tolist()
        columns = {name: values.split(sizes) for name, values in self.tensors().items()}
        return [replace(self, **{n: c[i] for n, c in columns.items()}) for i in range(len(sizes))]

    def renumbered(self, numbers: Tensor) -> Self:
        """The rows on the device of `numbers`, with image i as image numbers[i]."""
        rows = self.to(numbers.device)
        return replace(rows, image=numbers[rows.image])

    @classmethod
    def merge(cls, parts: Sequence[Self]) -> Self:
        """`cat`, and then into image order."""
        rows = cls.cat(parts)
        return rows[rows.image.argsort(stable=True)]


@dataclass(frozen=True, eq=False)
class Targets(ImageRows):
    """The labelled objects of several images."""

    boxes: Tensor  # [N, 4] px
    labels: Tensor  # [N]


@dataclass(frozen=True, eq=False)
class Truth(Targets):
    """Targets with what scoring needs besides."""

    crowd: Tensor  # [N] not an object to find: detections in it are neither right nor wrong
    area: Tensor  # [N] px^2, of the mask if the annotation gives it


@dataclass(frozen=True, eq=False)
class Boxes(Targets):
    """Scored boxes of several images: all that mAP needs."""

    scores: Tensor  # [N]

    def bare(self) -> "Boxes":
        """Without any further fields."""
        return Boxes(self.image, self.boxes, self.labels, self.scores)


class Field(NamedTuple):
    """How an optional value of a box rescales, mirrors and averages."""

    edge_axes: Literal[0, 1, 2] = 0
    """How many of its axes run over the four edges. Left and right swap in a mirror image."""
    px_power: int = 0
    """The power of px in its unit: 1 for a length, 2 for a variance."""
    average: Literal["mean", "amax", "amin", "strongest"] = "mean"
    """What a fused box takes from the boxes of its cluster."""
    zero_if_absent: bool = False
    """Whether a detector that lacks it says 0. Otherwise an ensemble needs it from all members."""

    def rescaled(self, values: Tensor, gain: Tensor) -> Tensor:
        """`values` after each edge is multiplied by `gain`, [4] or [N, 4]."""
        if not self.px_power:
            return values
        if self.edge_axes == 2:
            return values * (gain[..., :, None] * gain[..., None, :])
        if self.edge_axes == 1:
            return values * gain.abs() ** self.px_power
        zoom = (gain[..., 0] * gain[..., 1]).abs().sqrt()
        return values * zoom.view(-1, *[1] * (values.ndim - 1)) ** self.px_power

    def swapped(self, values: Tensor) -> Tensor:
        """`values` with the left edge in the place of the right one."""
        for axis in range(1, self.edge_axes + 1):
            left, top, right, bottom = values.unbind(axis)
            values = torch.stack([right, top, left, bottom], axis)
        return values


FIELDS = {
    # [N, C] one independent probability for each class; `scores` is that of `labels`.
    "class_probs": Field(),
    # [N] their entropy, which saves time where the same samples are fused many times.
    "class_entropy": Field(),
    # [N, 4, 4] the covariance of the edges that comes from noise in the data.
    "aleatoric_cov": Field(edge_axes=2, px_power=2),
    # [N, 4, 4] and [N]: the epistemic covariance, and the epistemic fraction of the class entropy,
    # where one sample predicts them itself, as a distilled model does.
    "epistemic_cov": Field(edge_axes=2, px_power=2, zero_if_absent=True),
    "epistemic_share": Field(zero_if_absent=True),
    # [N, 4] the variance of the bins in which YOLOv8 predicts each edge.
    "dfl_variance": Field(edge_axes=1, px_power=2),
    # [N, 4] and [N]: the mean distance to the edges of the boxes that NMS suppressed, and their
    # mean score. Both count the box itself among them.
    "anchor_spread": Field(edge_axes=1, px_power=1),
    "anchor_score": Field(),
    # [N, F] the backbone's mean features inside the box. Only a calibration asks for them.
    "embedding": Field(),
}
"""Every optional field of `Samples`. To add one, list it here and have the detector return it."""


class MissingFieldError(AttributeError):
    """The detector did not supply an optional field."""


@dataclass(frozen=True, eq=False, init=False)
class OpenBoxes(Boxes):
    """Boxes with any further tensors, which are given as keywords and read as attributes."""

    optional: dict[str, Tensor]

    def __init__(self, optional: dict[str, Tensor] | None = None, **values: Any) -> None:
        for name, declared in self.__dataclass_fields__.items():
            if name != "optional":
                vars(self)[name] = values.pop(name, declared.default)
                if vars(self)[name] is MISSING:
                    raise TypeError(f"{type(self).__name__} needs {name}")
        given = (optional or {}) | values
        vars(self)["optional"] = {name: value for name, value in given.items() if value is not None}

    def __getattr__(self, name: str) -> Tensor:
        if name in vars(self).get("optional", ()):
            return self.optional[name]
        error = MissingFieldError if name in FIELDS else AttributeError
        raise error(f"these boxes have no field {name!r}")

    def get(self, name: str) -> Tensor | None:
        """An optional field, or None if the detector did not supply it."""
        return self.optional.get(name)

    def with_fields(self, **values: Tensor | None) -> Self:
        """A copy in which these tensors are added or replaced. None removes an optional one."""
        return replace(self, **values)  # type: ignore[arg-type]

    def tensors(self) -> dict[str, Tensor]:
        return super().tensors() | self.optional

    @property
    def class_count(self) -> int:
        """C, or without `class_probs` a number above every label."""
        if "class_probs" in self.optional:
            return self.class_probs.shape[1]
        return int(self.labels.max()) + 1 if len(self) else 1

    def class_vectors(self, classes: int) -> Tensor:
        """`class_probs`, or else [N, classes] with each box's score at its label."""
        if "class_probs" in self.optional:
            return self.class_probs
        zeros = self.scores.new_zeros(len(self), classes)
        return zeros.scatter_(1, self.labels[:, None], self.scores[:, None])

    @classmethod
    def cat(cls, parts: Sequence[Self]) -> Self:
        """Keeps the optional fields that every part with rows has, or that count as 0."""
        parts = [part for part in parts if len(part)] or parts[:1]
        examples = {name: value for part in parts for name, value in part.optional.items()}
        kept = {
            name: value
            for name, value in examples.items()
            if FIELDS.get(name, Field()).zero_if_absent or all(name in p.optional for p in parts)
        }

        def completed(part: Self) -> Self:
            if part.optional.keys() == kept.keys():
                return part
            zeros = {name: v.new_zeros(len(part), *v.shape[1:]) for name, v in kept.items()}
            return replace(part, optional={n: part.optional.get(n, zeros[n]) for n in kept})

        return super().cat([completed(part) for part in parts])


@dataclass(frozen=True, eq=False, init=False)
class Samples(OpenBoxes):
    """The boxes that `count` samples of any detector found, with any of the optional `FIELDS`."""

    sample: Tensor  # [N] which sample, below `count`
    count: int = 1  # T; a sample that found nothing has no row

    def __init__(self, optional: dict[str, Tensor] | None = None, **values: Any) -> None:
        super().__init__(optional, **values)
        if unknown := self.optional.keys() - FIELDS.keys():
            raise TypeError(f"list {', '.join(sorted(unknown))} in yolov8_uq.structures.FIELDS")

    @classmethod
    def join(cls, parts: Sequence[Self]) -> Self:
        """The samples of each part, of the same images, numbered after those of the one before."""
        *firsts, count = accumulate((part.count for part in parts), initial=0)
        pairs = zip(parts, firsts, strict=True)
        return cls.cat([replace(p, sample=p.sample + first, count=count) for p, first in pairs])

    def moved(self, gain: Tensor, shift: Tensor) -> Self:
        """The samples with each edge at gain * edge + shift; both broadcast to [N, 4]."""
        optional = {name: FIELDS[name].rescaled(v, gain) for name, v in self.optional.items()}
        return replace(self, boxes=self.boxes * gain + shift, optional=optional)

    def mirrored(self, width: float) -> Self:
        """Reflected about the middle of an image, so that left and right edges change places."""
        reflection = [[-1, 1, -1, 1], [width, 0, width, 0]]
        moved = self.moved(*upload(reflection, self.boxes.device, self.boxes.dtype))
        optional = {name: FIELDS[name].swapped(v) for name, v in moved.optional.items()}
        return replace(moved, boxes=Field(edge_axes=1).swapped(moved.boxes), optional=optional)


@dataclass(frozen=True, eq=False, init=False, repr=False)
class Detections(OpenBoxes):
    """Fused boxes, by image and then by falling score.

    They have the average of each optional field of their samples, and each of the `MEASURES`.
    Their `epistemic_cov` includes the covariance between the samples.
    """

    support: Tensor  # [N] the fraction of samples that saw the object
    classes: Sequence[str] = field(default=(), kw_only=True)  # the name of each label, if known

    @property
    def total_cov(self) -> Tensor:
        """The covariance of the edges, by the law of total variance."""
        return self.epistemic_cov + self.optional.get("aleatoric_cov", 0)

    @property
    def names(self) -> list[str]:
        """The name of each box's class, or its number if the names are not known."""
        return [self.classes[i] if self.classes else str(i) for i in self.labels.tolist()]

    def __repr__(self) -> str:
        return _views().text(self)

    def to_dataframe(self) -> "DataFrame":
        """One row for each box, with the columns of `detections.csv`."""
        return _views().dataframe(self)

    def to_supervision(self) -> Any:
        """A `supervision.Detections`, with the uncertainty in its `data`."""
        return _views().for_supervision(self)

    def draw(self, image: "ImageSource") -> "Image":
        """The picture that `predict` makes of these boxes on `image`."""
        return _views().picture(self, image)


def _views() -> Any:
    from yolov8_uq.outputs import views  # late, because it is a higher layer and needs pandas

    return views


@dataclass(frozen=True, eq=False, init=False, repr=False)
class CalibratedDetections(Detections):
    """Detections whose `scores` are probabilities of being correct, and whose spread is fitted."""

    confidence: Tensor  # [N] the score before calibration
    edge_scale: Tensor  # [N, 4] px, of each edge's Student-t distribution
    margin: Tensor  # [N, 4] px; all four true edges lie within it at the conformal `level`
    degrees_of_freedom: float
    level: float
    # A predictor's result for one image also has that image's row of `ImageEstimates`.
    expected_misses: float = math.nan
    expected_recall: float = math.nan
    novelty: float = math.nan
    unfamiliar: bool = False
    out_of_range: bool = False
    signature: Sequence[float] = ()
    possibly_missed: Boxes | None = None
    """The boxes with the highest raw scores among those that were not reported."""


@dataclass(frozen=True, eq=False)
class Appearance(ImageRows):
    """One row for each image: statistics of how it looks."""

    texture: Tensor  # [N, F] those that tell noise, blur and light
    content: Tensor  # [N, F] all of them, also those that tell what it shows


class Context(NamedTuple):
    """What the passes over some images show besides the detections."""

    appearance: Appearance
    weak: Boxes
    """The fused boxes down to a very low score, of which some are objects that will be missed."""

    @classmethod
    def merge(cls, parts: Sequence["Context"]) -> "Context":
        appearances, weak = zip(*parts, strict=True)
        return cls(Appearance.merge(appearances), Boxes.merge(weak))


@dataclass(frozen=True, eq=False)
class ImageEstimates(ImageRows):
    """One row for each image: what a calibration says about all of it."""

    expected_misses: Tensor  # [N] objects that no reported box has found
    expected_recall: Tensor  # [N] the expected correct boxes, over those and the misses
    novelty: Tensor  # [N] the fraction of the calibration's images that look more typical
    unfamiliar: Tensor  # [N] an alarm, which 5% of images like the calibration's raise
    out_of_range: Tensor  # [N] a stronger alarm: it is also unlike their degraded copies
    signature: Tensor  # [N, F] its place among all of those, whose mean is 0 and variance 1
