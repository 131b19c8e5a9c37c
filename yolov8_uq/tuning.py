"""All that the algorithms do differently on a CPU and on a GPU.

Setting `TUNING["cpu"] = GPU` makes a CPU run exactly the GPU's code, as the tests do.
"""

from dataclasses import dataclass

import torch


@dataclass(frozen=True)
class Tuning:
    asynchronous: bool
    """Whether the device works through a queue, which must run empty before the host can read a
    value. Computing too much then costs less than asking what is needed."""
    batch_pixels: int
    """Of the images in one pass."""
    sample_pixels: int
    """Of the dropout samples in one pass."""
    box_pairs: int
    """Pairs of boxes that are compared at once."""
    clustered_boxes: int
    """Boxes that are clustered at once."""


# Little enough for a CPU's cache, and enough to occupy a GPU.
CPU = Tuning(False, 4 * 640**2, 10 * 640**2, box_pairs=2**17, clustered_boxes=2**17)
GPU = Tuning(True, 32 * 640**2, 32 * 640**2, box_pairs=2**23, clustered_boxes=2**22)
TUNING = {"cpu": CPU}


def tuning(device: torch.device) -> Tuning:
    """Every device other than the CPU counts as a GPU."""
    return TUNING.get(device.type, GPU)
