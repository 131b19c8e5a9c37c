"""All that the algorithms do differently on a CPU and on a GPU.

Setting `TUNING["cpu"] = GPU` makes a CPU run exactly the GPU's code, as the tests do.
"""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor


@dataclass(frozen=True)
class Tuning:
    asynchronous: bool
    """Whether the device works through a queue, which must run empty before the host can read a
    value. Computing too much then costs less than asking what is needed."""
    batch_pixels: int
    """Of the images in one pass."""
    sample_pixels: int
    """Of the dropout samples in one pass, as far as memory holds them."""
    candidates: int
    """Boxes that are collected from several batches, to go through NMS at once."""
    box_pairs: int
    """Pairs of boxes that are compared at once."""
    clustered_boxes: int
    """Boxes that are clustered at once."""
    rounds: int
    """Of NMS or of matching, before asking which boxes are still undecided."""


# Little enough for a CPU's cache, and enough to occupy a GPU.
CPU = Tuning(False, 4 * 640**2, 10 * 640**2, 20_000, 2**17, 2**17, rounds=1)
GPU = Tuning(True, 32 * 640**2, 768 * 640**2, 2**19, 2**23, 2**22, rounds=5)
TUNING = {"cpu": CPU}


def tuning(device: torch.device) -> Tuning:
    """Every device other than the CPU counts as a GPU."""
    return TUNING.get(device.type, GPU)


def sample_pixels(device: torch.device, width: int) -> int:
    """For a network whose first layer has `width` channels. A GPU gives a quarter of its memory."""
    pixels = tuning(device).sample_pixels
    if device.type != "cuda":
        return pixels
    memory = torch.cuda.get_device_properties(device).total_memory
    return min(pixels, memory // 4 // (4 * width))  # A pixel takes about `width` floats.


def upload(values: Any, device: torch.device, dtype: torch.dtype | None = None) -> Tensor:
    """A tensor of `values`, put on `device` without waiting for the work in its queue."""
    tensor = torch.as_tensor(values, dtype=dtype, device="cpu")
    return (tensor.pin_memory() if device.type == "cuda" else tensor).to(device, non_blocking=True)
