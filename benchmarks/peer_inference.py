"""The same work as ours, done with Ultralytics. Runs isolated, and prints its seconds.

Each image is decoded once, and no work is timed before it has been done once.
"""

import json
import sys
from collections import defaultdict
from collections.abc import Callable
from pathlib import Path

import cv2
import numpy as np
import torch

from benchmarks.clustering import python_union_find
from benchmarks.inputs import one_of_each_shape
from benchmarks.isolation import import_ultralytics
from benchmarks.timing import seconds

SAMPLES, P = 20, 0.3
Work = Callable[[np.ndarray], object]


def thesis(weights: str, device: str, site: str) -> Work:
    """Whole predictions with `nn.Dropout` switched on, then a union-find in Python."""
    model = _with_dropout(weights, device, site)
    return lambda image: _fuse([model(image, device=device)[0].boxes.data for _ in range(SAMPLES)])


def cached_trunk(weights: str, device: str, site: str) -> Work:
    """Only the head and NMS are repeated, as in Stochastic-YOLO."""
    model, features = _with_dropout(weights, device, site), []
    head = model.predictor.model.model.model[-1]
    head.register_forward_pre_hook(lambda _, inputs: features.append(list(inputs[0])))

    @torch.inference_mode()
    def work(image: np.ndarray) -> object:
        features.clear()
        batch = model.predictor.preprocess([image])
        outputs = [model.predictor.inference(batch)]
        outputs += [head(features[0]) for _ in range(SAMPLES - 1)]
        results = [model.predictor.postprocess(output, batch, [image]) for output in outputs]
        return _fuse([result[0].boxes.data for result in results])

    return work


def ensemble(weights: str, device: str) -> Work:
    from ensemble_boxes import weighted_boxes_fusion

    members = [import_ultralytics().YOLO(weights) for _ in range(SAMPLES)]

    def work(image: np.ndarray) -> object:
        found = [member(image, device=device)[0].boxes for member in members]
        columns = ([getattr(f, name).tolist() for f in found] for name in ("xyxyn", "conf", "cls"))
        return weighted_boxes_fusion(*columns)

    return work


def files_to_map(weights: str, device: str, data: str) -> float:
    """`val`, then pycocotools on the detections that it saves."""
    from pycocotools.coco import COCO
    from pycocotools.cocoeval import COCOeval

    yolo = import_ultralytics().YOLO
    settings = dict(data=data, device=device, batch=4 if device == "cpu" else 32, plots=False)

    def work() -> None:
        folder = yolo(weights).val(save_json=True, project=str(Path.cwd()), **settings).save_dir
        truth = COCO(Path(data).with_name("truth.json"))
        scores = COCOeval(truth, truth.loadRes(str(folder / "predictions.json")), "bbox")
        scores.evaluate()
        scores.accumulate()
        scores.summarize()

    yolo(weights).val(split="train", **settings)  # of one image
    return seconds(work)


def _with_dropout(weights: str, device: str, site: str) -> torch.nn.Module:
    model = import_ultralytics().YOLO(weights)
    model(np.zeros((64, 64, 3), np.uint8), device=device)  # Builds the predictor's fused network.
    add_dropout(model.predictor.model.model.model, site)
    return model


def add_dropout(layers: torch.nn.Sequential, site: str) -> None:
    convolution = import_ultralytics().nn.modules.Conv
    parts = {
        "none": [],
        "backbone": layers[:10],
        "neck": [layers[index].cv2 for index in (15, 18, 21)],
        "head": [layers[-1]],
    }
    for block in [module for part in parts[site] for module in part.modules()]:
        if isinstance(block, convolution):
            block.act = torch.nn.Sequential(block.act, torch.nn.Dropout(P))


def _fuse(samples: list[torch.Tensor]) -> list[tuple[np.ndarray, np.ndarray]]:
    rows, clusters = torch.cat(samples).cpu().numpy(), defaultdict(list)
    for row, root in enumerate(python_union_find(rows[:, :4].tolist())):
        clusters[root].append(row)
    agreed = [rows[own] for own in clusters.values() if len(own) >= SAMPLES / 2]
    return [(own.mean(0), own.var(0)) for own in agreed]


def main(name: str, arguments: str, *files: str) -> float:
    if not files:
        return files_to_map(*json.loads(arguments))
    makers = {maker.__name__: maker for maker in (thesis, cached_trunk, ensemble)}
    work = makers[name](*json.loads(arguments))
    for file in one_of_each_shape(files):
        work(cv2.imread(file))
    return seconds(lambda: [work(cv2.imread(file)) for file in files])


if __name__ == "__main__":
    print(main(*sys.argv[1:]))
