"""mAP during training, divided among the ranks."""

from yolov8_uq.data.chunks import Chunks, one_ahead
from yolov8_uq.data.corruptions import CLEAN
from yolov8_uq.data.dataset import Dataset
from yolov8_uq.data.loader import Workers
from yolov8_uq.hardware import Precision, World
from yolov8_uq.metrics.coco_map import Caps, coco_map
from yolov8_uq.model.detector import Detector
from yolov8_uq.predictor import Predictor
from yolov8_uq.structures import Boxes


def validation_images(dataset: Dataset, world: World, workers: int) -> Workers:
    """This rank's chunks of `dataset`, from processes that last through several validations."""
    chunks = Chunks(dataset)
    keys = [(CLEAN, chunk) for chunk in range(world.rank, len(chunks), world.size)]
    return Workers(chunks, keys, min(workers, len(keys)), reused=True)


def validate(
    model: Detector,
    dataset: Dataset,
    world: World,
    loaded: Workers | None = None,
    precision: Precision = "float32",
    max_batch_size: int | None = None,
) -> dict[str, float]:
    """The mAP that `evaluate` would give one pass of `model` on clean images."""
    world.broadcast(model.buffers())  # Each rank has averaged its own BatchNorm statistics.
    predictor = Predictor(model, device=world.device, precision=precision)
    predictor.batch_size = min(predictor.batch_size, max_batch_size or predictor.batch_size)
    loaded, cap = loaded or validation_images(dataset, world, workers=0), Caps.of(dataset.truth)
    chunks = one_ahead(map(predictor.prepare_chunk, loaded))
    parts = [predictor.sample_chunk(chunk, cap.per_image).ranked for chunk in chunks]
    found = Boxes.cat([part for of_rank in world.gather(parts) for part in of_rank])
    scores = coco_map(found, dataset.truth, len(dataset), len(dataset.classes))
    return {name: scores[name] for name in ("map", "map50")}
