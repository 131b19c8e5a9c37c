"""Cutting a data set into the pieces that evaluation works on."""

from collections.abc import Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple, TypeVar

import numpy as np

from yolov8_uq.data.corruptions import CLEAN, Condition, corrupt
from yolov8_uq.data.dataset import Dataset
from yolov8_uq.data.loader import Workers
from yolov8_uq.hardware import in_threads

_CHUNK_PIXELS = 32 * 640**2
T = TypeVar("T")


class Chunk(NamedTuple):
    indices: list[int]
    """The images' numbers in the data set."""
    images: list[Any]
    """Their pixels, or what a predictor has prepared of them."""
    sizes: list[tuple[int, int]]
    """Their original widths and heights. A large image is shrunk before it is corrupted."""


@dataclass(frozen=True)
class Chunks:
    """Maps (condition, number) to a chunk of images.

    Chunks follow from the data set alone, so ranks can share them out without padding and still
    form the batches that one process would. Each holds images of similar shape.
    """

    dataset: Dataset
    image_size: int | None = 640
    """That of the network for which images are corrupted. With None, no pixels are read."""

    @cached_property
    def indices(self) -> list[np.ndarray]:
        sizes = self.dataset.sizes.numpy()
        order = np.argsort(sizes[:, 0] / sizes[:, 1], kind="stable")
        pixels = sizes[order].prod(1).clip(min=640**2)
        chunk = (pixels.cumsum() - pixels) // _CHUNK_PIXELS
        return np.split(order, np.flatnonzero(np.diff(chunk)) + 1)

    def possible(self, conditions: list[Condition]) -> list[Condition]:
        return conditions if self.image_size else [CLEAN]

    def __len__(self) -> int:
        return len(self.indices)

    def __getitem__(self, key: tuple[Condition, int]) -> Chunk:
        return self.read(key[0], self.indices[key[1]].tolist())

    def read(self, condition: Condition, indices: list[int]) -> Chunk:
        dataset, sizes = self.dataset, list(map(self.dataset.size, indices))
        if self.image_size is None:
            return Chunk(indices, [], sizes)
        # Corruptions draw from NumPy's one global generator, so only the decoding has threads.
        images = [
            corrupt(pixels, condition, dataset.name(index), self.image_size)
            for index, pixels in zip(indices, in_threads(dataset.image, indices), strict=True)
        ]
        return Chunk(indices, images, sizes)

    def load(
        self, keys: Iterable[tuple[Condition, int]] | None = None, workers: int = 0
    ) -> Iterator[Chunk]:
        """The chunks of `keys`, by default all clean ones, read ahead in `workers` processes."""
        keys = [(CLEAN, number) for number in range(len(self))] if keys is None else keys
        return iter(Workers(self, keys, workers))


def one_ahead(items: Iterator[T]) -> Iterator[T]:
    """`items`, of which another thread makes the next while the caller works on one."""
    item = next(items, None)  # in this thread, since it may fork the workers
    with ThreadPoolExecutor(1) as thread:
        while item is not None:
            coming = thread.submit(next, items, None)
            yield item
            item = coming.result()
