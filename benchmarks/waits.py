"""How many operations the GPU's code launches for 32 images, and how often the host waits for it.

python -m benchmarks.waits [--images 32] [--image_size 320] [--only head]

No GPU is needed: the CPU runs the GPU's code, and `StandIn` keeps track of where each tensor
would be. The operations include views and the work on the host.
"""

import tempfile
import traceback
import warnings
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any
from unittest import mock

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes
from torch.utils._pytree import tree_leaves

from benchmarks.timing import Table, command_line
from yolov8_uq import TTA, Ensemble, MCDropout, Predictor, load_model
from yolov8_uq.data.chunks import Chunk
from yolov8_uq.data.images import list_images, read_image
from yolov8_uq.tuning import GPU, TUNING

DEVICE = torch.device("cpu", 0)
"""Stands for the GPU. The host is "cpu" without a number."""

_READS = {torch.Tag.dynamic_output_shape, torch.Tag.data_dependent_output}
_INDEXING = {"index", "index_put", "index_put_", "_index_put_impl_"}


class StandIn(TorchFunctionMode):
    """Counts operations and waits, and refuses to mix the tensors of host and device."""

    def __init__(self) -> None:
        super().__init__()
        self.operations = 0
        self.waits: Counter[str] = Counter()
        """By the line of the package that waited."""
        self.on_device = False

    def wait(self) -> None:
        frames = [f for f in traceback.extract_stack() if Path(f.filename).name != "waits.py"]
        frame = next(f for f in reversed(frames) if "site-packages" not in f.filename)
        self.waits[f"{Path(frame.filename).name}:{frame.lineno}"] += 1

    def __torch_function__(self, func: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs, name = kwargs or {}, func.__name__
        leaves = tree_leaves((args, kwargs))
        tensors = [leaf for leaf in leaves if isinstance(leaf, Tensor)]
        source = any(map(_is_on_device, tensors))
        if name == "__get__" and func.__self__.__name__ == "device":
            return DEVICE if source else torch.device("cpu")
        named = [leaf for leaf in leaves if isinstance(leaf, torch.device) or _is_cpu(leaf)]
        target = named[0] == DEVICE if named else source and name != "cpu"
        if name in ("to", "cpu") and source != target:
            if not kwargs.get("non_blocking"):
                self.wait()
            self.on_device, result = False, func(*args, **kwargs)
            with _disable_current_modes():
                result = result.detach()
        else:
            if name in ("tolist", "numpy") and source:
                self.wait()
            if source and (host := [t for t in tensors if t.ndim and not _is_on_device(t)]):
                # Torch copies indices to the device by itself, and refuses all else.
                indexing = name in ("__getitem__", "__setitem__") and _is_on_device(args[0])
                assert indexing, f"{name} mixes in a tensor of the host, {host[0].shape}"
                self.wait()
            self.on_device = source or target
            result = func(*args, **kwargs)
        self.on_device = False
        for tensor in tree_leaves(result) if target else ():
            if isinstance(tensor, Tensor):
                tensor.on_device = True
        return result


class _Operations(TorchDispatchMode):
    def __init__(self, counts: StandIn) -> None:
        super().__init__()
        self.counts = counts

    def __torch_dispatch__(self, func: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
        self.counts.operations += 1
        if self.counts.on_device and _waits(func, args, kwargs or {}):
            self.counts.wait()
        return func(*args, **kwargs or {})


def _waits(operation: Any, args: Any, kwargs: dict[str, Any]) -> bool:
    name = operation.overloadpacket.__name__
    if name in _INDEXING:
        return any(index is not None and index.dtype == torch.bool for index in args[1])
    if name == "repeat_interleave":
        return kwargs.get("output_size") is None
    # `lift_fresh` makes a tensor of Python's numbers, which then has to be copied.
    others = name in ("lift_fresh", "_linalg_check_errors", "isin") or "unique" in name
    return others or not _READS.isdisjoint(operation.tags)


def _is_on_device(tensor: Tensor) -> bool:
    return getattr(tensor, "on_device", False)


def _is_cpu(name: object) -> bool:
    return isinstance(name, str) and name == "cpu"


@contextmanager
def standing_in(predictor: Predictor) -> Iterator[StandIn]:
    """Within the block, `predictor` believes that it is on a GPU."""
    for tensor in (*predictor.sampler.parameters(), *predictor.sampler.buffers()):
        tensor.on_device = True
    with (
        mock.patch.dict(TUNING, cpu=GPU),
        mock.patch.object(predictor, "device", DEVICE),
        StandIn() as counts,
        _Operations(counts),
    ):
        yield counts


def _ensemble(model: Any) -> Ensemble:
    with warnings.catch_warnings(action="ignore"):
        return Ensemble([model] * 20)


SAMPLERS: dict[str, tuple[str, Callable[[Any], Any]]] = {
    "single": ("One pass", lambda model: model),
    "tta": ("Six views", TTA),
    "ensemble": ("Ensemble of 20", _ensemble),
    "head": ("Head dropout, 20 samples", lambda model: MCDropout(model, "head", mode="full")),
    "spread": ("The same in mode spread", lambda model: MCDropout(model, "head", mode="spread")),
}


def main() -> None:
    from benchmarks.inputs import Inputs

    parser = command_line(__doc__)
    parser.add_argument("--images", type=int, default=32)
    parser.add_argument("--image_size", type=int, default=320, help="640 needs 16 GB")
    parser.add_argument("--only", nargs="+", choices=SAMPLERS, default=SAMPLERS)
    parser.add_argument("--lines", action="store_true", help="name the lines that wait")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        inputs = Inputs(arguments.assets, Path(folder))
        root = inputs.yolo_copy("coco-mini", "val", arguments.images).parent
        images = list(map(read_image, list_images(root / "images" / "val")))
        model = load_model(inputs.weights("head"))
    chunk = Chunk(list(range(len(images))), images, [image.shape[1::-1] for image in images])
    settings = dict(image_size=arguments.image_size, padding="square", batch_size=len(images))
    table = Table("Sampler", "Operations", "Waits", "Operations for mAP", "Waits for mAP")
    for title, make in map(SAMPLERS.get, arguments.only):
        predictor = Predictor(make(model), device="cpu", **settings)
        with standing_in(predictor) as detect:
            predictor(images)
        with standing_in(predictor) as rank:
            predictor.sample_chunk(chunk, map_boxes=300)
        table.add(title, *(n for c in (detect, rank) for n in (c.operations, c.waits.total())))
        if arguments.lines:
            print(dict(detect.waits), dict(rank.waits), sep="\n")


if __name__ == "__main__":
    main()
