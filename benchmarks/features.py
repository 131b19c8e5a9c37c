"""The time of everything after the network, for a generated study of 400 and of 5,000 images.

python -m benchmarks.features

It has one method of 20 samples, 80 classes, and about 140 boxes and 300 ranked boxes an image.
"""

import json
import tempfile
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from pathlib import Path

import torch
from PIL import Image

from benchmarks.clustering import SAMPLES, Scene, long_tailed, sampled_boxes
from benchmarks.timing import Table, command_line, peak_megabytes, seconds
from tests.builders import blotches
from yolov8_uq.calibration import Outcomes, fit_calibration
from yolov8_uq.commands.report import ReportConfig, write_report
from yolov8_uq.data.chunks import Chunks
from yolov8_uq.data.corruptions import CLEAN, CORRUPTIONS, Condition, corrupt
from yolov8_uq.data.formats import load_dataset
from yolov8_uq.inference import InferenceConfig
from yolov8_uq.metrics.bootstrap import Bootstrap
from yolov8_uq.metrics.regions import true_regions
from yolov8_uq.ops.boxes import edge_sides, to_corner_and_size
from yolov8_uq.predictor import Sampled
from yolov8_uq.structures import Boxes, Samples
from yolov8_uq.study.results import comparisons_table, results_table, write_table
from yolov8_uq.study.scoring import score_method
from yolov8_uq.study.store import SampleStore
from yolov8_uq.study.study import Method, Study
from yolov8_uq.study.sweeps import sweep, threshold_variants

CLASSES = 80
SIZES = (400, 5000)


def generated_study(folder: Path, images: int) -> Study:
    torch.manual_seed(0)
    scene = sampled_boxes(long_tailed(images))
    labels = (torch.rand(len(scene.truth)) ** 3 * CLASSES).long()
    data = _write_data(folder, scene, labels, images)
    dataset = load_dataset(data, "val")
    chunks = Chunks(dataset)
    store = SampleStore(folder / "store" / "generated", len(chunks))
    for chunk, indices in enumerate(chunks.indices):
        rows = torch.isin(scene.image, torch.from_numpy(indices))
        samples = _samples(scene, rows, labels)
        weak = samples[torch.randint(len(samples), (300 * len(indices),))]
        boxes = weak.boxes + edge_sides(weak.boxes) * torch.randn_like(weak.boxes) / 8
        other = torch.rand(len(weak)) < 0.7
        weak_labels = torch.randint_like(weak.labels, CLASSES).where(other, weak.labels)
        ranked = Boxes(weak.image, boxes, weak_labels, weak.scores)
        store.write(CLEAN, chunk, Sampled(samples, ranked))
    method = Method(
        "generated", store, dataset, InferenceConfig(), None, SAMPLES, "head", (), [CLEAN]
    )
    return Study(folder, data, "val", dataset, [method])


def _write_data(folder: Path, scene: Scene, labels: torch.Tensor, images: int) -> Path:
    """Labels for three quarters of the objects, so that the others are wrong detections."""
    Image.fromarray(blotches(640, 480)).save(folder / "image.jpg")
    off = edge_sides(scene.truth) * torch.randn_like(scene.truth) / 25
    columns = scene.truth_image, labels, to_corner_and_size(scene.truth + off)
    document = {
        "categories": [dict(id=id, name=str(id)) for id in range(CLASSES)],
        "images": [dict(id=i, file_name="image.jpg", width=640, height=480) for i in range(images)],
        "annotations": [
            dict(image_id=image, category_id=label, bbox=box)
            for image, label, box in zip(*(column.tolist() for column in columns), strict=True)
            if torch.rand(()) < 0.75
        ],
    }
    (file := folder / "labels.json").write_text(json.dumps(document))
    return file


def _samples(scene: Scene, rows: torch.Tensor, labels: torch.Tensor) -> Samples:
    boxes, labels = scene.boxes[rows], labels[scene.object[rows]]
    scores = 0.3 + 0.6 * torch.rand(len(boxes))
    others = torch.rand(len(boxes), CLASSES) ** 8 / 50
    variance = (edge_sides(boxes) / 20).square() * (0.5 + torch.rand_like(boxes))
    return Samples(
        image=scene.image[rows],
        boxes=boxes,
        labels=labels,
        scores=scores,
        sample=scene.sample[rows],
        class_probs=others.scatter_(1, labels[:, None], scores[:, None]),
        aleatoric_cov=torch.diag_embed(variance),
        dfl_variance=2 * variance,
        anchor_spread=variance.sqrt(),
        anchor_score=0.8 * scores,
        count=SAMPLES,
    )


def features(study: Study) -> dict[str, Callable[[], object]]:
    (method,), dataset = study.methods, study.dataset

    def score(resamples: int) -> None:
        regions = true_regions(dataset)
        bootstrap = Bootstrap(len(dataset), resamples)
        scores = {method.name: score_method(method, regions, bootstrap)[0]}
        write_table(results_table(scores), study.folder / "results.csv")
        write_table(comparisons_table(scores), study.folder / "comparisons.csv")
        study.save()

    def fuse(rule: str) -> object:
        config = replace(method.config, fusion=replace(method.config.fusion, rule=rule))
        return method.store.apply(config.fuse, CLEAN)

    def calibrate() -> None:
        judgement, images = method.judge(CLEAN), torch.arange(len(dataset))
        outcomes = judgement.raw, judgement.errors_px(), ~judgement.matches.ignored
        data = Outcomes(*outcomes, dataset.sizes, torch.ones(len(images)), images, 0 * images)
        fit_calibration(data, level=0.9, confidence=0.25, predictor={}, images=[])

    variants = list(threshold_variants(method, CLEAN))
    return {
        "Read the store and fuse again": partial(fuse, "matching"),
        "The same by union-find": partial(fuse, "union_find"),
        "Fuse, and all scores": partial(score, 0),
        "The same with 500 resamples": partial(score, 500),
        "Fuse, and fit a calibration": calibrate,
        f"Sweep {len(variants)} settings": partial(sweep, method, CLEAN, variants),
        "Report, with that sweep": partial(write_report, ReportConfig(study.folder)),
    }


def time_features() -> None:
    times: dict[str, list[float]] = {}
    for images in SIZES:
        with tempfile.TemporaryDirectory() as folder:
            for name, work in features(generated_study(Path(folder), images)).items():
                times.setdefault(name, []).append(seconds(work))
    table = Table("Seconds to", *(f"{images:,} images" for images in SIZES))
    for name, row in times.items():
        table.add(name, *row)
    print(f"\nPeak memory: {peak_megabytes():,} MB, with {torch.get_num_threads()} threads")


def time_corruptions(assets: Path | None) -> None:
    """Each image is corrupted on its own, so the time for more is in proportion."""
    images = [blotches(640, 480, seed) for seed in range(3)]
    if assets:
        dataset = load_dataset(assets / "data" / "coco-mini", "val")
        images = [dataset.image(index) for index in range(3)]

    def milliseconds(name: str) -> float:
        work = partial(corrupt, condition=Condition(name, 3), image_name="")
        work(images[0])
        return 1000 * seconds(lambda: list(map(work, images))) / len(images)

    times = sorted((milliseconds(name), name) for name in CORRUPTIONS)
    print("\nCorruptions at severity 3, in ms an image:", end=" ")
    print(", ".join(f"{name} {time:.0f}" for time, name in times))


if __name__ == "__main__":
    arguments = command_line(__doc__).parse_args()
    time_features()
    time_corruptions(arguments.assets)
