"""The 19 corruptions of Michaelis et al. 2019, repeatable for each image."""

from typing import NamedTuple

import cv2
import numpy as np

from yolov8_uq.data.images import Pixels
from yolov8_uq.errors import require
from yolov8_uq.seeding import derive_seed

BENCHMARK = (
    *("gaussian_noise", "shot_noise", "impulse_noise"),
    *("defocus_blur", "glass_blur", "motion_blur", "zoom_blur"),
    *("snow", "frost", "fog", "brightness"),
    *("contrast", "elastic_transform", "pixelate", "jpeg_compression"),
)
CORRUPTIONS = (*BENCHMARK, "speckle_noise", "gaussian_blur", "spatter", "saturate")
GROUPS = {
    "thesis": ("brightness", "gaussian_noise", "motion_blur", "pixelate"),
    "benchmark": BENCHMARK,
    "all": CORRUPTIONS,
}
SEVERITIES = (1, 2, 3, 4, 5)
_OWN_GENERATOR = ("impulse_noise", "glass_blur")  # which NumPy's global seed does not reach
_BY_COLOUR = ("brightness", "saturate")  # slow, and blind to where a pixel lies
_MIN_SIDE = 32
_BENCHMARK_SIDE = 640  # Severities are given in px, and were chosen for COCO's images.


class Condition(NamedTuple):
    corruption: str
    severity: int


CLEAN = Condition("clean", 0)


def conditions(corruptions: tuple[str, ...], severities: tuple[int, ...]) -> list[Condition]:
    """Clean images, then each corruption or group of them at each severity. Severity 0 is clean."""
    names = [name for entry in corruptions for name in GROUPS.get(entry, (entry,))]
    for name in names:
        require(
            name in (*CORRUPTIONS, "clean"),
            f"unknown corruption {name!r}; choose from {', '.join([*GROUPS, *CORRUPTIONS])}",
        )
    require(set(severities) <= {0, *SEVERITIES}, f"severities must lie from 1 to 5: {severities}")
    grid = [Condition(n, s) for n in names for s in sorted(severities) if s and n != "clean"]
    return [CLEAN, *dict.fromkeys(grid)]


def corrupted_size(size: tuple[int, int], image_size: int = _BENCHMARK_SIDE) -> tuple[int, int]:
    """The width and height at which an image of `size` is corrupted, for a network's `image_size`.

    Letterboxing a large image after its corruption would average noise and blur away.
    """
    scale = min(1, max(_BENCHMARK_SIDE, image_size) / max(size))
    return max(1, round(size[0] * scale)), max(1, round(size[1] * scale))


def shrunk(pixels: Pixels, image_size: int) -> Pixels:
    size = pixels.shape[1], pixels.shape[0]
    if (smaller := corrupted_size(size, image_size)) == size:
        return pixels
    return np.asarray(cv2.resize(pixels, smaller, interpolation=cv2.INTER_AREA), np.uint8)


def corrupt(
    pixels: Pixels, condition: Condition, image_name: str, image_size: int = _BENCHMARK_SIDE
) -> Pixels:
    """Shrink an image to its `corrupted_size` and corrupt it. A clean image stays as it is.

    The same arguments always give the same pixels.
    """
    if condition == CLEAN:
        return pixels
    pixels = shrunk(pixels, image_size)
    if condition.corruption not in _BY_COLOUR:
        return _apply(pixels, condition, image_name)
    codes = pixels.astype(np.int32) @ np.array([1, 1 << 8, 1 << 16], np.int32)
    codes, place = np.unique(codes, return_inverse=True)
    colours = (codes[:, None] >> [0, 8, 16]).astype(np.uint8)
    palette = np.resize(colours, (len(colours) // _MIN_SIDE + 1, _MIN_SIDE, 3))
    return _apply(palette, condition, image_name).reshape(-1, 3).take(place, axis=0)


def _apply(pixels: Pixels, condition: Condition, image_name: str) -> Pixels:
    import imagecorruptions

    height, width, _ = pixels.shape
    padding = [(0, max(0, _MIN_SIDE - height)), (0, max(0, _MIN_SIDE - width)), (0, 0)]
    seed = derive_seed(image_name, *condition) % 2**32
    own_seed = {"seed": seed} if condition.corruption in _OWN_GENERATOR else {}
    state = np.random.get_state()  # noqa: NPY002 - the library draws from the global generator
    np.random.seed(seed)  # noqa: NPY002
    try:
        corrupted: Pixels = imagecorruptions.corrupt(
            np.pad(pixels, padding, "edge"), condition.severity, condition.corruption, **own_seed
        )
    finally:
        np.random.set_state(state)  # noqa: NPY002
    return corrupted[:height, :width]
