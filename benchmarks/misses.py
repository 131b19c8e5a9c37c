"""Expected recall and novelty beside simple baselines, on images that nothing was fitted on.

yolov8-uq calibrate --weights W --data FIT --out calibration.json
python -m benchmarks.misses W calibration.json FIT TEST [--others] [--foreign DATA] [--views]

The baselines are linear regressions from a set's mean statistics to its recall. They are fitted on
50 sets of 40 images of FIT, each set degraded in one way, as PCR's authors fit theirs.
"""

import argparse
from collections.abc import Iterable

import numpy as np
import pandas as pd
import torch
from sklearn.linear_model import LinearRegression
from sklearn.metrics import roc_auc_score

from benchmarks.timing import Table
from yolov8_uq import TTA, Predictor, Verdict, load_model
from yolov8_uq.calibration.spread import EdgeSpread
from yolov8_uq.data.corruptions import CLEAN, CORRUPTIONS, GROUPS, Condition, conditions, corrupt
from yolov8_uq.data.dataset import Dataset
from yolov8_uq.data.degradations import FAULTS, degrade
from yolov8_uq.data.formats import load_dataset
from yolov8_uq.data.images import Pixels
from yolov8_uq.ops.boxes import diameter, iou, to_xywh
from yolov8_uq.ops.matching import CORRECT_IOU, Matcher
from yolov8_uq.structures import Boxes, Samples
from yolov8_uq.uncertainty.measures import comparable
from yolov8_uq.uncertainty.suppression import suppress

BASELINES = {"Mean score": ["score"], "Box count": ["boxes"], "PCR": ["consistency", "reliability"]}
EPISTEMIC = ("epistemic_box", "epistemic_class")


def pcr(candidates: Samples) -> dict[str, float]:
    """Prediction consistency and reliability (Yoo et al., ICCV 2025), of one image."""
    candidates = candidates[candidates.scores > 0.05]
    kept = suppress(candidates, 0.05, 0.7)
    if not len(kept):
        return {"consistency": 1.0, "reliability": 0.0}
    own = (iou(kept.boxes[:, None], candidates.boxes) > 0.7) & (
        kept.labels[:, None] == candidates.labels
    )
    flip = torch.tensor([1, 1, -1, -1])
    merged = (candidates.boxes * flip).where(own[..., None], torch.inf).amin(1) * flip
    offset = (to_xywh(merged) - to_xywh(kept.boxes))[:, :2].norm(dim=1) / (diameter(kept.boxes) / 2)
    agreement = (iou(kept.boxes, merged) + 1 - offset) / 2
    weight = 0.2 + 0.8 * torch.sigmoid(10 * (candidates.scores - 0.5))
    return {
        "consistency": (agreement * torch.sigmoid(-60 * (kept.scores - 0.5))).nanmean().item(),
        "reliability": (weight[own[kept.scores > 0.5].any(0)].sum() / weight.sum()).item(),
    }


def observe(predictor: Predictor, data: Dataset, images: Iterable[Pixels]) -> pd.DataFrame:
    """One row for each image: the truth, our estimates and the baselines' statistics."""
    rows, candidates, verdict = [], [], Verdict(predictor.calibration)
    with predictor.sampler.register_forward_hook(lambda _, __, found: candidates.append(found)):
        for index, found in enumerate(predictor.stream(images)):
            truth = data.objects(index)
            raw = Boxes(found.image, found.boxes, found.labels, found.confidence)
            matches = Matcher(raw, truth).at(CORRECT_IOU)
            errors = (
                truth.boxes[matches.target[matches.correct]] - raw.boxes[matches.correct]
            ).abs()
            spread = EdgeSpread(found.edge_scale[matches.correct], found.degrees_of_freedom)
            row = dict(
                objects=int((~truth.crowd).sum()),
                hits=len(errors),
                covered=(errors <= spread.half_width(0.9)).sum().item() / 4,
                boxes=len(found),
                score=found.confidence.mean().nan_to_num(0).item(),
                expected_hits=found.scores.sum().item(),
            )
            names = "expected_misses", "expected_recall", "novelty", "unfamiliar"
            verdict.add(found)
            rows.append(
                row | pcr(candidates.pop()) | {name: getattr(found, name) for name in names}
            )
    return pd.DataFrame(rows).eval("recall = hits / objects").assign(trusted=verdict.trusted)


def under(data: Dataset, condition: Condition, image_size: int) -> Iterable[Pixels]:
    return (corrupt(data.image(i), condition, data.name(i), image_size) for i in range(len(data)))


def fit_baselines(predictor: Predictor, data: Dataset) -> dict[str, LinearRegression]:
    sets = []
    for seed in range(50):
        part = data.select(np.random.default_rng(seed).choice(len(data), 40, replace=False))
        images = map(part.image, range(len(part)))
        if seed >= 5:  # The same seed gives every image of a set the same strength.
            images = [degrade(x, seed % len(FAULTS), np.random.default_rng(seed)) for x in images]
        sets.append(observe(predictor, part, iter(images)).mean())
    means = pd.DataFrame(sets)
    recall = means.hits / means.objects
    return {name: LinearRegression().fit(means[c], recall) for name, c in BASELINES.items()}


