"""Any detector that can be called as a function, as a sampler."""

import inspect
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Self

import torch
from torch import Tensor, nn

from yolov8_uq.errors import InputError, require
from yolov8_uq.model.detector import weights_digest
from yolov8_uq.model.spec import ModelSpec
from yolov8_uq.structures import FIELDS, Samples
from yolov8_uq.uncertainty.samplers.base import Sampler

Detect = Callable[[Tensor], Sequence[Mapping[str, Any]]]


class ExternalDetector(Sampler):
    """One pass of `function`, which follows torchvision's convention.

    It takes a float32 RGB batch [B, 3, H, W] with values from 0 to 1, on the predictor's device.
    For each image it returns a dict of `boxes` (xyxy, in px of the batch), `scores` and `labels`
    (indices into `classes`), and optionally `class_probs` or any other of the `FIELDS`.

    A calibration belongs to the function's name and to the weights of the modules that it uses.
    Give a `name` to tell detectors apart in another way.
    """

    def __init__(
        self,
        function: Detect,
        classes: Sequence[str],
        image_size: int = 640,
        name: str | None = None,
    ) -> None:
        require(callable(function), f"ExternalDetector needs a function, not {function!r:.60}")
        require(not isinstance(classes, str | Mapping), "classes must be a list of class names")
        spec = ModelSpec(tuple(map(str, classes)), image_size=image_size, aleatoric=None)
        super().__init__(spec, count=1, identity=f"external {name or _describe(function)}")
        # Not a submodule, so that the user's network is never cast or moved.
        self.detect: Detect = lambda images: function(images)

    def __deepcopy__(self, _: object) -> Self:
        return self

    def forward(self, images: Tensor, min_score: float, seeds: Sequence[int]) -> Samples:
        # A copy, since the function may normalise its input in place.
        copy = images.to(torch.float32, memory_format=torch.contiguous_format, copy=True)
        results = self.detect(copy)
        require(
            isinstance(results, Sequence) and len(results) == len(images),
            f"the external detector must return a list of {len(images)} dicts, one for each image",
        )
        try:
            parts = [self._read(result, index, images) for index, result in enumerate(results)]
            return self._checked(Samples.cat(parts))
        except InputError as error:
            raise InputError(f"the external detector's {error}") from None

    def _read(self, result: Mapping[str, Any], index: int, images: Tensor) -> Samples:
        required = ("boxes", "scores", "labels")
        require(
            isinstance(result, Mapping) and all(name in result for name in required),
            "result for an image must be a dict with boxes, scores and labels",
        )
        names = [*required, *(name for name in FIELDS if result.get(name) is not None)]
        fields = {name: _as_floats(name, result[name]).to(images.device) for name in names}
        count, classes = fields["scores"].numel(), len(self.spec.classes)
        shapes = {name: (4,) * field.edge_axes for name, field in FIELDS.items() if field.edge_axes}
        shapes |= {"boxes": (4,), "scores": (), "labels": (), "class_probs": (classes,)}
        for name, values in fields.items():
            shape = (count, *shapes.get(name, values.shape[1:]))
            require(
                values.shape == shape or values.numel() == count == 0,
                f"{name} have the shape {list(values.shape)}, but {list(shape)} was expected",
            )
            fields[name] = values.reshape(shape)
        zeros = torch.zeros(count, dtype=torch.long, device=images.device)
        return Samples(None, **fields, image=zeros + index, sample=zeros)

    def _checked(self, found: Samples) -> Samples:
        """Looks at the values of all images at once, since each look waits for the device."""
        for name, values in found.tensors().items():
            require(values.isfinite().all(), f"{name} hold NaN or infinity")
            if name in ("scores", "class_probs"):
                require(((values >= 0) & (values <= 1)).all(), f"{name} must lie from 0 to 1")
        boxes, labels, classes = found.boxes, found.labels.long(), len(self.spec.classes)
        require((boxes[:, 2:] >= boxes[:, :2]).all(), "boxes must be x1, y1, x2, y2 with x1 <= x2")
        unknown = found.labels[(labels != found.labels) | (labels < 0) | (labels >= classes)]
        if len(unknown):
            some = unknown.unique()[:5].tolist()
            raise InputError(f"labels {some} are not indices of its {classes} classes")
        if (probs := found.get("class_probs")) is not None:
            probs = probs.scatter(1, labels[:, None], found.scores[:, None])
        return found.with_fields(labels=labels, class_probs=probs)


def _as_floats(name: str, values: Any) -> Tensor:
    try:
        return torch.as_tensor(values).detach().float()
    except (TypeError, ValueError, RuntimeError):
        raise InputError(f"{name} must be a tensor or an array of numbers") from None


def _describe(function: Detect) -> str:
    used: list[object] = [getattr(function, "__self__", function)]
    if inspect.isfunction(function):
        variables = inspect.getclosurevars(function)
        used += [*variables.nonlocals.values(), *variables.globals.values()]
    weights = sorted(weights_digest(module) for module in used if isinstance(module, nn.Module))
    return " ".join([getattr(function, "__name__", type(function).__name__), *weights])
