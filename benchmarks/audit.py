"""How well `audit` finds planted label errors, beside cleanlab, and what `ranking.csv` is worth.

python -m benchmarks.audit WEIGHTS DATA [--split val] [--draws 3] [--calibration FILE]

It needs `pip install cleanlab`. The errors are planted by this file's own code, and the data set's
own errors count as false alarms. A finding is right if it has the kind of an error that no earlier
finding has taken, and an IoU of at least 0.5 with it. cleanlab is not held to the kind of a label's
error, and each of its figures is the best of all its settings on the very draws that are scored.
"""

import argparse
from collections.abc import Iterator
from dataclasses import replace
from itertools import product
from pathlib import Path

import numpy as np
import pandas as pd
import torch
from sklearn.metrics import average_precision_score

from benchmarks.timing import Table
from yolov8_uq.audit.issues import find_issues
from yolov8_uq.commands.audit import detect
from yolov8_uq.data.dataset import Dataset, Object, Record
from yolov8_uq.inference import InferenceConfig
from yolov8_uq.ops.boxes import iou
from yolov8_uq.ops.matching import CORRECT_IOU, Matcher
from yolov8_uq.outputs.images import expected_mistakes
from yolov8_uq.predictor import Predictor
from yolov8_uq.seeding import seeded
from yolov8_uq.structures import Boxes, Detections, Samples
from yolov8_uq.study.results import BOX
from yolov8_uq.study.sources import SourceConfig

FRACTION = 0.05
STANDARD = ("missing", "wrong_class", "misplaced", "spurious")
OTHERS = {
    "similar class": "wrong_class",
    "one edge": "misplaced",
    "too large": "misplaced",
    "duplicate": None,
}
"""Errors that differ from the standard ones, and the kind that a finding must have, if any."""
SIMILAR = (
    "car truck bus, bicycle motorcycle, cat dog, horse cow sheep, chair couch bench, fork knife "
    "spoon, cup bowl, bottle vase, apple orange, backpack handbag suitcase, skis snowboard, tv "
    "laptop, donut cake, sandwich pizza, RBC WBC Platelets"
)
CLEANLAB_SETTINGS = list(product((0.25, 0.5), (0.5, 0.7, 0.85, 0.95), (True, False)))
"""Its low and high probability thresholds, and its check for overlapping labels."""


def spoil(data: Dataset, ways: tuple[str, ...], seed: int) -> tuple[Dataset, pd.DataFrame]:
    """A copy of the data with `FRACTION` of its boxes spoiled, and the errors by image."""
    rng, records, errors = np.random.default_rng(seed), [], []
    groups = [
        [data.classes.index(n) for n in g.split() if n in data.classes] for g in SIMILAR.split(",")
    ]
    similar = {label: [o for o in group if o != label] for group in groups for label in group}
    for image in range(len(data)):
        size, truth, objects = np.array(data.size(image)), data.objects(image), []
        for box, label in zip(truth.boxes.double().numpy(), truth.labels.tolist(), strict=True):
            way = rng.choice(ways) if rng.random() < FRACTION and all(box[2:] > box[:2]) else None
            if way in ("spurious", "duplicate"):
                objects.append(Object(*box, label))
            if way == "wrong_class":
                label = (label + rng.integers(1, len(data.classes))) % len(data.classes)
            elif way == "similar class":
                way, label = (
                    (way, rng.choice(similar[label])) if similar.get(label) else (None, label)
                )
            elif way == "spurious":
                like = data.truth[int(rng.integers(len(data.truth)))]
                shape = np.minimum((like.boxes[0, 2:] - like.boxes[0, :2]).numpy(), size)
                corner, label = rng.random(2) * (size - shape), like.labels.item()
                box = np.concatenate([corner, corner + shape])
            elif way not in (None, "missing"):
                moved = _moved(box, way, size, rng)
                way, box = (None, box) if moved is None else (way, moved)
            if way != "missing":
                objects.append(Object(*box, label))
            if way:
                errors.append((image, OTHERS.get(way, way), *box))
        records.append(Record(Path(data.paths[image]), image, data.size(image), objects))
    spoiled = Dataset.from_records(data.source, records, data.classes, data.category_ids)
    return spoiled, pd.DataFrame(errors, columns=["image", "kind", *BOX]).set_index("image")


