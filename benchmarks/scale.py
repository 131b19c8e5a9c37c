"""Training at the scale of full COCO: start-up time, worker memory, and a very crowded image.

python -m benchmarks.scale
"""

import json
import resource
import subprocess
import sys
import tempfile
import time
from itertools import islice
from pathlib import Path

import numpy as np
import psutil
import torch
from PIL import Image

from yolov8_uq.data.augment import AugmentConfig
from yolov8_uq.data.formats import load_dataset
from yolov8_uq.data.loader import Batch, TrainingBatches, Workers
from yolov8_uq.hardware import World
from yolov8_uq.model.detector import Detector
from yolov8_uq.model.spec import ModelSpec
from yolov8_uq.ops.boxes import from_xywh
from yolov8_uq.structures import Targets
from yolov8_uq.training.config import TrainConfig
from yolov8_uq.training.recipes.base import Recipe
from yolov8_uq.training.step import Learner

IMAGES, BOXES = 118_000, 860_000
CLASSES = tuple(map(str, range(80)))


def write_data(root: Path) -> None:
    """One small picture under many names, labelled as YOLO text and as COCO JSON with polygons."""
    for folder in ("images/train", "labels/train", "annotations"):
        (root / folder).mkdir(parents=True)
    Image.new("RGB", (64, 48)).save(root / "picture.jpg")
    for index, count in enumerate(np.bincount(np.arange(BOXES) % IMAGES)):
        (root / f"images/train/{index}.jpg").symlink_to(root / "picture.jpg")
        (root / f"labels/train/{index}.txt").write_text(
            "".join(f"{label} 0.512345 0.498765 0.212345 0.312345\n" for label in range(count))
        )
    (root / "data.yaml").write_text(json.dumps({"train": "images/train", "names": CLASSES}))
    images = [dict(id=i, file_name=f"{i}.jpg", width=64, height=48) for i in range(IMAGES)]
    categories = [dict(id=i, name=name) for i, name in enumerate(CLASSES)]
    rest = json.dumps(
        dict(
            bbox=[9.5, 8.25, 20.5, 21.75],
            area=301.5,
            iscrowd=0,
            segmentation=[[123.45] * 50],
        )
    )
    annotations = ",".join(
        f'{{"id":{i},"image_id":{i % IMAGES},"category_id":{i // IMAGES},{rest[1:]}'
        for i in range(BOXES)
    )
    head = json.dumps(dict(images=images, categories=categories))
    (root / "annotations/instances_train.json").write_text(
        f'{head[:-1]},"annotations":[{annotations}]}}'
    )


def start_up(path: Path) -> TrainingBatches:
    start = time.process_time()
    dataset = load_dataset(path, "train")
    dataset.fingerprint()
    print(f"{path.name}: {len(dataset.truth)} boxes ready in {time.process_time() - start:.1f} s")
    return TrainingBatches(dataset, AugmentConfig(), 64, 64, epochs=100, seed=0)


def worker_memory(batches: TrainingBatches) -> None:
    stream = iter(Workers(batches, ((step, 0) for step in range(601)), count=1))
    for steps in (100, 250, 250):
        sum(1 for _ in islice(stream, steps))
        private = max(child.memory_full_info().uss for child in psutil.Process().children())
        print(f"worker's private memory after {steps * 64} more images: {private / 1e6:.0f} MB")


def step_memory(crowd: int) -> None:
    """Peak memory of steps on 16 images of 640 px, the first of which has `crowd` more boxes."""
    image = torch.cat([torch.zeros(crowd), torch.arange(16).repeat_interleave(12)]).long()
    boxes = from_xywh(torch.rand(len(image), 4) * 400 + torch.tensor([120, 120, 8, 8])).clamp(
        0, 640
    )
    batch = Batch(
        torch.randint(256, (16, 640, 640, 3), dtype=torch.uint8), Targets(image, boxes, image)
    )
    model, config = Detector(ModelSpec(CLASSES)), TrainConfig(Path(), Path())
    learner = Learner(model, Recipe(), config, World(torch.device("cpu")), 1)
    for _ in range(2):
        learner.step([batch])
    peak_kb = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    print(f"peak with {crowd} more boxes: {peak_kb / 1e3:.0f} MB")


def main() -> None:
    for crowd in ("0", "2000"):
        subprocess.run([sys.executable, "-m", "benchmarks.scale", crowd], check=True)
    with tempfile.TemporaryDirectory() as folder:
        write_data(root := Path(folder))
        start_up(root / "annotations/instances_train.json")
        worker_memory(start_up(root / "data.yaml"))


if __name__ == "__main__":
    step_memory(int(sys.argv[1])) if sys.argv[1:] else main()
