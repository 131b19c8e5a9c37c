"""Proper scores and interval coverage of edge errors, on correct detections."""

import torch
from torch import Tensor

from yolov8_uq.calibration.spread import EdgeSpread
from yolov8_uq.metrics.bootstrap import Bootstrap, Estimate

LEVELS = (0.5, 0.9, 0.95)
_DRAWS = 256


def box_scores(
    spread: EdgeSpread | None, errors_px: Tensor, image: Tensor, bootstrap: Bootstrap
) -> dict[str, Estimate]:
    """NLL in nats per edge, the energy score in px, and each level's coverage and width in px."""
    if spread is None:  # Means over no boxes are NaN.
        spread, errors_px, image = EdgeSpread(errors_px[:0]), errors_px[:0], image[:0]
    per_box = {
        "box_nll": -spread.log_density(errors_px).mean(1),
        "energy_score": energy_score(spread, errors_px),
    }
    for level in LEVELS:
        half_width = spread.half_width(level)
        per_box[f"coverage_{100 * level:.0f}"] = (errors_px.abs() <= half_width).double().mean(1)
        per_box[f"width_{100 * level:.0f}"] = 2 * half_width.mean(1)
    return {name: bootstrap.mean(image, values) for name, values in per_box.items()}


def energy_score(spread: EdgeSpread, errors_px: Tensor) -> Tensor:
    """[N] E|Z - y| - E|Z - Z'| / 2 over independent edges, from fixed quasi-random draws."""
    # Centring the points of a Sobol sequence in their cells gives every edge the same quantiles.
    levels = torch.quasirandom.SobolEngine(8).draw(_DRAWS) + 0.5 / _DRAWS
    z, other = spread.standard_quantiles(levels).split(4, dim=1)
    variance = spread.scale.square()
    to_truth = variance @ z.square().T - 2 * (spread.scale * errors_px) @ z.T
    to_truth += errors_px.square().sum(1, keepdim=True)
    between = variance @ (z - other).square().T
    return to_truth.clamp_(min=0).sqrt_().mean(1) - between.sqrt_().mean(1) / 2
