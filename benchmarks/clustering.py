"""Clustering: its worst cases, and 5,000 images beside a union-find in Python and SciPy.

python -m benchmarks.clustering [--device cuda]

The peers' time is a sum over images, so the slower one is timed on every 50th, by size.
"""

from functools import partial
from typing import NamedTuple

import numpy as np
import torch
from scipy import sparse
from torch import Tensor

from benchmarks.timing import Table, command_line, peak_megabytes, seconds
from yolov8_uq import cluster_boxes
from yolov8_uq.ops.boxes import edge_sides, from_xywh
from yolov8_uq.structures import Samples
from yolov8_uq.uncertainty.fusion import fuse
from yolov8_uq.uncertainty.rules import FusionConfig

IMAGES, SAMPLES, THRESHOLD = 5000, 20, 0.5
WORST = 50_000
_EVERY = 50


class Scene(NamedTuple):
    """Objects, and the boxes that a sampler gives for them, both in the order of the images."""

    truth: Tensor  # [objects, 4]
    truth_image: Tensor
    boxes: Tensor  # [N, 4]
    image: Tensor
    sample: Tensor
    object: Tensor


def sampled_boxes(objects: np.ndarray, seed: int = 0) -> Scene:
    """For so many objects in each image of 640 x 480 px.

    Sides are spread as COCO's are, a sample misses a tenth of the objects, and edges are off by
    1 to 8% of the side.
    """
    rng, total = np.random.default_rng(seed), objects.sum()
    sides = np.exp(rng.normal(4.2, 0.9, (total, 1)) + rng.normal(0, 0.35, (total, 2))).clip(6, 470)
    corner = rng.uniform(0, [640, 480] - sides)
    truth, image = np.hstack([corner, corner + sides]), np.repeat(np.arange(len(objects)), objects)
    noise = np.tile(sides, 2) * rng.uniform(0.01, 0.08, (total, 1))
    sample, own = np.nonzero(rng.random((SAMPLES, total)) < 0.9)
    order = image[own].argsort(kind="stable")
    sample, own = sample[order], own[order]
    boxes = truth[own] + noise[own] * rng.normal(size=(len(own), 4))
    columns = truth.astype(np.float32), image, boxes.astype(np.float32), image[own], sample, own
    return Scene(*map(torch.from_numpy, columns))


def long_tailed(images: int) -> np.ndarray:
    """Objects in each image, such that 20 samples give about 140 boxes."""
    return np.random.default_rng(0).geometric(1 / 7.8, images)


def worst_cases(count: int) -> dict[str, Tensor]:
    """Shapes of `count` boxes in one image, each hard for some way of finding pairs."""
    generator = torch.Generator().manual_seed(0)
    place, size = torch.rand(2, count, 2, generator=generator)
    step = 2.0 * torch.randperm(count, generator=generator)[:, None]
    odd, square = step % 4 > 0, torch.full((count, 2), 10.0)
    across, down = step * torch.tensor([1, 0]), step * torch.tensor([0, 1])
    centres_and_sides = {
        "Heap of varied sizes": (640 * place, 10 + 300 * size),
        "Nested, about one centre": (20 * place, 10 + 600 * size),
        "Two heaps, one inside the other": (50 * place, 100 + 100 * odd + 20 * size),
        "Horizontal chain": (across / 2, square),
        "Vertical chain": (down / 2 + place / 2, square),
        "Diagonal chain": ((across + down) / 4, square),
        "Two chains that cross": ((across - count * torch.eye(2)[0]).where(odd, down) / 2, square),
    }
    return {name: from_xywh(torch.cat(parts, dim=1)) for name, parts in centres_and_sides.items()}


