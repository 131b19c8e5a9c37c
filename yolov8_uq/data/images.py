"""The one image reader. Whatever goes in, RGB uint8 comes out, upright as a viewer shows it."""

from collections.abc import Iterator
from contextlib import contextmanager
from os import PathLike
from pathlib import Path

import cv2
import numpy as np
from numpy.typing import NDArray
from PIL import ExifTags, Image, ImageFile, ImageOps

from yolov8_uq.errors import InputError, require

Pixels = NDArray[np.uint8]
"""[H, W, 3] RGB."""
ImageSource = str | PathLike[str] | Image.Image | np.ndarray

_HEIF_SUFFIXES = (".heic", ".heif")
IMAGE_SUFFIXES = frozenset(
    {".avif", ".bmp", ".jfif", ".jpeg", ".jpg", ".png", ".tif", ".tiff", ".webp", *_HEIF_SUFFIXES}
)
MAX_PIXELS = 2**28
_TOO_LARGE = f"has more than {MAX_PIXELS:,} pixels; scale it down, or cut it into tiles"
# Pillow's own limit lies below the 200 megapixels of some phones.
Image.MAX_IMAGE_PIXELS = Image.MAX_IMAGE_PIXELS and max(Image.MAX_IMAGE_PIXELS, MAX_PIXELS)
_QUARTER_TURNS = (5, 6, 7, 8)  # the EXIF orientations that swap width and height


def read_image(source: ImageSource) -> Pixels:
    if isinstance(source, np.ndarray):
        return _from_array(source)
    if isinstance(source, Image.Image):
        return _from_pillow(source)
    require(
        isinstance(source, str | PathLike),
        f"an image must be a path, an RGB array or a PIL image, not {type(source).__name__}",
    )
    with _opened(source) as image:
        if image.mode in ("RGB", "RGBA") and ";16" in str(image.tile):
            return _from_deep_colour(image, source)
        return _from_pillow(image)


def read_size(path: str | PathLike[str]) -> tuple[int, int]:
    """The width and height that `read_image` will give, from the file's header."""
    with _opened(path) as image:
        # Asking a PNG for EXIF data that it has not announced would decode it.
        has_exif = image.format != "PNG" or "exif" in image.info
        # Pillow reports a TIFF's size with the orientation already applied.
        turned = image.format != "TIFF" and has_exif and _orientation(image) in _QUARTER_TURNS
        return (image.height, image.width) if turned else image.size


def list_images(folder: Path) -> list[Path]:
    """The images below `folder`, sorted, leaving out hidden files such as macOS's `._a.jpg`."""
    depth = len(folder.parts)
    found = (
        path
        for path in folder.rglob("*")
        if path.suffix.lower() in IMAGE_SUFFIXES
        and not any(part.startswith(".") for part in path.parts[depth:])
    )
    return sorted(found, key=str)


@contextmanager
def _opened(path: str | PathLike[str]) -> Iterator[ImageFile.ImageFile]:
    if Path(path).suffix.lower() in _HEIF_SUFFIXES:
        import pillow_heif

        pillow_heif.register_heif_opener()
    try:
        with Image.open(path) as image:
            require(image.width * image.height <= MAX_PIXELS, _TOO_LARGE)
            yield image
    except FileNotFoundError:
        raise InputError(f"{path}: no such image file") from None
    except IsADirectoryError:
        raise InputError(f"{path}: is a folder; give the image files in it") from None
    except Image.DecompressionBombError:
        raise InputError(f"{path}: {_TOO_LARGE}") from None
    except InputError as error:
        raise InputError(f"{path}: {error}") from None
    except (OSError, SyntaxError, ValueError, EOFError, RuntimeError) as error:
        raise InputError(f"{path}: cannot be read as an image ({error})") from error


def _orientation(image: Image.Image) -> int:
    return image.getexif().get(ExifTags.Base.Orientation, 1)


def _from_pillow(image: Image.Image) -> Pixels:
    if _orientation(image) != 1:
        image = ImageOps.exif_transpose(image)
    require(image.mode != "F", "floating-point images have no fixed white; save them with 8 bits")
    if image.mode.startswith("I"):
        return _from_array(np.asarray(image).clip(0, 65535).astype(np.uint16))
    if image.mode == "P":  # Pillow warns when a transparent palette goes straight to RGB.
        image = image.convert("RGBA")
    return np.asarray(image if image.mode == "RGB" else image.convert("RGB"))


def _from_deep_colour(image: Image.Image, path: str | PathLike[str]) -> Pixels:
    """Pillow keeps only the high byte, which leaves a camera's 12 bits all but black."""
    image.load()  # to find damage
    bgr = cv2.imdecode(np.fromfile(path, np.uint8), cv2.IMREAD_ANYDEPTH | cv2.IMREAD_COLOR)
    return _from_pillow(image) if bgr is None or bgr.itemsize == 1 else _from_array(bgr[..., ::-1])


def _from_array(array: np.ndarray) -> Pixels:
    array = array[..., None] if array.ndim == 2 else array
    require(
        array.ndim == 3 and array.shape[2] in (1, 3, 4) and array.size,
        f"an image array must be [H, W], [H, W, 3] or [H, W, 4], not {list(array.shape)}",
    )
    if array.dtype == np.uint16:
        # Cameras store 8- and 12-bit data in 16-bit files without stretching it.
        white = next(white for white in (255, 4095, 65535) if array.max() <= white)
        array = np.rint(array * (255 / white)).astype(np.uint8)
    require(array.dtype == np.uint8, f"an image array must be uint8 or uint16, not {array.dtype}")
    return np.ascontiguousarray(array.repeat(3, axis=2) if array.shape[2] == 1 else array[..., :3])
