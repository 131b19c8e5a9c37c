"""Images per second of whole training epochs, loading included, beside Ultralytics.

python -m benchmarks.training ASSETS [--device cuda] [--data bccd]
"""

import argparse
import json
import shutil
import statistics
import sys
import tempfile
import time
from pathlib import Path

import pandas as pd
import torch

from benchmarks.isolation import import_ultralytics, run_isolated
from yolov8_uq.boxes import to_xywh
from yolov8_uq.data.augment import AugmentConfig
from yolov8_uq.data.formats import load_dataset
from yolov8_uq.hardware import Precision
from yolov8_uq.training.config import TrainConfig
from yolov8_uq.training.loop import train

WORK = {"bccd": (320, 5), "coco-mini": (640, 2)}
"""Image size and epochs. The first epoch warms up and is not counted."""
BATCH = 16


def copy_as_yolo(source: Path, folder: Path) -> Path:
    """The training split where Ultralytics may write beside it, with one image to validate on."""
    data = load_dataset(source, "train")
    for split, indices in (("train", range(len(data))), ("val", [0])):
        (images := folder / "images" / split).mkdir(parents=True)
        (labels := folder / "labels" / split).mkdir(parents=True)
        for index in indices:
            shutil.copyfile(data.paths[index], images / Path(data.paths[index]).name)
            objects = data.objects(index)
            boxes = (to_xywh(objects.boxes) / data.sizes[index].tile(2)).clamp(0, 1)
            rows = torch.column_stack([objects.labels, boxes]).tolist()
            text = "".join(" ".join(f"{value:g}" for value in row) + "\n" for row in rows)
            (labels / f"{data.name(index)}.txt").write_text(text)
    description = dict(path=str(folder), train="images/train", val="images/val", names=data.classes)
    (file := folder / "data.yaml").write_text(json.dumps(description))
    return file


def peer(data: str, size: str, epochs: str, device: str) -> None:
    """Prints Ultralytics' rate in each epoch. Runs isolated."""
    model, start, rates = import_ultralytics().YOLO("yolov8n.yaml"), [], []
    model.add_callback("on_train_epoch_start", lambda _: start.append(time.perf_counter()))
    model.add_callback(
        "on_train_epoch_end",
        lambda trainer: rates.append(
            len(trainer.train_loader.dataset) / (time.perf_counter() - start[-1])
        ),
    )
    recipe = dict(
        optimizer="AdamW", lr0=0.002, momentum=0.9, warmup_bias_lr=0, nbs=BATCH, close_mosaic=0
    )
    model.train(
        data=data,
        imgsz=int(size),
        epochs=int(epochs),
        batch=BATCH,
        device=device,
        val=False,
        plots=False,
        project=str(Path.cwd()),
        **recipe,
    )
    print(json.dumps(rates))


def our_rate(data: Path, size: int, epochs: int, device: str, precision: Precision) -> float:
    out = data.parent / precision
    recipe = dict(batch_size=BATCH, val_split=None, augment=AugmentConfig(mosaic_off_epochs=0))
    train(
        TrainConfig(
            data, out, epochs=epochs, image_size=size, device=device, precision=precision, **recipe
        )
    )
    images = len(load_dataset(data, "train"))
    counted = images / (-(-images // BATCH) * BATCH)  # not the images that fill our last batch
    return counted * pd.read_csv(out / "history.csv").images_per_second[1:].median()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("assets", type=Path)
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--data", nargs="+", choices=WORK, default=WORK)
    arguments = parser.parse_args()
    print(f"torch {torch.__version__}, {torch.get_num_threads()} threads, {arguments.device}")
    print("| Data | Precision | Ultralytics, images/s | Ours | Ratio |\n|---|---|---|---|---|")
    for name in arguments.data:
        work = (*WORK[name], arguments.device)
        with tempfile.TemporaryDirectory() as folder:
            data = copy_as_yolo(arguments.assets / "data" / name, Path(folder))
            printed = run_isolated("benchmarks.training", "--peer", data, *work)
            theirs = statistics.median(json.loads(printed.splitlines()[-1])[1:])
            for precision in ("auto", "float32"):
                ours = our_rate(data, *work, precision)
                print(f"| {name} | {precision} | {theirs:.1f} | {ours:.1f} | {ours / theirs:.2f} |")


if __name__ == "__main__":
    peer(*sys.argv[2:]) if sys.argv[1:2] == ["--peer"] else main()
