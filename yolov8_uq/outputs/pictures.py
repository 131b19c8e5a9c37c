"""Drawing detections so that their uncertainty can be read at a glance."""

import math
from collections.abc import Sequence
from functools import cache
from importlib.util import find_spec
from pathlib import Path

import torch
from PIL import Image, ImageDraw, ImageFont

from yolov8_uq.calibration.spread import EdgeSpread
from yolov8_uq.data.images import Pixels
from yolov8_uq.ops.boxes import variances
from yolov8_uq.structures import Detections

# Sky blue and orange, from Okabe and Ito's palette for colour-blind readers.
ALEATORIC, EPISTEMIC, TRUTH = (86, 180, 233), (255, 150, 0), (0, 230, 140)
_SIDE_PX = (640, 1600)
_LEVEL = 0.9
_FULL_BAR_NATS = 2 * math.log(2)  # a toss-up between two classes
_INK, _PAPER = (255, 255, 255), (20, 20, 20)


def draw(
    pixels: Pixels,
    found: Detections,
    classes: Sequence[str],
    truth: torch.Tensor | None = None,
    close_up: bool = False,
    epistemic: bool = True,
) -> Image.Image:
    """Bands show where each edge may lie, and the bar under a label shows doubt about the class."""
    height, width, _ = pixels.shape
    zoom = min(max(height, width, _SIDE_PX[0]), _SIDE_PX[1]) / max(height, width)
    size = max(1, round(width * zoom)), max(1, round(height * zoom))
    picture = Image.fromarray(pixels).resize(size, Image.Resampling.BILINEAR, reducing_gap=2)
    pen, font = ImageDraw.Draw(picture, "RGBA"), _font(round(max(size) / (18 if close_up else 50)))

    boxes = (found.boxes * zoom).tolist()
    bands = [
        (margins, box, colour)
        for covariance, colour in (
            (found.aleatoric_cov, ALEATORIC),
            (found.epistemic_cov, EPISTEMIC),
        )
        for margins, box in zip(_margins(covariance, zoom), boxes, strict=True)
    ]
    for margins, box, colour in sorted(bands, key=lambda band: -sum(band[0])):
        _frame(pen, _grown(box, margins, 1), _grown(box, margins, -1), (*colour, 150))
    for box in boxes:
        pen.rectangle(box, outline=_INK, width=max(1, round(font.size / 10)))
    for box in [] if truth is None else (truth * zoom).tolist():
        pen.rectangle(box, outline=TRUTH, width=4)
    for row in reversed(range(len(found))):
        text = f"{' '.join(classes[int(found.labels[row])].split())} {found.scores[row]:.2f}"
        doubt = float(found.aleatoric_class[row]), float(found.epistemic_class[row])
        _label(pen, font, text, boxes[row], doubt, size[0])
    return picture if close_up else _with_legend(picture, font, epistemic)


def _margins(covariance: torch.Tensor, zoom: float) -> list[list[float]]:
    return (EdgeSpread(variances(covariance).sqrt()).half_width(_LEVEL) * zoom).tolist()


def _grown(box: list[float], margins: list[float], sign: int) -> list[int]:
    """The box with its edges moved outwards or inwards, but not past its middle."""
    x1, y1, x2, y2 = (
        e + sign * out * m for e, m, out in zip(box, margins, (-1, -1, 1, 1), strict=True)
    )
    x, y = (box[0] + box[2]) / 2, (box[1] + box[3]) / 2
    return [round(edge) for edge in (min(x1, x), min(y1, y), max(x2, x), max(y2, y))]


def _frame(
    pen: ImageDraw.ImageDraw, outer: list[int], inner: list[int], colour: tuple[int, ...]
) -> None:
    (x1, y1, x2, y2), (left, top, right, bottom) = outer, inner
    for a, b, c, d in (
        (x1, y1, x2, top),
        (x1, bottom, x2, y2),
        (x1, top, left, bottom),
        (right, top, x2, bottom),
    ):
        if a < c and b < d:
            pen.rectangle((a, b, c - 1, d - 1), fill=colour)


def _label(
    pen: ImageDraw.ImageDraw,
    font: ImageFont.FreeTypeFont,
    text: str,
    box: list[float],
    doubt: tuple[float, float],
    picture_width: int,
) -> None:
    unit = font.size / 4
    width, height = max(pen.textlength(text, font) + 2 * unit, 20 * unit), 6.5 * unit
    x, y = max(0, min(box[0], picture_width - width)), max(0, box[1] - height)
    pen.rectangle((x, y, x + width, y + height), fill=(*_PAPER, 200))
    pen.text((x + unit, y), text, _INK, font)
    for nats, colour in zip(doubt, (ALEATORIC, EPISTEMIC), strict=True):
        length = 20 * unit * nats / max(_FULL_BAR_NATS, sum(doubt))
        if length >= 0.5:
            pen.rectangle((x, y + 5 * unit, x + length, y + height), fill=colour)
        x += length


def _with_legend(
    picture: Image.Image, font: ImageFont.FreeTypeFont, epistemic: bool
) -> Image.Image:
    entries = [
        ("■ noise in the data", ALEATORIC),
        *([("■ model's doubt", EPISTEMIC)] if epistemic else []),
        ("bands: 90% of each edge; bars: class", _INK),
    ]
    gap = font.size
    width = gap / 2 + sum(font.getlength(text) + gap for text, _ in entries)
    page = Image.new(
        "RGB", (max(picture.width, round(width)), picture.height + round(2 * gap)), _PAPER
    )
    page.paste(picture, ((page.width - picture.width) // 2, 0))
    pen, x = ImageDraw.Draw(page), gap / 2
    for text, colour in entries:
        pen.text((x, picture.height + gap), text, colour, font, anchor="lm")
        x += font.getlength(text) + gap
    return page


@cache
def _font(size: int) -> ImageFont.FreeTypeFont:
    """Matplotlib's font, which covers most scripts, found without the cost of importing it."""
    package = find_spec("matplotlib")
    assert package is not None
    assert package.origin is not None
    return ImageFont.truetype(
        Path(package.origin).parent / "mpl-data/fonts/ttf/DejaVuSans.ttf", size
    )
