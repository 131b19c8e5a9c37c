"""Weights that find as much in generated images as trained ones do in photos. Runs isolated."""

import copy
import math
import sys

import torch

from benchmarks.isolation import import_ultralytics
from benchmarks.peer_inference import add_dropout
from tests.builders import blotches, enliven, excite
from yolov8_uq.data.letterbox import network_input

_CONFIDENT_ANCHORS = 60  # about what the COCO weights have in a photo


@torch.no_grad()
def main(file: str, site: str) -> None:
    """Dropout inflates an untrained network's scores, so they are set with it in place."""
    torch.manual_seed(0)
    network = import_ultralytics().nn.tasks.DetectionModel("yolov8n.yaml", verbose=False)
    head = network.model[-1]
    for boxes, classes in zip(head.cv2, head.cv3, strict=True):
        excite(boxes[-1], classes[-1])
        classes[-1].weight *= 4  # so that few anchors pass even mAP's threshold
    sampled = copy.deepcopy(enliven(network, 640))
    add_dropout(sampled.model, site)
    images = network_input(torch.from_numpy(blotches(640, 480))[None])
    logits = sampled(images)[1]["scores"].amax(1)
    for classes in head.cv3:
        classes[-1].bias -= logits.topk(_CONFIDENT_ANCHORS).values.min() + math.log(3)
    torch.save({"model": network.half(), "train_args": {"imgsz": 640}}, file)


if __name__ == "__main__":
    main(*sys.argv[1:])
