"""Random camera faults, from which a calibration learns how a detector fails.

They share no code with `corruptions`, so that a study under those remains a test on unseen faults.
Each takes RGB values from 0 to 1 and a strength from 0 to 1.
"""

from collections.abc import Callable

import cv2
import numpy as np

from yolov8_uq.data.images import Pixels

Rng = np.random.Generator
_TWO_FAULTS = 0.2


def degrade(pixels: Pixels, rng: Rng) -> Pixels:
    """The image with one random fault, or sometimes with two weaker ones."""
    values, count = pixels.astype(np.float32) / 255, 1 + (rng.random() < _TWO_FAULTS)
    for index in np.sort(rng.choice(len(_FAULTS), count, replace=False)):
        values = _FAULTS[index](values, rng.random() ** count, rng).clip(0, 1)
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
    """The camera moves in a line. The labels hold for any one moment of the exposure."""
    length, angle, start = 3 + 37 * strength, rng.uniform(0, 2 * np.pi), rng.random()
    path = np.outer(np.linspace(-start, 1 - start, 80) * length, [np.sin(angle), np.cos(angle)])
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
    _, file = cv2.imencode(
        ".jpg", _bytes(values), [cv2.IMWRITE_JPEG_QUALITY, int(50 * 0.08**strength)]
    )
    return np.asarray(cv2.imdecode(file, cv2.IMREAD_COLOR), np.float32) / 255


# In the order in which light meets them. Blur, noise and low resolution are the commonest.
_FAULTS: list[Callable[[np.ndarray, float, Rng], np.ndarray]] = [
    *(_haze, _heat_shimmer, _dirt, _glare, _darkness, _colour_cast),
    *(_defocus, _shake, _shake, _low_resolution, _low_resolution),
    *(_noise, _noise, _dead_pixels, _compression),
]
