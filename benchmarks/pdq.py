"""PDQ of the reference detections, from the JSON files to the score, on one core.

python -m benchmarks.pdq ASSETS
"""

import json
import sys
import time
from itertools import chain
from pathlib import Path

import numpy as np
import torch

from yolov8_uq.data.formats import load_dataset
from yolov8_uq.data.formats.coco import read_segmentations
from yolov8_uq.metrics.pdq import true_positives
from yolov8_uq.metrics.regions import true_regions


def score_reference_detections(assets: Path, masks: bool) -> tuple[list[float], list[int]]:
    """PDQ, spatial and label quality; and true positives, false positives and false negatives."""
    data = load_dataset(
        assets / "data/coco-mini/annotations/instances_val2017_with_masks.json", "val"
    )
    regions = true_regions(data, read_segmentations(data) if masks else [None] * len(data.truth))
    rvc1 = json.loads((assets / "reference/pdq-detections.json").read_bytes())
    data, found = data.with_classes(rvc1["classes"]), list(chain(*rvc1["detections"]))
    image = np.argsort(data.ids.astype(int)).repeat(list(map(len, rvc1["detections"])))
    boxes, covars, probs = (
        torch.tensor([box[key] for box in found]) for key in ("bbox", "covars", "label_probs")
    )
    gaussians = boxes + torch.tensor([0, 0, 1, 1]), covars.diagonal(0, 2, 3).flatten(1).sqrt()
    _, spatial, label = true_positives(
        *gaussians, probs, torch.from_numpy(image), data.truth, regions, data.sizes
    )
    counts = [len(label), len(found) - len(label), len(data.truth) - len(label)]
    scores = (spatial * label).sqrt().sum() / sum(counts), spatial.mean(), label.mean()
    return list(map(float, scores)), counts


if __name__ == "__main__":
    torch.set_num_threads(1)
    for truth in ("masks", "boxes"):
        start = time.process_time()
        (pdq, *_), _ = score_reference_detections(Path(sys.argv[1]), truth == "masks")
        seconds = time.process_time() - start
        print(f"{truth}: PDQ {pdq:.5f} in {seconds:.2f} s")
