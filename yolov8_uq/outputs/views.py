"""One image's `Detections` as text, as a table, for supervision, and as a picture."""

from typing import Any

import pandas as pd
from PIL.Image import Image

from yolov8_uq.data.images import ImageSource, read_image
from yolov8_uq.outputs.pictures import draw
from yolov8_uq.outputs.writers import box_columns
from yolov8_uq.structures import Detections

_PRINTED_ROWS = 10


def text(found: Detections) -> str:
    lines = [f"{type(found).__name__}: {len(found)} box{'es' * (len(found) != 1)}"]
    if len(found):
        table = dataframe(found[:_PRINTED_ROWS]).dropna(axis=1, how="all")
        boxes = table[["class", "x1", "y1", "x2", "y2"]].round().convert_dtypes()
        table = boxes.join(table.loc[:, "score":"x1"].drop(columns=["support", "x1"]))
        lines.append(table.to_string(float_format="%.3f"))
    return "\n".join(lines + ["..."] * (len(found) > _PRINTED_ROWS))


def dataframe(found: Detections) -> pd.DataFrame:
    columns = {name: values.numpy() for name, values in box_columns(found.to("cpu")).items()}
    return pd.DataFrame({"class": pd.Series(found.names, dtype=str), **columns})


def for_supervision(found: Detections) -> Any:
    import supervision

    table = dataframe(found).drop(columns=["x1", "y1", "x2", "y2", "score"])
    table = table.rename(columns={"class": "class_name", "confidence": "raw_score"})
    return supervision.Detections(
        xyxy=found.boxes.numpy(force=True).copy(),
        confidence=found.scores.numpy(force=True).copy(),
        class_id=found.labels.numpy(force=True).copy(),
        data={name: column.to_numpy(copy=True) for name, column in table.items()},
    )


def picture(found: Detections, image: ImageSource) -> Image:
    classes, sampled = found.classes or [""] * found.class_count, bool(found.epistemic_cov.any())
    return draw(read_image(image), found.to("cpu"), classes, epistemic=sampled)