def _moved(
    box: np.ndarray, way: str, size: np.ndarray, rng: np.random.Generator
) -> np.ndarray | None:
    for _ in range(100):
        step = rng.normal(0, 0.03 if way == "duplicate" else 0.2, 4)
        if way == "one edge":
            step *= 3 * np.eye(4)[rng.integers(4)]
        elif way == "too large":
            step = abs(step[0]) * np.array([-1, -1, 1, 1])
        moved = (box + step * np.tile(box[2:] - box[:2], 2)).clip(0, np.tile(size, 2))
        if way == "duplicate" or 0.4 <= iou(torch.tensor(moved), torch.tensor(box)) <= 0.7:
            return moved
    return None


def hits(findings: pd.DataFrame, errors: pd.DataFrame) -> np.ndarray:
    """For each finding, the row of the error that it is the first to find, or -1."""
    boxes, planted = (torch.tensor(rows[BOX].to_numpy(float)) for rows in (findings, errors))
    kind, wanted = findings.kind.to_numpy(object)[:, None], errors.kind.to_numpy(object)
    any_kind = (kind == "label") | errors.kind.isna().to_numpy()
    fits = (kind == wanted) | any_kind & (kind != "missing") & (wanted != "missing")
    fits &= findings.index.to_numpy()[:, None] == errors.index.to_numpy()
    fits &= (iou(boxes[:, None], planted) >= CORRECT_IOU).numpy()
    found = np.full(len(findings), -1)
    for row in np.flatnonzero(fits.any(1)):
        if fits[row].any():
            found[row] = fits[row].argmax()
            fits[:, found[row]] = False
    return found


def scores(findings: pd.DataFrame, errors: pd.DataFrame, of_images: np.ndarray) -> list[float]:
    """AP over errors, the fraction of errors among the first 50, and AP over images."""
    right = hits(findings, errors) >= 0
    precision = right.cumsum() / np.arange(1, len(right) + 1)
    has_error = np.isin(np.arange(len(of_images)), errors.index)
    by_image = average_precision_score(has_error, of_images)
    return [precision[right].sum() / len(errors), right[:50].sum() / 50, by_image]


def our_scores(issues: pd.DataFrame, errors: pd.DataFrame, images: int) -> list[float]:
    worst = issues.probability.groupby(level=0).max().reindex(range(images), fill_value=0)
    return scores(issues, errors, worst.to_numpy())


def cleanlab_runs(data: Dataset, found: Boxes) -> Iterator[tuple[pd.DataFrame, np.ndarray]]:
    """The findings and the images' scores: at the defaults, and then at each other setting."""
    from cleanlab.object_detection import rank

    labels, predictions = [], []
    for truth, own in zip(
        data.truth.by_image(0, len(data)), found.by_image(0, len(data)), strict=True
    ):
        labels.append({"bboxes": truth.boxes.numpy(), "labels": truth.labels.numpy()})
        rows = torch.column_stack([own.boxes, own.scores])
        predictions.append(np.empty(len(data.classes), object))
        for label in range(len(data.classes)):
            predictions[-1][label] = rows[own.labels == label].numpy()
    inputs = rank._get_valid_inputs_for_compute_scores(rank.ALPHA, labels, predictions)
    defaults = rank.LOW_PROBABILITY_THRESHOLD, rank.HIGH_PROBABILITY_THRESHOLD, True
    for low, high, check in [defaults, *CLEANLAB_SETTINGS]:
        shared = dict(auxiliary_inputs=inputs, alpha=rank.ALPHA)
        overlooked = rank.compute_overlooked_box_scores(high_probability_threshold=high, **shared)
        badloc = rank.compute_badloc_box_scores(low_probability_threshold=low, **shared)
        swap = rank.compute_swap_box_scores(
            high_probability_threshold=high, overlapping_label_check=check, **shared
        )
        rows = [
            (image, kind, 1 - quality, *box)
            for image, own in enumerate(inputs)
            for kind, qualities, boxes in [
                ("missing", overlooked[image], own["pred_bboxes"]),
                ("label", np.fmin(badloc[image], swap[image]), own["lab_bboxes"]),
            ]
            for quality, box in zip(qualities, boxes, strict=True)
        ]
        table = pd.DataFrame(rows, columns=["image", "kind", "score", *BOX]).dropna()
        pooled = [rank.pool_box_scores_per_image(kind) for kind in (overlooked, badloc, swap)]
        by_image = -np.log(np.add(pooled, 1e-100)).mean(0)  # its geometric mean
        yield table.set_index("image").sort_values("score", ascending=False), by_image


