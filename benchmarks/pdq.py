"""PDQ of the reference detections, from the JSON files to the score, on one core.

python -m benchmarks.pdq ASSETS
"""

import json
import sys
import time
from pathlib import Path

import numpy as np
import torch

from yolov8_uq.data.formats import load_dataset
from yolov8_uq.data.formats.coco import read_segmentations
from yolov8_uq.metrics.pdq import Tally, tally_image
from yolov8_uq.metrics.regions import true_regions


def score_reference_detections(assets: Path, masks: bool) -> Tally:
    data = load_dataset(
        assets / "data/coco-mini/annotations/instances_val2017_with_masks.json", "val"
    )
    regions = true_regions(data, read_segmentations(data) if masks else [None] * len(data.truth))
    rvc1 = json.loads((assets / "reference/pdq-detections.json").read_bytes())
    data, tallies = data.with_classes(rvc1["classes"]), []
    for image, found in zip(np.argsort(data.ids.astype(int)), rvc1["detections"], strict=True):
        boxes = np.reshape([box["bbox"] for box in found], (-1, 4)) + [0, 0, 1, 1]
        variances = np.reshape([np.diagonal(box["covars"], 0, 1, 2) for box in found], (-1, 4))
        probs = np.reshape([box["label_probs"] for box in found], (-1, len(data.classes)))
        own = regions[data.starts[image] : data.starts[image + 1]]
        label_quality = probs[:, data.objects(image).labels.numpy()]
        tallies.append(tally_image(boxes, variances**0.5, label_quality, own, data.size(image)))
    return Tally(*map(sum, zip(*tallies, strict=True)))


if __name__ == "__main__":
    torch.set_num_threads(1)
    for truth in ("masks", "boxes"):
        start = time.process_time()
        total = score_reference_detections(Path(sys.argv[1]), truth == "masks")
        seconds = time.process_time() - start
        print(f"{truth}: PDQ {total.quality / sum(total[3:]):.5f} in {seconds:.2f} s")
