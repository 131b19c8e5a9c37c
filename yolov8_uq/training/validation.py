"""mAP during training, shared out over the ranks."""

from yolov8_uq.data.chunks import Chunks
from yolov8_uq.data.corruptions import CLEAN
from yolov8_uq.data.dataset import Dataset
from yolov8_uq.data.loader import in_workers
from yolov8_uq.hardware import Precision, World
from yolov8_uq.metrics.coco_map import coco_map
from yolov8_uq.model.detector import Detector
from yolov8_uq.predictor import Predictor
from yolov8_uq.structures import Boxes


def validate(
    model: Detector,
    dataset: Dataset,
    world: World,
    workers: int = 0,
    precision: Precision = "float32",
) -> dict[str, float]:
    """The mAP that `evaluate` would give one pass of `model` on clean images."""
    world.broadcast(model.buffers())  # Each rank has averaged its own BatchNorm statistics.
    predictor, chunks = Predictor(model, device=world.device, precision=precision), Chunks(dataset)
    mine = range(world.rank, len(chunks), world.size)
    parts = []
    loaded = in_workers(chunks, [(CLEAN, chunk) for chunk in mine], workers)
    for chunk, images in zip(mine, loaded, strict=True):
        parts.append(chunks.renumber(predictor.sample_for_map(images)[1], chunk))
    found = Boxes.cat([part for of_rank in world.gather(parts) for part in of_rank])
    scores = coco_map(found, dataset.truth, len(dataset), len(dataset.classes))
    return {name: scores[name] for name in ("map", "map50")}