def audited(
    data: Dataset, found: Detections, weak: Boxes, ways: tuple[str, ...], draws: int
) -> Iterator[tuple[Dataset, pd.DataFrame, pd.DataFrame]]:
    for draw in range(draws):
        spoiled, errors = spoil(data, ways, draw)
        with seeded(0):
            issues = find_issues(spoiled, found, weak)
        yield spoiled, errors, issues


def report_audit(data: Dataset, found: Detections, weak: Boxes, draws: int) -> None:
    table = Table("Errors", "Method", "AP over errors", "Errors in the first 50", "AP over images")
    standard, bare = list(audited(data, found, weak, STANDARD, draws)), found.bare()
    for name in ("standard", *OTHERS):
        runs = standard if name == "standard" else list(audited(data, found, weak, (name,), draws))
        ours = [our_scores(issues, errors, len(data)) for _, errors, issues in runs]
        table.add(name, "audit", *np.mean(ours, 0))
        theirs = np.mean(
            [
                [scores(rows, errors, by_image) for rows, by_image in cleanlab_runs(spoiled, bare)]
                for spoiled, errors, _ in runs
            ],
            0,
        )
        table.add(name, "cleanlab, best", *theirs.max(0))
        if name == "standard":
            table.add(name, "cleanlab, default", *theirs[0])
            counts = [scores(i, e, np.diff(spoiled.starts))[2] for spoiled, e, i in runs]
            table.add(name, "box count", "", "", np.mean(counts))
            for method, boxes in (("all boxes", weak), ("boxes above 0.25", bare)):
                plain = InferenceConfig().fuse(Samples(**boxes.tensors(), sample=boxes.image * 0))
                runs = audited(data, plain, boxes, STANDARD, draws)
                ours = [our_scores(issues, errors, len(data)) for _, errors, issues in runs]
                table.add(name, f"audit of a results file, {method}", *np.mean(ours, 0))

    print()
    table = Table("Kind", "Fraction found in the first 150")
    errors = pd.concat(
        e.assign(found=np.isin(np.arange(len(e)), hits(issues[:150], e)))
        for _, e, issues in standard
    )
    for kind, fraction in errors.groupby("kind").found.mean().items():
        table.add(kind, fraction)
    print()
    table = Table("Probability", "Findings", "Mean probability", "Fraction that was planted")
    issues = pd.concat(issues.assign(right=hits(issues, e) >= 0) for _, e, issues in standard)
    for band, rows in issues.groupby(pd.cut(issues.probability, [0, 0.1, 0.3, 0.5, 0.7, 0.9, 1])):
        table.add(band, len(rows), float(rows.probability.mean()), float(rows.right.mean()))


def report_ranking(data: Dataset, predictor: Predictor) -> None:
    """A mistake is a wrong detection or a missed object. Reviewing takes in both and the hits."""
    rows = []
    for image, found in enumerate(predictor.stream(data.paths.tolist())):
        truth = data.objects(image)
        matches = Matcher(
            Boxes(found.image, found.boxes, found.labels, found.confidence), truth
        ).at(CORRECT_IOU)
        wrong, objects = (~matches.correct & ~matches.ignored).sum(), (~truth.crowd).sum()
        mistakes = wrong + objects - matches.correct.sum()
        rows.append((int(mistakes), int(wrong + objects), expected_mistakes(found), len(found)))
    images = pd.DataFrame(rows, columns=["mistakes", "boxes", "expected_mistakes", "box count"])
    images = images.sample(frac=1, random_state=0)  # to break ties
    print()
    table = Table("Order", "Images reviewed", "Mistakes for each image", "Mistakes for each box")
    for order, fraction in [
        ("random", 1),
        *product(("expected_mistakes", "box count"), (0.1, 0.25)),
    ]:
        first = images.nlargest(round(fraction * len(images)), order) if fraction < 1 else images
        reviewed = f"{fraction:.0%}" if fraction < 1 else "any"
        table.add(order, reviewed, first.mistakes.mean(), first.mistakes.sum() / first.boxes.sum())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("weights", type=Path)
    parser.add_argument("data", type=Path)
    parser.add_argument("--split", default="val")
    parser.add_argument("--draws", type=int, default=3)
    parser.add_argument("--calibration", type=Path, help="fitted on other images")
    arguments = parser.parse_args()
    config = SourceConfig(weights=arguments.weights, data=arguments.data, split=arguments.split)
    predictor = config.predictor()
    data = config.dataset().with_classes(predictor.classes)
    report_audit(data, *detect(predictor, data), arguments.draws)
    if arguments.calibration:
        report_ranking(data, replace(config, calibration=arguments.calibration).predictor())


if __name__ == "__main__":
    main()
