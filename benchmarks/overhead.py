"""The CPU time of `predict` and `evaluate` around the network, with a sampler that takes no time.

python -m benchmarks.overhead

The main thread is the one that feeds a GPU. Starting up is left out, by comparing two runs.
The rows of `evaluate` are of its sampling; the scores follow when the GPU has finished.
"""

import tempfile
import time
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import pandas as pd
import torch
from torch import Tensor

from benchmarks.inputs import Inputs
from benchmarks.timing import Table, command_line
from yolov8_uq import Predictor, load_model
from yolov8_uq.commands.predict import PredictConfig, predict
from yolov8_uq.data.chunks import Chunks
from yolov8_uq.data.corruptions import CLEAN
from yolov8_uq.data.formats import load_dataset
from yolov8_uq.data.loader import default_workers
from yolov8_uq.hardware import World
from yolov8_uq.process import reusing_freed_memory
from yolov8_uq.structures import Samples
from yolov8_uq.study.sampling import fill_stores
from yolov8_uq.study.store import SampleStore
from yolov8_uq.uncertainty.samplers import Sampler, as_sampler

_FEW, _MANY = 100, 700


class Replay(Sampler):
    """Calls a real sampler once for each shape of batch, and then repeats what it gave."""

    def __init__(self, real: Sampler, min_score: float | None = None) -> None:
        super().__init__(real.spec, real.count, real.identity)
        self.real, self.min_score, self.outputs = real, min_score, {}

    def __deepcopy__(self, _: object) -> "Replay":
        return self

    def forward(self, images: Tensor, min_score: float, seeds: Sequence[int]) -> Samples:
        if images.shape not in self.outputs:
            self.outputs[images.shape] = self.real(images, self.min_score or min_score, seeds)
        return self.outputs[images.shape]


def main() -> None:
    arguments = command_line(__doc__).parse_args()
    table = Table("Command", "Boxes an image", "Main thread, ms an image", "All threads")
    with tempfile.TemporaryDirectory() as folder:
        inputs = Inputs(arguments.assets, Path(folder))
        root = inputs.yolo_copy("coco-mini", "val", _MANY).parent
        files = tuple(map(str, sorted(root.glob("images/val/*"))))
        sampler = Replay(as_sampler(load_model(inputs.weights())))

        @dataclass(frozen=True, kw_only=True)
        class Config(PredictConfig):
            def predictor(self) -> Predictor:
                return Predictor(sampler, device=arguments.device)

        def run(count: int, pictures: bool = True) -> Tensor:
            start = time.thread_time(), time.process_time()
            options = dict(images=files[:count], pictures=pictures)
            predict(Config(weights="", out=root / "out", **options))
            seconds = time.thread_time() - start[0], time.process_time() - start[1]
            boxes = len(pd.read_csv(root / "out" / "detections.csv"))
            return torch.tensor([boxes, 1e3 * seconds[0], 1e3 * seconds[1]])

        for count in (_MANY, _FEW):  # so that the sampler has seen every shape
            run(count, pictures=False)
        few, many = run(_FEW), run(_MANY)
        table.add("predict", *((many - few) / (_MANY - _FEW)).tolist())

        chunks = Chunks(load_dataset(root / "data.yaml", "val"))
        for confidence, title in ((None, "evaluate"), (0.999, "evaluate, with no boxes to fuse")):
            source = Replay(sampler.real, confidence)
            predictor = Predictor(source, device=arguments.device)
            _sample(predictor, chunks, root / f"warm-{confidence}")
            table.add(title, *_sample(predictor, chunks, root / f"store-{confidence}"))


@reusing_freed_memory()  # as in `evaluate`
def _sample(predictor: Predictor, chunks: Chunks, folder: Path) -> list[float]:
    store, world = SampleStore(folder, len(chunks)), World(predictor.device)
    start = time.thread_time(), time.process_time()
    fill_stores({store: predictor}, chunks, [CLEAN], world, default_workers(world.device))
    seconds = time.thread_time() - start[0], time.process_time() - start[1]
    totals = len(store.ranked(CLEAN)), 1e3 * seconds[0], 1e3 * seconds[1]
    return [total / len(chunks.dataset) for total in totals]


if __name__ == "__main__":
    main()
