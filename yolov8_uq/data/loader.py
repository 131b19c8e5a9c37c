"""Training batches, each a pure function of the seed and the step.

Neither the number of workers or ranks nor resuming can therefore change what the network sees.
"""

import gc
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import lru_cache
from typing import Any, NamedTuple

import cv2
import numpy as np
import torch
from torch import Tensor
from torch.utils.data import DataLoader

from yolov8_uq.data.augment import AugmentConfig, Example, augment
from yolov8_uq.data.dataset import Dataset
from yolov8_uq.data.letterbox import Letterbox
from yolov8_uq.errors import InputError
from yolov8_uq.hardware import available_cores, in_threads
from yolov8_uq.seeding import derive_seed
from yolov8_uq.structures import Targets
from yolov8_uq.tuning import tuning

# A mosaic's other three images come from this many neighbours in the epoch's shuffled order.
# A batch therefore decodes each image once instead of four times.
MOSAIC_POOL = 16
_CACHE_BYTES = 2**27  # A data set that fits is decoded only once.


class Batch(NamedTuple):
    pixels: Tensor  # [B, H, W, 3] uint8
    targets: Targets


@dataclass(frozen=True)
class TrainingBatches:
    """Maps (step, shard) to one of the `shards` equal parts of that step's batch."""

    dataset: Dataset
    config: AugmentConfig
    image_size: int
    batch_size: int
    epochs: int
    seed: int
    shards: int = 1
    _decoded: dict[int, Example] = field(default_factory=dict, init=False, repr=False)

    @property
    def steps_per_epoch(self) -> int:
        return -(-len(self.dataset) // self.batch_size)

    def __getitem__(self, key: tuple[int, int]) -> Batch:
        step, shard = key
        epoch, step = divmod(step, self.steps_per_epoch)
        order = _order(len(self.dataset), self.steps_per_epoch * self.batch_size, self.seed, epoch)
        count = self.batch_size // self.shards
        start = step * self.batch_size + shard * count
        mosaic = self.config.mosaic * (epoch < self.epochs - self.config.mosaic_off_epochs)

        def choose(position: int) -> tuple[list[int], np.random.Generator]:
            rng = np.random.default_rng(derive_seed(self.seed, "augment", epoch, position))
            if rng.random() >= mosaic:
                return [order[position]], rng
            pool = order[position - position % MOSAIC_POOL :][:MOSAIC_POOL]
            return list(rng.permutation([order[position], *rng.choice(pool, 3)])), rng

        def make(chosen: list[int], rng: np.random.Generator) -> Example:
            return augment([loaded[index] for index in chosen], self.image_size, self.config, rng)

        choices, rngs = zip(*map(choose, range(start, start + count)), strict=True)
        small = len(self.dataset) * 3 * self.image_size**2 <= _CACHE_BYTES
        loaded = self._decoded if small else {}
        needed = list(set().union(*choices) - loaded.keys())
        loaded.update(zip(needed, in_threads(self._load, needed), strict=True))
        return _collate(in_threads(make, choices, rngs))

    def _load(self, index: int) -> Example:
        """An image with its longer side at the training size, and its boxes clipped to it."""
        fit = Letterbox.fit(self.dataset.size(index), self.image_size)
        objects = self.dataset.objects(index)
        single = ~objects.crowd.numpy()
        boxes = (objects.boxes.numpy()[single] * (fit.gain * 2)).clip(0, fit.resized * 2)
        return Example(fit.resize(self.dataset.image(index)), boxes, objects.labels.numpy()[single])


def default_workers(device: torch.device) -> int:
    """None on a CPU, whose cores the network needs; else all but the core that drives the GPU."""
    return min(available_cores() - 1, 16) if tuning(device).asynchronous else 0


class Workers:
    """Yields `source[key]` for each key in order, computed ahead in `count` processes.

    With `reused`, the processes wait for the next pass over `keys` instead of ending.
    """

    def __init__(
        self, source: Any, keys: Iterable[Any], count: int, pin: bool = False, reused: bool = False
    ) -> None:
        self._loader = DataLoader(
            _Guarded(source),
            batch_size=None,
            sampler=keys,
            num_workers=count,
            collate_fn=_unchanged,
            pin_memory=pin,
            persistent_workers=reused and count > 0,
            worker_init_fn=_start_worker,
            generator=torch.Generator(),  # or starting it would advance the global stream
        )

    def __iter__(self) -> Iterator[Any]:
        for item in self._loader:
            if isinstance(item, InputError):
                raise item
            yield item


class _Guarded(torch.utils.data.Dataset[Any]):
    """Returns an `InputError` as a value, since torch would bury its message in a traceback."""

    def __init__(self, source: Any) -> None:
        self.source = source

    def __getitem__(self, key: Any) -> Any:
        try:
            return self.source[key]
        except InputError as error:
            return error


@lru_cache(maxsize=2)
def _order(images: int, length: int, seed: int, epoch: int) -> np.ndarray:
    """The epoch's shuffled images. The first few come again at the end, to fill the last batch."""
    rng = np.random.default_rng(derive_seed(seed, "order", epoch))
    return np.resize(rng.permutation(images), length)


def _collate(examples: Sequence[Example]) -> Batch:
    pixels, boxes, labels = zip(*examples, strict=True)
    targets = Targets(
        image=torch.from_numpy(np.repeat(np.arange(len(examples)), [len(b) for b in boxes])),
        boxes=torch.from_numpy(np.concatenate(boxes, dtype=np.float32)),
        labels=torch.from_numpy(np.concatenate(labels)),
    )
    return Batch(torch.from_numpy(np.stack(pixels)), targets)


def _unchanged(item: Any) -> Any:
    return item


def _start_worker(_: int) -> None:
    cv2.setNumThreads(0)
    gc.freeze()  # A collection would touch, and so copy, every object inherited from the parent.
