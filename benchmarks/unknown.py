"""Which measure tells a box on an unknown object from a correct box: BCCD without its white cells.

python -m benchmarks.unknown BCCD OUT

The white cells are painted over in the images for training and calibration. If they were only left
unlabelled, the detector would learn them as background, and they would not be unknown.
"""

import sys
from pathlib import Path

import numpy as np
import yaml
from PIL import Image

from yolov8_uq.commands.main import main as run
from yolov8_uq.data.formats import load_dataset
from yolov8_uq.ops.boxes import to_xywh
from yolov8_uq.study.config import StudyConfig, StudyMethod
from yolov8_uq.study.evaluate import evaluate
from yolov8_uq.uncertainty.samplers.tta import TTAConfig

WITHHELD = "WBC"


def write_without(bccd: Path, out: Path, split: str) -> None:
    data = load_dataset(bccd, split)
    known = [name for name in data.classes if name != WITHHELD]
    (folder := out / split).mkdir(parents=True, exist_ok=True)
    for index in range(len(data)):
        pixels, objects, lines = data.image(index).copy(), data.objects(index), []
        colour, size = np.median(pixels, axis=(0, 1)), data.sizes[index].tile(2)
        for box, label in zip(objects.boxes, objects.labels.tolist(), strict=True):
            if (name := data.classes[label]) == WITHHELD:
                x1, y1, x2, y2 = box.int().tolist()
                pixels[y1:y2, x1:x2] = colour
            else:
                lines.append(
                    " ".join(map(str, [known.index(name), *(to_xywh(box) / size).tolist()]))
                )
        Image.fromarray(pixels).save(folder / f"{index}.bmp")
        (folder / f"{index}.txt").write_text("\n".join(lines))
    (out / "data.yaml").write_text(yaml.dump({"train": "train", "test": "test", "names": known}))


def main(bccd: Path, out: Path) -> None:
    data, members, calibration = out / "data", out / "members", out / "calibration.json"
    for split in ("train", "test"):
        write_without(bccd, data, split)
    recipe = "--config configs/bccd/train.yaml --epochs 30 --image_size 256 --val_split null"
    run(f"train {recipe} --members 3 --data {data} --out {members}".split())
    first = members / "member_0"
    run(f"calibrate --weights {first} --data {data} --split test --out {calibration}".split())
    methods = {
        "calibrated": StudyMethod(weights=first, calibration=calibration),
        "tta": StudyMethod(weights=first, tta=TTAConfig(flip=True, scales=(0.8, 1, 1.25))),
        "ensemble": StudyMethod(weights=members),
    }
    study = StudyConfig(data=bccd, out=out / "study", methods=methods, unknown_classes=WITHHELD)
    results = evaluate(study).query("metric.str.startswith('unknown') or metric == 'map'")
    print(results.drop(columns=["corruption", "severity"]).round(2).to_string(index=False))


if __name__ == "__main__":
    main(*map(Path, sys.argv[1:]))
