"""Cutting a data set into the pieces that evaluation works on."""

import numpy as np

from yolov8_uq.data.corruptions import Condition, corrupt
from yolov8_uq.data.dataset import Dataset
from yolov8_uq.data.images import Pixels

_CHUNK_PIXELS = 32 * 640**2


class Chunks:
    """Maps (condition, chunk) to corrupted images.

    Chunks follow from the data set alone, so ranks can share them out without padding and still
    form the batches that one process would. Each holds images of similar shape.
    """

    def __init__(self, dataset: Dataset) -> None:
        self.dataset = dataset
        order = np.argsort(dataset.sizes[:, 0] / dataset.sizes[:, 1], kind="stable")
        pixels = dataset.sizes[order].prod(1).clip(min=640**2)
        chunk = (pixels.cumsum() - pixels) // _CHUNK_PIXELS
        self.indices = np.split(order, np.flatnonzero(np.diff(chunk)) + 1)

    def __len__(self) -> int:
        return len(self.indices)

    def __getitem__(self, key: tuple[Condition, int]) -> list[Pixels]:
        condition, chunk = key
        return [
            corrupt(self.dataset.image(index), condition, str(self.dataset.ids[index]))
            for index in self.indices[chunk]
        ]
