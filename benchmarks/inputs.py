"""The benchmarks' images and weights: the real ones where they are at hand, or else generated."""

import json
import shutil
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch
from PIL import Image

from benchmarks.isolation import run_isolated
from tests.builders import blotches
from yolov8_uq.data.formats import load_dataset
from yolov8_uq.data.letterbox import Letterbox
from yolov8_uq.ops.boxes import to_xywh

_GENERATED = 400


@dataclass(frozen=True)
class Inputs:
    assets: Path | None
    folder: Path
    """Where copies go: Ultralytics writes beside its data."""

    def weights(self, site: str = "none") -> Path:
        """An Ultralytics checkpoint of YOLOv8n with 80 classes, to run with dropout at `site`."""
        if self.assets:
            return self.assets / "weights" / "yolov8n-coco-w8.pt"
        file = self.folder / f"generated-{site}.pt"
        if not file.exists():
            run_isolated("benchmarks.generated_weights", file, site)
        return file

    def yolo_copy(self, name: str, split: str, count: int | None = None) -> Path:
        """A `data.yaml` with one split, repeated or cut to `count` images. The other has one."""
        root = self.folder / f"{name}-{split}-{count}"
        classes, examples = self._real(name, split) if self.assets else self._generated()
        for part in ("train", "val"):
            (images := root / "images" / part).mkdir(parents=True)
            (labels := root / "labels" / part).mkdir(parents=True)
            for index in range((count or len(examples)) if part == split else 1):
                file, rows = examples[index % len(examples)]
                shutil.copyfile(file, images / f"{index + 1:05}{file.suffix}")
                np.savetxt(labels / f"{index + 1:05}.txt", rows, "%g")
        description = dict(path=str(root), train="images/train", val="images/val", names=classes)
        (file := root / "data.yaml").write_text(json.dumps(description))
        return file

    def _real(self, name: str, split: str) -> tuple[tuple[str, ...], list[tuple[Path, np.ndarray]]]:
        data, examples = load_dataset(self.assets / "data" / name, split), []
        for index, path in enumerate(data.paths):
            objects = data.objects(index)
            boxes = (to_xywh(objects.boxes) / data.sizes[index].tile(2)).clamp(0, 1)
            examples.append((Path(path), torch.column_stack([objects.labels, boxes]).numpy()))
        return data.classes, examples

    def _generated(self) -> tuple[tuple[str, ...], list[tuple[Path, np.ndarray]]]:
        rng, examples = np.random.default_rng(0), []
        for index in range(_GENERATED):
            file, count = self.folder / f"{index}.jpg", rng.geometric(1 / 7)
            Image.fromarray(blotches(640, 480, index)).save(file)
            centres, sides = rng.uniform(0.2, 0.8, (count, 2)), rng.uniform(0.03, 0.4, (count, 2))
            examples.append((file, np.column_stack([rng.integers(0, 80, count), centres, sides])))
        return tuple(map(str, range(80))), examples


def one_of_each_shape(files: Iterable[Path | str]) -> list[Path | str]:
    """Images to warm up on: either side builds its kernels once for each padded shape."""
    return list({Letterbox.fit(Image.open(f).size, 640, False).padded: f for f in files}.values())
