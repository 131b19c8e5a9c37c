"""Asks the real Ultralytics, in its own process, and saves its answers for the parity tests.

Usage: oracle.py FOLDER random, or oracle.py FOLDER CHECKPOINT IMAGE...
"""

import copy
import sys
from pathlib import Path

import dill
import numpy as np
import torch
from PIL import Image

from benchmarks.isolation import import_ultralytics
from tests.builders import blotches, enliven, excite

HEIGHT, WIDTH = 128, 160
CASES = ("ordinary", "empty", "one_empty", "tiny", "crowded")


def targets(case):
    """Image indices, labels and xyxy boxes for a batch of two."""
    rng = np.random.default_rng(CASES.index(case))
    count = {"ordinary": 8, "empty": 0, "one_empty": 3, "tiny": 24, "crowded": 160}[case]
    sides = rng.uniform(*((1, 12) if case == "tiny" else (12, 90)), (count, 2))
    corner = rng.uniform(0, 1, (count, 2)) * ([WIDTH, HEIGHT] - sides)
    boxes = np.hstack([corner, corner + sides])
    image = np.ones(count, int) if case == "one_empty" else np.sort(rng.integers(0, 2, count))
    return (
        torch.tensor(image),
        torch.tensor(rng.integers(0, 80, count)),
        torch.tensor(boxes).float(),
    )


def training_answers(ultralytics, network, images, case):
    network = copy.deepcopy(network).train().requires_grad_()
    network.args = ultralytics.cfg.get_cfg()
    criterion = network.init_criterion()
    assigned = []
    criterion.assigner.register_forward_hook(lambda _, __, result: assigned.extend(result))
    image, labels, boxes = targets(case)
    xywh = ultralytics.utils.ops.xyxy2xywh(boxes) / torch.tensor([WIDTH, HEIGHT] * 2)
    output = network(images)
    losses, _ = criterion(output, {"batch_idx": image, "cls": labels, "bboxes": xywh})
    losses = losses / len(images)
    raw = output["boxes"], output["scores"]
    by_term = [torch.autograd.grad(loss, raw, retain_graph=True) for loss in losses]
    losses.sum().backward()
    small = {n: p.grad for n, p in network.named_parameters() if p.numel() < 5e4 and "dfl" not in n}
    return {
        "losses": losses.detach(),
        "output_gradients": by_term,
        "weight_gradients": small,
        "boxes": assigned[1],
        "scores": assigned[2],
        "positive": assigned[3],
    }


def answers(ultralytics, checkpoint, files):
    network = ultralytics.YOLO(checkpoint).model.eval()
    pixels = torch.from_numpy(np.stack([blotches(WIDTH, HEIGHT, seed) for seed in (7, 8)]))
    images = pixels.permute(0, 3, 1, 2).contiguous() / 255
    with torch.no_grad():
        decoded, raw = network(images)
    predictor = ultralytics.YOLO(checkpoint)
    return {
        "checkpoint": str(checkpoint),
        "parameters": sum(p.numel() for p in network.parameters()),
        "images": images,
        "decoded": decoded,
        "box_logits": raw["boxes"],
        "class_logits": raw["scores"],
        "training": {case: training_answers(ultralytics, network, images, case) for case in CASES},
        "files": {str(f): predictor(str(f), device="cpu")[0].boxes.data for f in files},
    }


def random_checkpoint(ultralytics, size, file):
    torch.manual_seed(0)
    network = ultralytics.nn.tasks.DetectionModel(f"yolov8{size}.yaml", verbose=False)
    for boxes, classes in zip(network.model[-1].cv2, network.model[-1].cv3, strict=True):
        excite(boxes[-1], classes[-1])
        classes[-1].bias.data -= 1
    torch.save({"model": enliven(network).half(), "train_args": {"imgsz": 160}}, file)
    return file


def other_checkpoints(ultralytics, folder):
    """Files that users also bring: to be read, or to be refused with the reason."""
    tasks = ultralytics.nn.tasks
    for name in ("yolo11n", "yolov5n", "yolov8n-p2", "yolov8n-p6"):
        network = tasks.DetectionModel(f"{name}.yaml", verbose=False)
        torch.save({"model": network}, folder / f"{name}.pt")
    network = tasks.SegmentationModel("yolov8n-seg.yaml", verbose=False)
    network.model[-1].detect = ultralytics.nn.modules.Detect.forward  # as version 8.0 had it
    torch.save({"model": network}, folder / "yolov8n-seg.pt")
    network = tasks.DetectionModel("yolov8n.yaml", ch=1, verbose=False)
    torch.save({"model": network}, folder / "grey.pt")

    network = enliven(tasks.DetectionModel("yolov8n.yaml", nc=130, verbose=False))
    network.model[9].cv1.act = torch.nn.Identity()
    network.args = ultralytics.cfg.get_cfg()
    network.criterion = network.init_criterion()
    metrics = {"fitness": np.float64(0.5), "curve": np.ones(3)}
    unfinished = {"model": None, "ema": network, "epoch": 3, "train_metrics": metrics}
    unfinished["train_args"] = {"data": folder}
    torch.save(unfinished, folder / "unfinished.pt")
    torch.save(unfinished, folder / "dill.pt", pickle_module=dill)
    images = torch.rand(1, 3, 64, 64)
    torch.save((images, network(images)[1]["scores"].detach()), folder / "unfinished.answers")
    torch.save({"model": network.fuse(verbose=False)}, folder / "fused.pt")


def main(folder, checkpoint, *files):
    ultralytics, folder = import_ultralytics(), Path(folder)
    if checkpoint != "random":
        torch.save(answers(ultralytics, checkpoint, files), folder / "coco.answers")
        return
    shapes = {"wide.jpg": (333, 190), "tall.png": (75, 131), "exact.png": (160, 160)}
    for seed, (name, shape) in enumerate(shapes.items()):
        Image.fromarray(blotches(*shape, seed)).save(folder / name)
    for size in "nsmlx":
        checkpoint = random_checkpoint(ultralytics, size, folder / f"{size}.pt")
        found = answers(ultralytics, checkpoint, [folder / name for name in shapes])
        torch.save(found, folder / f"{size}.answers")
    other_checkpoints(ultralytics, folder)


if __name__ == "__main__":
    main(*sys.argv[1:])