def weak_boxes(count: int, places: int = 2000) -> Samples:
    """One image at confidence 0: each of `count` samples has a weak box at every place."""
    generator = torch.Generator().manual_seed(0)
    place, size = torch.rand(2, places, 2, generator=generator)
    boxes = from_xywh(torch.cat([640 * place, 20 + 200 * size], dim=1)).repeat(count, 1)
    boxes += edge_sides(boxes) * torch.randn(boxes.shape, generator=generator) / 25
    row, scores = torch.arange(len(boxes)), torch.rand(len(boxes), generator=generator) / 100
    return Samples(
        image=row * 0,
        boxes=boxes,
        labels=row % places % 3,
        scores=scores,
        sample=row // places,
        count=count,
    )


def python_union_find(boxes: list[list[float]]) -> list[int]:
    """The thesis's algorithm (4.3), with path halving and an early exit for disjoint boxes."""
    parent = list(range(len(boxes)))

    def find(i: int) -> int:
        while parent[i] != i:
            parent[i] = parent[parent[i]]
            i = parent[i]
        return i

    for i, (ax1, ay1, ax2, ay2) in enumerate(boxes):
        area = (ax2 - ax1) * (ay2 - ay1)
        for j in range(i):
            bx1, by1, bx2, by2 = boxes[j]
            width, height = min(ax2, bx2) - max(ax1, bx1), min(ay2, by2) - max(ay1, by1)
            if width > 0 and height > 0:
                shared = width * height
                if shared >= THRESHOLD * (area + (bx2 - bx1) * (by2 - by1) - shared):
                    parent[find(i)] = find(j)
    return [find(i) for i in range(len(boxes))]


def scipy_components(boxes: Tensor) -> np.ndarray:
    from torchvision.ops import box_iou

    linked = (box_iou(boxes, boxes) >= THRESHOLD).cpu().numpy()
    return sparse.csgraph.connected_components(sparse.csr_array(linked), directed=False)[1]


def compare(name: str, objects: np.ndarray, device: str, table: Table) -> None:
    scene = sampled_boxes(objects)
    boxes, image = scene.boxes.to(device), scene.image.to(device)
    by_image = boxes.split(image.bincount().tolist())
    some = [own.tolist() for own in sorted(by_image, key=len)[_EVERY // 2 :: _EVERY]]
    work = partial(cluster_boxes, boxes, image, THRESHOLD)
    clusters, expected = int(work().max()) + 1, []
    scipy_components(by_image[0])

    ours = seconds(work, repeats=5)
    python = _EVERY * seconds(lambda: list(map(python_union_find, some)))
    scipy = seconds(lambda: expected.extend(map(scipy_components, by_image)))
    assert clusters == sum(ids.max(initial=-1) + 1 for ids in expected)
    title = f"{len(boxes) / IMAGES:.0f} {name}"
    table.add(title, 1000 * ours, 1000 * python, python / ours, 1000 * scipy, scipy / ours)


def time_worst_cases(device: str) -> None:
    table = Table(f"{WORST:,} boxes in one image", "Clusters", "Seconds")
    for name, boxes in worst_cases(WORST).items():
        work = partial(cluster_boxes, boxes.to(device), torch.zeros(WORST, device=device).long())
        table.add(name, int(work().max()) + 1, seconds(work))
    print(f"\nPeak memory of the whole process so far: {peak_megabytes():,} MB\n")
    table = Table("Samples at confidence 0", "Boxes", "Seconds to fuse", "For each box, µs")
    for count in (10, 20, 100, 200):
        samples = weak_boxes(count).to(device)
        time = seconds(partial(fuse, samples, FusionConfig(), 0))
        table.add(count, len(samples), time, 1e6 * time / len(samples))


def main() -> None:
    device = command_line(__doc__).parse_args().device
    time_worst_cases(device)  # First, for the peak to be theirs.
    print()
    table = Table("Boxes an image", "Ours, ms", "Python", "Ratio", "`box_iou` and SciPy", "Ratio")
    compare("on average, long-tailed", long_tailed(IMAGES), device, table)
    compare("each", np.full(IMAGES, 22), device, table)


if __name__ == "__main__":
    main()
