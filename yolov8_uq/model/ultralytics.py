"""Reading Ultralytics checkpoints without Ultralytics.

Such a file is a pickled module. Each class that it names is replaced by a stand-in that only
holds attributes, which leaves a tree of plain objects to read the tensors from.
"""

import re
from collections.abc import Iterator
from typing import Any

from torch import Tensor

from yolov8_uq.data.letterbox import MAX_IMAGE_SIZE, padded_size
from yolov8_uq.errors import InputError, require
from yolov8_uq.model.spec import DFL_BINS, SCALES, ModelSpec

_EXPECTED_CLASSES = re.compile(
    r"(ultralytics|torch\.nn\.modules|pathlib|numpy|argparse)\."
    r"|(builtins\.getattr|dill\._dill\._create_array)$"  # bound methods, and dill's NumPy arrays
)
# Ultralytics 8.0 to 8.2 saved with dill where it was installed, which looks up types by name.
_DILL_LOOKUP = "dill._dill._load_type"
_OTHER_FAMILY = "To use another detector, wrap it in ExternalDetector"
_LAYERS = {
    "0": "backbone.stem",
    "1": "backbone.stride4.down",
    "2": "backbone.stride4.refine",
    "3": "backbone.stride8.down",
    "4": "backbone.stride8.refine",
    "5": "backbone.stride16.down",
    "6": "backbone.stride16.refine",
    "7": "backbone.stride32.down",
    "8": "backbone.stride32.refine",
    "9": "backbone.pool",
    "12": "neck.lateral16",
    "15": "neck.out8",
    "16": "neck.down8",
    "18": "neck.out16",
    "19": "neck.down16",
    "21": "neck.out32",
    "22": "head",
}
_RENAMES = (
    (r"^head\.cv2\.", "head.boxes."),
    (r"^head\.cv3\.", "head.classes."),
    (r"^(head\.\w+\.\d)\.0\.", r"\1.first."),
    (r"^(head\.\w+\.\d)\.1\.", r"\1.second."),
    (r"^(head\.\w+\.\d)\.2\.", r"\1.out."),
    (r"\.m\.(\d+)\.cv1\.", r".chain.\1.first."),
    (r"\.m\.(\d+)\.cv2\.", r".chain.\1.second."),
    (r"\.cv1\.", ".enter."),
    (r"\.cv2\.", ".merge."),
    (r"\.bn\.", ".norm."),
)
_MODULES = {
    *("DetectionModel", "Detect", "DFL", "C2f", "Bottleneck", "SPPF", "Conv", "Concat"),
    *("Sequential", "ModuleList", "Conv2d", "BatchNorm2d", "SiLU", "MaxPool2d", "Upsample"),
}
_DFL_KEY = "model.22.dfl.conv.weight"
_SPPF_ACTIVATION = "model.9.cv1.act"


class _StandIn:
    """Takes the place of any class or function, and does nothing."""

    def __init__(self, *_: object) -> None:
        pass

    def __setstate__(self, state: object) -> None:
        if isinstance(state, dict):
            vars(self).update(state)


_DILL_TYPES: dict[str, type] = {
    "MethodType": _StandIn,  # in a fused model, which is refused later for that reason
    **{kind.__name__: kind for kind in (set, frozenset, list, tuple, dict)},
}


def stand_ins(names: list[str]) -> list[Any]:
    """An inert class for each dotted name, in the form that `safe_globals` takes."""
    classes = [name for name in names if name != _DILL_LOOKUP]
    foreign = ", ".join(sorted(name for name in classes if not _EXPECTED_CLASSES.match(name)))
    require(not foreign, f"refers to {foreign}, which no YOLOv8 checkpoint needs. {_OTHER_FAMILY}")
    inert = [(type(name.rpartition(".")[2], (_StandIn,), {}), name) for name in classes]
    return [*inert, (_dill_type, _DILL_LOOKUP), *_DILL_TYPES.values()]


def _dill_type(name: object) -> type:
    require(
        str(name) in _DILL_TYPES, f"refers to the type {name}, which no YOLOv8 checkpoint needs"
    )
    return _DILL_TYPES[str(name)]


def our_key(key: str) -> str:
    """Our name for a key of Ultralytics' state dict."""
    key = re.sub(r"^model\.(\d+)", lambda layer: _LAYERS.get(layer[1], layer[0]), key)
    for pattern, replacement in _RENAMES:
        key = re.sub(pattern, replacement, key)
    return key


def convert_ultralytics(checkpoint: dict[str, Any]) -> tuple[ModelSpec, dict[str, Tensor]]:
    """The description and weights of the detector in an Ultralytics checkpoint."""
    root = checkpoint.get("ema") or checkpoint.get("model")
    require(hasattr(root, "_modules"), "not a yolov8_uq or Ultralytics checkpoint")
    modules = dict(_named_modules(root))
    kinds = {name: type(module).__name__ for name, module in modules.items()}
    sppf_activation = kinds.pop(_SPPF_ACTIVATION, None) != "Identity"
    foreign = sorted(set(kinds.values()) - _MODULES)
    task = re.fullmatch("(Segmentation|Pose|OBB|Classification)Model", kinds[""])
    require(
        not foreign,
        f"not a YOLOv8 detection model{f' but a {task[1].lower()} model' if task else ''}: "
        f"it holds {', '.join(foreign)}. {_OTHER_FAMILY}",
    )
    require(
        all("bn" in modules[name]._modules for name, kind in kinds.items() if kind == "Conv"),
        "its BatchNorm layers are fused away; use the file as saved before model.fuse()",
    )
    tensors = {
        f"{name}.{key}": tensor.detach()
        for name, module in modules.items()
        for key, tensor in (module._parameters | module._buffers).items()
        if tensor is not None
    }
    require(
        _DFL_KEY in tensors,
        f"not a YOLOv8 detection model with three strides (8, 16, 32). {_OTHER_FAMILY}",
    )
    bins = tensors.pop(_DFL_KEY).flatten().tolist()
    require(bins == list(range(DFL_BINS)), f"its DFL bins are not 0 to {DFL_BINS - 1}")

    weights = {our_key(key): tensor for key, tensor in tensors.items()}
    return _describe(root, weights, checkpoint.get("train_args") or {}, sppf_activation), weights


def _describe(
    root: Any, weights: dict[str, Tensor], train_args: dict[str, Any], sppf_activation: bool
) -> ModelSpec:
    try:
        stem, channels = weights["backbone.stem.conv.weight"].shape[:2]
        size = next(size for size, scale in SCALES.items() if scale.widths[0] == stem)
        classes, class_width = weights["head.classes.0.out.weight"].shape[:2]
        names = tuple(str(root.names[index]) for index in range(classes))
    except (LookupError, StopIteration, AttributeError):
        raise InputError(
            f"its layers or class names are not those of YOLOv8 n to x. {_OTHER_FAMILY}"
        ) from None
    require(channels == 3, f"takes {channels}-channel images, but only RGB models can be loaded")
    image_size = train_args.get("imgsz") or 640
    image_size = max(image_size) if isinstance(image_size, list | tuple) else image_size
    return ModelSpec(
        names,
        size,
        image_size=min(max(padded_size(image_size), 64), MAX_IMAGE_SIZE),
        aleatoric=None,
        class_width=class_width,
        sppf_activation=sppf_activation,
    )


def _named_modules(module: Any, name: str = "") -> Iterator[tuple[str, Any]]:
    yield name, module
    for key, child in module._modules.items():
        if child is not None:
            yield from _named_modules(child, f"{name}.{key}" if name else key)
