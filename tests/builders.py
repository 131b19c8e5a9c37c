"""Small inputs that many tests need."""

from pathlib import Path

import cv2
import numpy as np
import torch

from yolov8_uq.data.dataset import Dataset, Object, Record
from yolov8_uq.model.detector import Detector
from yolov8_uq.model.spec import ModelSpec
from yolov8_uq.seeding import seeded
from yolov8_uq.structures import Boxes, Samples, Truth
from yolov8_uq.uncertainty.fusion import fuse
from yolov8_uq.uncertainty.rules import FusionConfig


def blotches(width=96, height=64, seed=0):
    """A smooth random RGB image."""
    coarse = np.random.default_rng(seed).integers(0, 256, (9, 9, 3), dtype=np.uint8)
    return cv2.resize(coarse, (width, height), interpolation=cv2.INTER_CUBIC)


@torch.no_grad()
def enliven(network, size=128):
    """Randomise every BatchNorm about the statistics that keep a signal alive through the net."""
    norms = [m for m in network.modules() if isinstance(m, torch.nn.BatchNorm2d)]
    for norm in norms:
        norm.weight.uniform_(0.3, 0.7)
        norm.bias.normal_(0.5, 0.3)
        norm.momentum = 1.0
    pixels = torch.from_numpy(np.stack([blotches(size, size, seed) for seed in range(4)]))
    network.train()(pixels.permute(0, 3, 1, 2) / 255)
    for norm in norms:
        norm.running_mean += 0.1 * norm.running_var.sqrt() * torch.randn_like(norm.running_mean)
        norm.running_var *= torch.empty_like(norm.running_var).uniform_(0.9, 1.3)
        norm.momentum = 0.03
    return network.eval()


@torch.no_grad()
def excite(box_out, class_out):
    """Make a head's last layers give small boxes, some of which score above 0.25."""
    box_out.weight *= 4
    box_out.bias.copy_(-0.6 * torch.arange(16.0).repeat(4))
    class_out.weight *= 5
    class_out.weight -= class_out.weight.mean(1, keepdim=True)
    class_out.bias.fill_(-3.0)


def lively_model(seed=0, classes=("a", "b", "c"), **spec):
    """An untrained detector that nevertheless detects things."""
    with seeded(seed), torch.no_grad():
        model = Detector(ModelSpec(classes, **{"image_size": 96, **spec}))
        for boxes, labels in zip(model.head.boxes, model.head.classes, strict=True):
            excite(boxes.out, labels.out)
        if model.aleatoric:
            model.aleatoric.out.weight.normal_(0, 0.3)
        return enliven(model)


def find_blobs(images):
    """A detector that is not ours: each patch of red or of green is an object."""
    results = []
    for red, green, _ in images.cpu().numpy():
        _, patch, table, _ = cv2.connectedComponentsWithStats(
            (abs(red - green) > 0.2).view(np.uint8)
        )
        large = [index for index in range(1, len(table)) if table[index, 4] > 12]
        x, y, width, height, pixels = table[large].T
        results.append(
            {
                "boxes": np.column_stack([x, y, x + width, y + height]),
                "scores": pixels / (width * height),
                "labels": [int((green - red)[patch == index].mean() > 0) for index in large],
            }
        )
    return results


def make_samples(rows, count):
    """Samples of one image from rows of (sample, box, class probabilities[, edge variances])."""
    probs = torch.tensor([row[2] for row in rows], dtype=torch.float32)
    variance = torch.tensor([row[3] if len(row) > 3 else [1] * 4 for row in rows]).float()
    return Samples(
        image=torch.zeros(len(rows), dtype=torch.long),
        boxes=torch.tensor([row[1] for row in rows], dtype=torch.float32),
        labels=probs.argmax(1),
        scores=probs.amax(1),
        sample=torch.tensor([row[0] for row in rows]),
        class_probs=probs,
        aleatoric_cov=torch.diag_embed(variance),
        dfl_variance=variance,
        anchor_spread=torch.zeros_like(variance),
        anchor_score=probs.amax(1),
        count=count,
    )


def make_truth(boxes, labels=None, image=None, crowd=None):
    boxes = torch.as_tensor(boxes, dtype=torch.float32).reshape(-1, 4)
    zeros = [0] * len(boxes)
    return Truth(
        image=torch.as_tensor(zeros if image is None else image, dtype=torch.long),
        boxes=boxes,
        labels=torch.as_tensor(zeros if labels is None else labels, dtype=torch.long),
        crowd=torch.as_tensor(zeros if crowd is None else crowd).bool(),
        area=(boxes[:, 2:] - boxes[:, :2]).prod(1),
    )


def make_boxes(boxes, scores, labels=None, image=None):
    rows = make_truth(boxes, labels, image)
    return Boxes(rows.image, rows.boxes, rows.labels, torch.as_tensor(scores, dtype=torch.float32))


def assert_same_rows(a, b, **tolerance):
    """Every field agrees: exactly, unless a tolerance is given."""
    torch.testing.assert_close(a.tensors(), b.tensors(), **(tolerance or {"rtol": 0, "atol": 0}))


def make_dataset(truth, images, classes=3, size=(100, 100)):
    """A data set of labels alone; its files do not exist."""
    objects = [[] for _ in range(images)]
    columns = truth.image, truth.boxes, truth.labels, truth.crowd
    for image, box, label, crowd in zip(*(column.tolist() for column in columns), strict=True):
        objects[image].append(Object(*box, label, crowd))
    records = [Record(Path(f"{i}.jpg"), i, size, own) for i, own in enumerate(objects)]
    return Dataset.from_records(Path("labels"), records, list(map(str, range(classes))))


def make_detections(boxes, classes=3, sigma=1.0):
    """Scored `Boxes` as a single pass would report them, with edge errors of `sigma` px."""
    variance = torch.as_tensor(sigma).square().expand_as(boxes.boxes).float()
    samples = Samples(
        **boxes.tensors(),
        sample=boxes.image * 0,
        class_probs=torch.eye(classes)[boxes.labels] * boxes.scores[:, None],
        aleatoric_cov=torch.diag_embed(variance),
        dfl_variance=variance,
        anchor_spread=variance * 0,
        anchor_score=boxes.scores,
        count=1,
    )
    return fuse(samples, FusionConfig(), confidence=0)


def cluttered_scene(seed, images=12, objects=60, detections=400):
    """Truth with crowds, and detections that hit, graze, repeat and miss it, with tied scores."""
    rng = np.random.default_rng(seed)
    corner = rng.integers(0, 8, (objects, 2)) * 5
    boxes = np.hstack([corner, corner + rng.integers(4, 12, (objects, 2)) * 5])
    image, labels = np.sort(rng.integers(1, images - 1, objects)), rng.integers(0, 3, objects)
    truth = make_truth(boxes, labels, image, rng.random(objects) < 0.1)
    pick, stray = rng.integers(0, objects, detections), rng.random(detections) < 0.2
    found = make_boxes(
        boxes[pick] + rng.integers(-2, 3, (detections, 4)) * 2,
        rng.integers(1, 50, detections) / 50,
        labels[pick],
        np.where(stray, rng.integers(0, images - 1, detections), image[pick]),
    )
    return Boxes.merge([found]), truth