def auroc(clean: np.ndarray, corrupted: np.ndarray) -> float:
    return roc_auc_score([0] * len(clean) + [1] * len(corrupted), [*clean, *corrupted])


def compare(seen: dict[Condition, pd.DataFrame], baselines: dict[str, LinearRegression]) -> None:
    table = Table("Condition", "Recall", "Expected", "Novelty AUROC", "Trusted", "90% coverage")
    by_method = {name: [] for name in ("Ours", *baselines)}
    for condition, rows in seen.items():
        total, clean = rows.sum(), seen[CLEAN]
        recall = total.hits / total.objects
        expected = total.expected_hits / (total.expected_hits + total.expected_misses)
        shift = auroc(clean.novelty, rows.novelty)
        coverage = total.covered / max(total.hits, 1)
        table.add(
            " ".join(map(str, condition)),
            recall,
            expected,
            shift,
            "yes" if total.trusted else "no",
            coverage,
        )
        by_method["Ours"].append((abs(expected - recall), rows.expected_recall, shift))
        for name, model in baselines.items():
            each, of_clean = (model.predict(own[BASELINES[name]]) for own in (rows, clean))
            error = abs(each.mean().clip(0, 1) - recall)
            by_method[name].append((error, pd.Series(each), auroc(-of_clean, -each)))
    print()
    table = Table("Method", "Mean error", "Worst error", "Correlation by image", "Mean AUROC")
    true = pd.concat([rows.recall for rows in seen.values()], ignore_index=True)
    for name, results in by_method.items():
        errors, each, shifts = zip(*results, strict=True)
        correlation = true.corr(pd.concat(each, ignore_index=True))
        table.add(name, np.mean(errors), max(errors), correlation, np.mean(shifts[1:]))
    print(flush=True)


def epistemic_gain(views: Predictor, data: Dataset, seen: dict[Condition, pd.DataFrame]) -> None:
    """Whether six views' epistemic measures explain what one calibrated pass gets wrong."""
    parts = []
    for condition, rows in seen.items():
        results = views(under(data, condition, views.image_size))
        measures = {n: [comparable(f, n).mean().log().item() for f in results] for n in EPISTEMIC}
        parts.append(rows.assign(**measures))
    rows = (
        pd.concat(parts)[["recall", "expected_recall", *EPISTEMIC]]
        .replace(-np.inf, np.nan)
        .dropna()
    )
    table = Table("Fitted to an image's recall", "Correlation")
    for columns in (["expected_recall"], ["expected_recall", *EPISTEMIC], [*EPISTEMIC]):
        fit = LinearRegression().fit(rows[columns], rows.recall)
        table.add(", ".join(columns), fit.score(rows[columns], rows.recall) ** 0.5)
    for name in ("novelty", *EPISTEMIC):  # An image without boxes counts as the most uncertain.
        clean, *others = (part[name].clip(lower=-1e9).fillna(1e9) for part in parts)
        print(f"Mean AUROC of {name}: {np.mean([auroc(clean, own) for own in others]):.3f}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    for name in ("weights", "calibration", "fit", "test"):
        parser.add_argument(name)
    parser.add_argument("--fit_split", default="val")
    parser.add_argument("--others", action="store_true", help="the 15 other corruptions instead")
    parser.add_argument("--images", type=int, help="score only the first images")
    parser.add_argument("--foreign", help="a data set of another domain, to be flagged")
    parser.add_argument("--views", action="store_true", help="test the epistemic measures instead")
    arguments = parser.parse_args()
    model = load_model(arguments.weights)
    predictor = Predictor(model, calibration=arguments.calibration, batch_size=1)
    fit, test = (
        load_dataset(path, split).with_classes(predictor.classes)
        for path, split in ((arguments.fit, arguments.fit_split), (arguments.test, "val"))
    )

    test = test.select(range(arguments.images or len(test)))
    if arguments.foreign:
        results = predictor(load_dataset(arguments.foreign, "val").paths.tolist())
        print(f"Foreign images:\n{Verdict(predictor.calibration, results)}\n", flush=True)
    others = [CLEAN, *(Condition(name, 3) for name in CORRUPTIONS if name not in GROUPS["thesis"])]
    grid = others if arguments.others else conditions(("thesis",), (1, 3, 5))
    seen = {c: observe(predictor, test, under(test, c, predictor.image_size)) for c in grid}
    print(f"False alarms on clean images: {seen[CLEAN].unfamiliar.mean():.1%}\n")
    if arguments.views:
        epistemic_gain(Predictor(TTA(model)), test, seen)
    else:
        compare(seen, fit_baselines(predictor, fit))


if __name__ == "__main__":
    main()
