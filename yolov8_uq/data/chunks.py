"""Cutting a data set into the pieces that evaluation works on."""

from dataclasses import replace

import numpy as np
import torch

from yolov8_uq.data.corruptions import Condition, corrupt
from yolov8_uq.data.dataset import Dataset
from yolov8_uq.data.images import Pixels
from yolov8_uq.hardware import in_threads
from yolov8_uq.structures import TargetsT

_CHUNK_PIXELS = 32 * 640**2


class Chunks:
    """Maps (condition, chunk) to corrupted images.

    Chunks follow from the data set alone, so ranks can share them out without padding and still
    form the batches that one process would. Each holds images of similar shape.
    """

    def __init__(self, dataset: Dataset) -> None:
        self.dataset = dataset
        sizes = dataset.sizes.numpy()
        order = np.argsort(sizes[:, 0] / sizes[:, 1], kind="stable")
        pixels = sizes[order].prod(1).clip(min=640**2)
        chunk = (pixels.cumsum() - pixels) // _CHUNK_PIXELS
        self.indices = np.split(order, np.flatnonzero(np.diff(chunk)) + 1)

    def __len__(self) -> int:
        return len(self.indices)

    def __getitem__(self, key: tuple[Condition, int]) -> list[Pixels]:
        condition, chunk = key
        indices = self.indices[chunk]
        # Corruptions draw from NumPy's one global generator, so only the decoding has threads.
        return [
            corrupt(pixels, condition, self.dataset.name(index))
            for index, pixels in zip(indices, in_threads(self.dataset.image, indices), strict=True)
        ]

    def renumber(self, rows: TargetsT, chunk: int) -> TargetsT:
        """Rows of a chunk's images, on the CPU and under their image numbers in the data set."""
        rows = rows.to("cpu")
        return replace(rows, image=torch.from_numpy(self.indices[chunk])[rows.image])
