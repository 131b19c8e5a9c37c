"""The one image reader. Whatever goes in, RGB uint8 comes out, upright as a viewer shows it."""

import hashlib
import os
from collections import deque
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from os import PathLike
from pathlib import Path

import cv2
import numpy as np
from numpy.typing import NDArray
from PIL import ExifTags, Image, ImageFile, ImageOps

from yolov8_uq.errors import InputError, require
from yolov8_uq.process import attribute_set, while_anyone_needs

Pixels = NDArray[np.uint8]
"""[H, W, 3] RGB."""
ImageSource = str | PathLike[str] | Image.Image | np.ndarray

_HEIF_SUFFIXES = (".heic", ".heif")
IMAGE_SUFFIXES = frozenset(
    {".avif", ".bmp", ".jfif", ".jp2", ".jpe", ".jpeg", ".jpeg2000", ".jpg", ".mpo", ".pgm"}
    | {".png", ".ppm", ".tif", ".tiff", ".webp", *_HEIF_SUFFIXES}
)
MAX_PIXELS = 2**28
_TOO_LARGE = f"has more than {MAX_PIXELS:,} pixels; scale it down, or cut it into tiles"
_QUARTER_TURNS = (5, 6, 7, 8)  # the EXIF orientations that swap width and height
_FULL_RANGE = 2**16 - 1


def read_image(source: ImageSource, white_level: int | None = None) -> Pixels:
    """`white_level` is the value of white in 16-bit images. It does not affect 8-bit images."""
    check_white_level(white_level)
    if isinstance(source, np.ndarray):
        return _from_array(source, white_level)
    if isinstance(source, Image.Image):
        return _from_pillow(source, white_level)
    require(
        isinstance(source, str | PathLike),
        f"an image must be a path, an RGB array or a PIL image, not {type(source).__name__}",
    )
    with _opened(source) as image:
        if image.mode in ("RGB", "RGBA") and ";16" in str(image.tile):
            # Pillow keeps only the high byte, which leaves a camera's 12 bits almost black.
            image.load()  # to find damage
            flags = cv2.IMREAD_ANYDEPTH | cv2.IMREAD_COLOR
            bgr = cv2.imdecode(np.fromfile(source, np.uint8), flags)
            if bgr is not None and bgr.itemsize == 2:
                return _from_array(bgr[..., ::-1], white_level)
        return _from_pillow(image, white_level)


def check_white_level(white_level: int | None) -> None:
    require(
        white_level is None or 1 <= white_level <= _FULL_RANGE,
        f"white_level must be from 1 to {_FULL_RANGE}, such as 4095 for 12 bits, not {white_level}",
    )


def read_size(path: str | PathLike[str]) -> tuple[int, int]:
    """The width and height that `read_image` will give, from the file's header."""
    with _opened(path) as image:
        # Asking a PNG for EXIF data that it has not announced would decode it.
        has_exif = image.format != "PNG" or "exif" in image.info
        # Pillow reports a TIFF's size with the orientation already applied.
        turned = image.format != "TIFF" and has_exif and _orientation(image) in _QUARTER_TURNS
        return (image.height, image.width) if turned else image.size


def pixel_digest(pixels: Pixels) -> str:
    """A short name for what an image shows, which a lossless copy has too."""
    digest = hashlib.sha256(repr(pixels.shape).encode())
    digest.update(np.ascontiguousarray(pixels).data)
    return digest.hexdigest()[:16]


def is_image(path: str) -> bool:
    return path[path.rfind(".") :].lower() in IMAGE_SUFFIXES


def list_images(folder: Path) -> list[Path]:
    """The images among `list_files(folder)`."""
    return [Path(file) for file in list_files(folder) if is_image(file)]


def list_files(folder: Path) -> list[str]:
    """The files below `folder`, sorted, leaving out hidden ones such as macOS's `._a.jpg`.

    Links to folders are followed, except links upwards, and each folder is listed once.
    """
    files, waiting, seen = [], deque([folder]), set()
    while waiting:
        if (real := (current := waiting.popleft()).resolve()) in seen:
            continue
        seen |= {real, *real.parents} if current == folder else {real}
        for entry in sorted(os.scandir(current), key=lambda entry: entry.name):
            if entry.name.startswith("."):
                continue
            if not (os.path.isdir(entry) if entry.is_symlink() else entry.is_dir()):
                files.append(entry.path.removeprefix(f".{os.sep}"))
            elif not entry.is_symlink():
                waiting.appendleft(Path(entry))
            elif Path(entry).resolve() not in real.parents:
                waiting.append(Path(entry))  # last, so that a folder keeps its own name
    return sorted(files)


@while_anyone_needs
def _our_pixel_limit() -> AbstractContextManager[None]:
    """Pillow's own limit lies below the 200 megapixels of some phones."""
    limit = Image.MAX_IMAGE_PIXELS
    return attribute_set(Image, "MAX_IMAGE_PIXELS", limit and max(limit, MAX_PIXELS))


@contextmanager
def _opened(path: str | PathLike[str]) -> Iterator[ImageFile.ImageFile]:
    try:
        with _our_pixel_limit(), _open(os.fspath(path)) as image:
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


def _open(path: str) -> ImageFile.ImageFile:
    if path.lower().endswith(_HEIF_SUFFIXES):
        import pillow_heif

        if pillow_heif.is_supported(path):  # Registering the plugin would change Pillow for all.
            heif: ImageFile.ImageFile = pillow_heif.HeifImageFile(path)
            return heif
    return Image.open(path)


def _orientation(image: Image.Image) -> int:
    return image.getexif().get(ExifTags.Base.Orientation, 1)


def _from_pillow(image: Image.Image, white_level: int | None) -> Pixels:
    if _orientation(image) != 1:
        image = ImageOps.exif_transpose(image)
    require(image.mode != "F", "floating-point images have no fixed white; save them with 8 bits")
    if image.mode.startswith("I"):
        return _from_array(np.asarray(image).clip(0, _FULL_RANGE).astype(np.uint16), white_level)
    if image.mode == "P":  # Pillow warns when a transparent palette goes straight to RGB.
        image = image.convert("RGBA")
    return np.asarray(image if image.mode == "RGB" else image.convert("RGB"))


def _from_array(array: np.ndarray, white_level: int | None) -> Pixels:
    array = array[..., None] if array.ndim == 2 else array
    require(
        array.ndim == 3 and array.shape[2] in (1, 3, 4) and array.size,
        f"an image array must be [H, W], [H, W, 3] or [H, W, 4], not {list(array.shape)}",
    )
    array = array[..., :3]
    if array.dtype == np.uint16:
        # Cameras store 8 to 14 bits in 16-bit files, and one image cannot tell how many.
        require(
            white_level or not 0 < array.max() < 2**14,
            f"the largest value of this 16-bit image is only {array.max()}; set white_level to "
            f"the value of white, such as 4095 for 12 bits or {_FULL_RANGE} for the full range",
        )
        levels = np.arange(_FULL_RANGE + 1) * (255 / (white_level or _FULL_RANGE))
        array = np.rint(levels.clip(max=255)).astype(np.uint8)[array]
    require(array.dtype == np.uint8, f"an image array must be uint8 or uint16, not {array.dtype}")
    return np.ascontiguousarray(array.repeat(3, axis=2) if array.shape[2] == 1 else array)
