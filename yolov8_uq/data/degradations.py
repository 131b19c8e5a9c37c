"""Random camera faults, from which a calibration learns how a detector fails.

None is one of the study's corruptions, so that a study remains a test on faults that are new.
Each takes RGB values from 0 to 1 and a strength from 0 to 1.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Self

import cv2
import numpy as np

from yolov8_uq.data.corruptions import shrunk
from yolov8_uq.data.dataset import Dataset
from yolov8_uq.data.images import Pixels

Rng = np.random.Generator
_TWO_FAULTS = 0.2


@dataclass(frozen=True, eq=False, kw_only=True)
class WithCopies(Dataset):
    """A data set followed by degraded copies of its images, with the same labels."""

    original: np.ndarray  # [images] the clean image that each shows
    fault: np.ndarray  # [images] counted from 1; 0 for a clean image
    image_size: int

    @classmethod
    def of(cls, dataset: Dataset, copies: int, image_size: int) -> Self:
        """The `copies` take the images and the faults in turn, for a network of `image_size`."""
        rng, clean = np.random.default_rng(0), np.arange(len(dataset))
        original = np.concatenate([clean, np.resize(rng.permutation(clean), copies)])
        faults = rng.permutation(np.arange(copies) % len(FAULTS)) + 1
        fields = vars(dataset.select(original.tolist()))
        return cls(
            **fields, original=original, fault=np.append(0 * clean, faults), image_size=image_size
        )

    def image(self, index: int) -> Pixels:
        pixels = super().image(index)
        if not self.fault[index]:
            return pixels
        rng = np.random.default_rng(index)
        return degrade(shrunk(pixels, self.image_size), self.fault[index] - 1, rng)


def degrade(pixels: Pixels, fault: int, rng: Rng) -> Pixels:
    """The image with this fault at a random strength, or sometimes with two weaker faults."""
    faults = {fault, int(rng.integers(len(FAULTS)))} if rng.random() < _TWO_FAULTS else {fault}
    values = pixels.astype(np.float32) / 255
    for index in sorted(faults):
        values = FAULTS[index](values, rng.random() ** len(faults), rng).clip(0, 1)
    return _bytes(values)


def _bytes(values: np.ndarray) -> Pixels:
    return np.asarray(cv2.convertScaleAbs(values, alpha=255), np.uint8)


def _smooth_field(values: np.ndarray, cells: int, rng: Rng) -> np.ndarray:
    """[H, W] smooth random values, mostly from 0 to 1."""
    coarse = rng.random((cells, cells), np.float32)
    return cv2.resize(coarse, values.shape[1::-1], interpolation=cv2.INTER_CUBIC)


def _dirt(values: np.ndarray, strength: float, rng: Rng) -> np.ndarray:
    spots = _smooth_field(values, int(rng.integers(10, 150)), rng)
    cover = ((spots - 1 + 0.5 * strength) * 8).clip(0, rng.uniform(0.6, 1))[..., None]
    return values + cover * (np.float32(rng.random()) - values)


def _haze(values: np.ndarray, strength: float, rng: Rng) -> np.ndarray:
    clear = (1 - 0.93 * strength) * (1 - rng.uniform(0, 0.5) * _smooth_field(values, 4, rng))
    return (values - (grey := np.float32(rng.uniform(0.3, 0.9)))) * clear[..., None] + grey


def _glare(values: np.ndarray, strength: float, rng: Rng) -> np.ndarray:
    """Stray light, overexposure, or a mixture of both."""
    stray = float(rng.random())
    return values * (1 + 3 * strength * (1 - stray)) + 0.6 * strength * stray


def _darkness(values: np.ndarray, strength: float, rng: Rng) -> np.ndarray:
    return _noise(values * 0.05**strength, 0.1 * float(rng.random()), rng)


def _colour_cast(values: np.ndarray, strength: float, rng: Rng) -> np.ndarray:
    saturation = 4 ** (strength * rng.uniform(-1, 1))
    mix = saturation * np.eye(3) + (1 - saturation) / 3
    return cv2.transform(values, mix * np.exp(0.5 * strength * rng.uniform(-1, 1, (3, 1))))


def _heat_shimmer(values: np.ndarray, strength: float, rng: Rng) -> np.ndarray:
    y, x = np.indices(values.shape[:2], np.float32)
    cells = int(rng.integers(30, 120))
    x, y = (axis + 12 * strength * (_smooth_field(values, cells, rng) - 0.5) for axis in (x, y))
    return cv2.remap(values, x, y, cv2.INTER_LINEAR, borderMode=cv2.BORDER_REFLECT)


def _defocus(values: np.ndarray, strength: float, rng: Rng) -> np.ndarray:
    return cv2.GaussianBlur(values, (0, 0), 0.5 + 7 * strength**1.5)


def _shake(values: np.ndarray, strength: float, rng: Rng) -> np.ndarray:
    """The camera moves in a line. The labels hold for the moment at which the exposure began."""
    length, angle = 3 + 32 * strength, rng.uniform(0, 2 * np.pi)
    path = np.outer(np.linspace(0, length, 80), [np.sin(angle), np.cos(angle)])
    reach = int(np.abs(path).max()) + 1
    kernel = np.zeros((2 * reach + 1,) * 2, np.float32)
    np.add.at(kernel, tuple(np.rint(path).astype(int).T + reach), 1 / len(path))
    return cv2.filter2D(values, -1, kernel)


def _low_resolution(values: np.ndarray, strength: float, rng: Rng) -> np.ndarray:
    size = values.shape[1::-1]
    smaller = [max(1, round(side / (1.2 * 5**strength))) for side in size]
    values = cv2.resize(values, smaller, interpolation=cv2.INTER_AREA)
    enlarging = cv2.INTER_NEAREST_EXACT if rng.random() < 0.7 else cv2.INTER_LINEAR
    return cv2.resize(values, size, interpolation=enlarging)


def _noise(values: np.ndarray, strength: float, rng: Rng) -> np.ndarray:
    """Sensor noise, of which a random part grows with the light."""
    noise = rng.standard_normal(values.shape, np.float32)
    with_light = float(rng.random()) ** 2
    noise *= np.sqrt(1 - with_light + 2 * with_light * values)
    return values + 0.4 * strength**1.5 * noise


def _dead_pixels(values: np.ndarray, strength: float, rng: Rng) -> np.ndarray:
    values = values.copy()
    dead = rng.integers(values.size, size=int(0.2 * strength**2 * values.size))
    values.flat[dead] = dead % 2
    return values


def _compression(values: np.ndarray, strength: float, rng: Rng) -> np.ndarray:
    quality = int(50 * 0.08**strength)
    _, file = cv2.imencode(".jpg", _bytes(values), [cv2.IMWRITE_JPEG_QUALITY, quality])
    return np.asarray(cv2.imdecode(file, cv2.IMREAD_COLOR), np.float32) / 255


# In the order in which light meets them. Blur, noise and low resolution are the commonest.
FAULTS: list[Callable[[np.ndarray, float, Rng], np.ndarray]] = [
    *(_haze, _heat_shimmer, _dirt, _glare, _darkness, _colour_cast),
    *(_defocus, _shake, _shake, _low_resolution, _low_resolution),
    *(_noise, _noise, _dead_pixels, _compression),
]
