"""Generated scenes whose uncertainty is known, to test a method with.

Red discs and green squares are the two classes. Beside plain ones there are three kinds of object:

    blurred     soft edges, and each labelled edge off by a Gaussian of known sigma
    ambiguous   half disc and half square, labelled by the toss of a coin
    unseen      striped stars, never in the training images
"""

import json
from pathlib import Path
from typing import Any, Literal, NamedTuple

import cv2
import numpy as np
from PIL import Image

from yolov8_uq.data.images import Pixels
from yolov8_uq.files import atomic_write, write_text
from yolov8_uq.seeding import derive_seed

SIZE = 96
CLASSES = ("disc", "square")
UNSEEN = "star"
SIGMAS_PX = (1.0, 2.0, 3.0)
KINDS = {"plain": 0.35, "blurred": 0.5, "ambiguous": 0.15, "unseen": 0.2}
"""How often each occurs, relative to the others."""

_COLOURS = np.array([[230, 60, 110], [70, 200, 90]])
_CELL = SIZE // 2


class SceneObject(NamedTuple):
    image: int
    kind: str
    box: tuple[float, ...]
    """Where the object really is."""
    sigma_px: float
    label: int
    labelled_box: tuple[float, ...]


def write_scenes(
    root: Path,
    split: str,
    count: int,
    seed: int = 0,
    stars: Literal["absent", "unlabelled", "labelled"] = "unlabelled",
) -> list[SceneObject]:
    """Add a split to a COCO data set at `root`, and return what is really in its images."""
    classes = (*CLASSES, UNSEEN) if stars == "labelled" else CLASSES
    images, objects = [], []
    for index in range(count):
        rng = np.random.default_rng(derive_seed(seed, split, index))
        pixels, drawn = draw_scene(index, rng, with_unseen=split != "train" and stars != "absent")
        name = f"{split}{index:04}.bmp"
        with atomic_write(root / "images" / split / name) as file:
            Image.fromarray(pixels).save(file, "BMP")
        images.append(dict(id=index, file_name=name, width=SIZE, height=SIZE))
        objects += drawn
    document = {
        "images": images,
        "categories": [{"id": id, "name": name} for id, name in enumerate(classes)],
        "annotations": [
            _annotation(id, o) for id, o in enumerate(objects) if o.label < len(classes)
        ],
    }
    write_text(root / "annotations" / f"instances_{split}.json", json.dumps(document))
    return objects


def draw_scene(
    index: int, rng: np.random.Generator, with_unseen: bool
) -> tuple[Pixels, list[SceneObject]]:
    """Two to four objects, each in a quarter of its own, on a softly shaded background."""
    kinds = [kind for kind in KINDS if with_unseen or kind != "unseen"]
    frequencies = np.array([KINDS[kind] for kind in kinds])
    shading = rng.uniform(25, 70, (3, 3, 1)) + rng.uniform(-8, 8, (3, 3, 3))
    canvas, objects = cv2.resize(shading, (SIZE, SIZE), interpolation=cv2.INTER_CUBIC), []
    for cell in rng.permutation(4)[: rng.integers(2, 5)]:
        kind = str(rng.choice(kinds, p=frequencies / frequencies.sum()))
        sides = rng.uniform(24, 36) * rng.uniform(0.9, 1.1, 2)
        corner = np.array(divmod(cell, 2)) * _CELL + rng.uniform(4, _CELL - 4 - sides)
        box = np.concatenate([corner, corner + sides])
        label, sigma = int(rng.integers(2)), float(rng.choice(SIGMAS_PX)) * (kind == "blurred")
        cover, colour = _appearance(kind, box, label, rng)
        if sigma:
            cover = cv2.GaussianBlur(cover, (0, 0), 1.25 * sigma)
        canvas = canvas + cover[..., None] * (colour - canvas)
        noisy = box + rng.normal(0, sigma, 4)
        label = len(CLASSES) if kind == "unseen" else label
        objects.append(SceneObject(index, kind, tuple(box), sigma, label, tuple(noisy)))
    return (canvas + rng.normal(0, 3, canvas.shape)).clip(0, 255).astype(np.uint8), objects


def _appearance(
    kind: str, box: np.ndarray, label: int, rng: np.random.Generator
) -> tuple[np.ndarray, np.ndarray]:
    """How much of each pixel the object covers, and its colour."""
    half = (box[2:] - box[:2]) / 2
    from_centre = np.mgrid[:SIZE, :SIZE][::-1] + 0.5 - (box[:2] + half)[:, None, None]
    x, y = from_centre / half[:, None, None]
    if kind == "unseen":
        radius = np.hypot(x, y) / (0.85 + 0.25 * np.cos(5 * np.arctan2(y, x) + rng.uniform(0, 7)))
        stripes = np.sin(rng.uniform(3, 7) * (x + y))[..., None] > 0
        colour = np.where(stripes, rng.uniform(70, 255, 3), rng.uniform(70, 255, 3))
    else:
        squareness = 0.5 if kind == "ambiguous" else label
        power = 2 ** (1 + 3 * squareness**2)  # a superellipse: 2 is a disc and 16 nearly a square
        radius = (np.abs(x) ** power + np.abs(y) ** power) ** (1 / power)
        colour = _COLOURS[0] + squareness * (_COLOURS[1] - _COLOURS[0]) + rng.uniform(-15, 15, 3)
    return (0.5 + (1 - radius) * half.mean()).clip(0, 1), colour


def _annotation(id: int, drawn: SceneObject) -> dict[str, Any]:
    x1, y1, x2, y2 = drawn.labelled_box
    return dict(
        id=id, image_id=drawn.image, category_id=drawn.label, bbox=[x1, y1, x2 - x1, y2 - y1]
    )
