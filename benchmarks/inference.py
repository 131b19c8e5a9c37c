"""From image files to fused detections, to mAP, and to one photo's picture, beside Ultralytics.

python -m benchmarks.inference [--device cuda] [--images 32] [--only head]
"""

import json
import statistics
import tempfile
import warnings
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from time import process_time
from timeit import timeit

from benchmarks.inputs import Inputs, one_of_each_shape
from benchmarks.isolation import isolation, run_isolated
from benchmarks.peer_inference import SAMPLES, P
from benchmarks.timing import Table, command_line, precisions, seconds
from yolov8_uq import Ensemble, MCDropout, Predictor, load_model
from yolov8_uq.data.formats import load_dataset
from yolov8_uq.data.images import list_images
from yolov8_uq.data.loader import default_workers
from yolov8_uq.hardware import World, resolve_device
from yolov8_uq.metrics.coco_map import coco_document
from yolov8_uq.training.validation import validate, validation_images

_YOLO = "import sys; from ultralytics.cfg import entrypoint; entrypoint()"
_SET_UP = "from benchmarks.isolation import import_ultralytics; import_ultralytics()"


class Comparisons:
    def __init__(self, inputs: Inputs, device: str, images: int) -> None:
        self.inputs, self.device, self.weights = inputs, device, inputs.weights()
        self.data = inputs.yolo_copy("coco-mini", "val")
        files = list_images(self.data.parent / "images" / "val")
        self.files = files[:: max(1, len(files) // images)][:images]
        self.precisions = precisions(device)
        self.table = Table(
            *("Work", "Peer", "Peer, ms an image"),
            *(f"{title} {name}" for name in self.precisions for title in ("Ours,", "Ratio,")),
        )

    def dropout(self, site: str) -> None:
        weights = self.inputs.weights(site)
        peers = {"The thesis's procedure": self._peer("thesis", weights, site)}
        if site == "head":
            peers["The same, trunk cached"] = self._peer("cached_trunk", weights, site)
        sampler = MCDropout(load_model(weights), site, P, SAMPLES, mode="full")
        self._add(f"{site.title()} dropout", peers, partial(self._predict, sampler))

    def spread(self) -> None:
        """Against our own plain pass in the same precision, so the ratio is below 1."""
        model = load_model(self.weights)
        samplers = model, MCDropout(model, "head", P, SAMPLES, mode="spread")
        for title, size in (("batch of 1", 1), ("default batch", None)):
            pairs = [self._best(samplers, precision, size) for precision in self.precisions]
            cells = [cell for plain, ours in pairs for cell in (1000 * ours, plain / ours)]
            work = f"Head dropout in mode spread, {title}"
            self.table.add(work, "Our plain pass", 1000 * pairs[0][0], *cells)

    def ensemble(self) -> None:
        peers = {"Predictions, then WBF": self._peer("ensemble", self.weights)}
        with warnings.catch_warnings(action="ignore"):  # Twenty copies cost what twenty members do.
            sampler = Ensemble([load_model(self.weights)] * SAMPLES)
        self._add(f"Ensemble of {SAMPLES}", peers, partial(self._predict, sampler))

    def map(self) -> None:
        dataset, world = load_dataset(self.data, "val"), World(resolve_device(self.device))
        truth = coco_document(dataset.truth, len(dataset), len(dataset.classes))
        self.data.with_name("truth.json").write_text(json.dumps(truth))
        arguments = json.dumps([str(self.weights), self.device, str(self.data)])
        printed = run_isolated("benchmarks.peer_inference", "files_to_map", arguments)

        def ours(precision: str) -> float:
            def score(split: str) -> object:
                model, data = load_model(self.weights), load_dataset(self.data, split)
                loaded = validation_images(data, world, default_workers(world.device))
                return validate(model, data, world, loaded, precision)

            score("train")
            return seconds(lambda: score("val")) / len(dataset)

        peer = float(printed.splitlines()[-1]) / len(dataset)
        self._add("Files to mAP", {"`val`, then pycocotools": peer}, ours)

    def photo(self) -> None:
        photo, device = self.files[0], self.device
        theirs = ("-c", _YOLO, "predict", f"model={self.weights}", f"source={photo}")
        ours = ("-m", "yolov8_uq", "predict", "--weights", self.weights, "--out", "out", photo)
        commands = {"peer": (*theirs, f"device={device}")}
        commands |= {p: (*ours, "--device", device, "--precision", p) for p in self.precisions}
        with isolation() as python:
            python("-c", _SET_UP)
            rounds = [
                {name: seconds(partial(python, *command)) for name, command in commands.items()}
                for _ in range(4)
            ]
        times = {name: statistics.median(each[name] for each in rounds[1:]) for name in commands}
        self._add("One photo, whole command", {"`yolo predict`": times["peer"]}, times.get)

    def _peer(self, name: str, weights: Path, *more: str) -> float:
        arguments = json.dumps([str(weights), self.device, *more])
        printed = run_isolated("benchmarks.peer_inference", name, arguments, *self.files)
        return float(printed.splitlines()[-1]) / len(self.files)

    def _predict(self, sampler: object, precision: str) -> float:
        predictor = Predictor(sampler, device=self.device, precision=precision)
        predictor(one_of_each_shape(self.files))
        return seconds(lambda: predictor(self.files)) / len(self.files)

    def _best(self, samplers: Sequence[object], precision: str, size: int | None) -> list[float]:
        """Each one's least time for a decoded image. They take turns; on a CPU it is CPU time."""
        settings = dict(device=self.device, precision=precision, batch_size=size)
        predictors = [Predictor(sampler, **settings) for sampler in samplers]
        images = list(map(predictors[0].prepare, self.files))
        clock = seconds if self.device == "cuda" else partial(timeit, timer=process_time, number=1)
        rounds = [[clock(partial(each, images)) for each in predictors] for _ in range(4)]
        return [min(times) / len(images) for times in zip(*rounds, strict=True)]

    def _add(self, work: str, peers: dict[str, float], ours: Callable[[str], float]) -> None:
        times = [ours(precision) for precision in self.precisions]
        for peer, theirs in peers.items():
            cells = [cell for time in times for cell in (1000 * time, theirs / time)]
            self.table.add(work, peer, 1000 * theirs, *cells)


def main() -> None:
    rows = {site: partial(Comparisons.dropout, site=site) for site in ("head", "neck", "backbone")}
    rows |= {name: getattr(Comparisons, name) for name in ("spread", "ensemble", "map", "photo")}
    parser = command_line(__doc__)
    parser.add_argument("--images", type=int, default=32, help="for the rows that take samples")
    parser.add_argument("--only", nargs="+", choices=rows, default=rows)
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        inputs = Inputs(arguments.assets, Path(folder))
        comparisons = Comparisons(inputs, arguments.device, arguments.images)
        for name in arguments.only:
            rows[name](comparisons)


if __name__ == "__main__":
    main()
