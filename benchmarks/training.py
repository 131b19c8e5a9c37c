"""Images per second of whole training epochs, loading included, beside Ultralytics.

python -m benchmarks.training [--device cuda] [--data bccd]
"""

import json
import statistics
import sys
import tempfile
import time
from pathlib import Path

import pandas as pd

from benchmarks.inputs import Inputs
from benchmarks.isolation import import_ultralytics, run_isolated
from benchmarks.timing import Table, command_line, precisions
from yolov8_uq.data.augment import AugmentConfig
from yolov8_uq.data.formats import load_dataset
from yolov8_uq.hardware import Precision
from yolov8_uq.training.config import TrainConfig
from yolov8_uq.training.loop import train

WORK = {"bccd": (320, 5), "coco-mini": (640, 2)}
"""Image size and epochs. The first epoch warms up and is not counted."""
BATCH = 16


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
    parser = command_line(__doc__)
    parser.add_argument("--data", nargs="+", choices=WORK, default=WORK)
    arguments = parser.parse_args()
    table = Table("Data", "Our precision", "Ultralytics, images/s", "Ours", "Ratio")
    for name in arguments.data if arguments.assets else ["coco-mini"]:
        work = (*WORK[name], arguments.device)
        with tempfile.TemporaryDirectory() as folder:
            inputs = Inputs(arguments.assets, Path(folder))
            data = inputs.yolo_copy(name, "train")
            printed = run_isolated("benchmarks.training", "--peer", data, *work)
            theirs = statistics.median(json.loads(printed.splitlines()[-1])[1:])
            for precision in precisions(arguments.device):
                ours = our_rate(data, *work, precision)
                title = f"{name if arguments.assets else 'generated'} at {work[0]} px"
                table.add(title, precision, theirs, ours, ours / theirs)


if __name__ == "__main__":
    peer(*sys.argv[2:]) if sys.argv[1:2] == ["--peer"] else main()
