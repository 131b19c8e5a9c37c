"""Reading the generated scenes: what a predictor says about each kind of object."""

from collections.abc import Sequence

import pandas as pd
import torch

from yolov8_uq.boxes import iou
from yolov8_uq.data.scenes import SceneObject
from yolov8_uq.metrics.matching import CORRECT_IOU
from yolov8_uq.structures import Detections


def read_instrument(results: Sequence[Detections], objects: Sequence[SceneObject]) -> pd.DataFrame:
    """Mean uncertainties by kind of object and true label noise, over the objects found."""
    rows = []
    for drawn in objects:
        found = results[drawn.image]
        best = found[iou(found.boxes, torch.tensor(drawn.box).float()) >= CORRECT_IOU][:1]
        rows.append(
            {
                "kind": drawn.kind,
                "true_sigma": drawn.sigma_px,
                "found": len(best),
                "aleatoric_sigma": best.aleatoric_box.sqrt().mean().item(),
                "epistemic_sigma": best.epistemic_box.sqrt().mean().item(),
                "aleatoric_class": best.aleatoric_class.mean().item(),
                "epistemic_class": best.epistemic_class.mean().item(),
            }
        )
    return pd.DataFrame(rows).groupby(["kind", "true_sigma"], as_index=False).mean()
