"""Drawing detections with thin lines and small marks, so that the photo stays visible."""

import math
import unicodedata
from collections.abc import Iterator, Sequence
from itertools import product

import numpy as np
import torch
from PIL import Image, ImageDraw

from yolov8_uq.calibration.spread import EdgeSpread
from yolov8_uq.data.images import Pixels
from yolov8_uq.ops.boxes import sides, variances
from yolov8_uq.outputs.fonts import font_for, lettering
from yolov8_uq.structures import CalibratedDetections, Detections

Colour = tuple[int, int, int]
Box = Sequence[float]

# Sky blue, orange and pink stay distinct for colour-blind readers.
ALEATORIC, EPISTEMIC, MARGIN, TRUTH = (86, 180, 233), (255, 150, 0), (255, 110, 200), (0, 230, 140)
_KINDS = {"aleatoric": ALEATORIC, "epistemic": EPISTEMIC}
_INK, _PAPER = (255, 255, 255), (20, 20, 20)
_SIDE_PX = (640, 1600)
_LEVEL = 0.9
_SOLID_SCORE = 0.5
_FULL_BAR_NATS = 2 * math.log(2)  # two classes that are equally likely
_LABELS_FRACTION = 0.1  # Labels cover at most this much of a square on the longer side.
_NOTES = (
    f"Error bars: {_LEVEL:.0%} interval of an edge.",
    "Bar under a label: class uncertainty.",
    f"Dashed: score below {_SOLID_SCORE}.",
)


def draw(
    pixels: Pixels,
    found: Detections,
    classes: Sequence[str],
    truth: torch.Tensor | None = None,
    close_up: bool = False,
    epistemic: bool = True,
) -> Image.Image:
    """Error bars show where each edge may lie, and a label's bar the uncertainty of its class.

    A `close_up` has thicker lines and no legend.
    """
    height, width, _ = pixels.shape
    zoom = min(max(height, width, _SIDE_PX[0]), _SIDE_PX[1]) / max(height, width)
    size = max(1, round(width * zoom)), max(1, round(height * zoom))
    picture = Image.fromarray(pixels).resize(size, Image.Resampling.BILINEAR, reducing_gap=2)
    font_px = round(max(size) / (18 if close_up else 58))
    pen, line_px = ImageDraw.Draw(picture, "RGBA"), round(font_px / 10)

    fields = found.tensors()
    kinds = {kind: colour for kind, colour in _KINDS.items() if epistemic or kind != "epistemic"}
    reaches = {
        colour: EdgeSpread(variances(fields[f"{kind}_cov"]).sqrt()).half_width(_LEVEL)
        for kind, colour in kinds.items()
        if f"{kind}_cov" in fields
    }
    legend = [(f"■ {kind} uncertainty", colour) for kind, colour in kinds.items()]
    if isinstance(found, CalibratedDetections):
        reaches[MARGIN] = found.margin
        legend.append((f"■ calibrated {found.level:.0%} margin", MARGIN))

    boxes = (found.boxes * zoom).tolist()
    outlines = [
        (line, _INK, line_px)
        for box, score in zip(boxes, found.scores.tolist(), strict=True)
        for line in _outline(box, dash_px=0 if score >= _SOLID_SCORE else 4 * line_px)
    ]
    for box in [] if truth is None else (truth * zoom).tolist():
        outlines += [(line, TRUTH, line_px) for line in _outline(box)]
    is_large = (sides(found.boxes * zoom).amin(1) > 4 * font_px).tolist()
    bars = [
        (line, colour, line_px + large)
        for place, (colour, reach) in enumerate(reaches.items())
        for box, large, edges in zip(boxes, is_large, (reach * zoom).tolist(), strict=True)
        for line in _error_bars(box, edges, place - (len(reaches) - 1) / 2, 2 * line_px)
    ]
    _stroke(pen, outlines + bars)
    _place(picture, _labels(found, classes, font_px), (found.boxes * zoom).numpy())
    if close_up:
        return picture
    notes = [(note, _INK) for note in _NOTES]
    words = [(word, _INK) for word in _image_note(found).split()]
    return _with_footer(picture, [legend, notes, words], font_px)


def _outline(box: Box, dash_px: int = 0) -> list[Box]:
    """Horizontal and vertical lines, each as x1, y1, x2, y2."""

    def pieces(start: float, stop: float) -> list[tuple[float, float]]:
        starts = range(round(start), round(stop), 2 * dash_px) if dash_px else ()
        return [(at, min(at + dash_px, stop)) for at in starts] or [(start, stop)]

    x1, y1, x2, y2 = box
    across = [(a, y, b, y) for a, b in pieces(x1, x2) for y in (y1, y2)]
    return [*across, *((x, a, x, b) for a, b in pieces(y1, y2) for x in (x1, x2))]


def _error_bars(box: Box, reaches: Box, place: float, cap_px: int) -> Iterator[Box]:
    """A bar with two caps across each edge, `place` steps from the middle of that edge."""
    for edge, (position, reach) in enumerate(zip(box, reaches, strict=True)):
        start, stop = box[1 - edge % 2], box[3 - edge % 2]
        if reach >= cap_px / 2:  # A shorter bar would be a dot on the line.
            at = (start + stop) / 2 + place * min(4 * cap_px, (stop - start) / 2)
            ends = position - reach, position + reach
            caps = [(end, at - cap_px, end, at + cap_px) for end in ends]
            for a, b, c, d in [(ends[0], at, ends[1], at), *caps]:
                yield (b, a, d, c) if edge % 2 else (a, b, c, d)


def _stroke(pen: ImageDraw.ImageDraw, lines: list[tuple[Box, Colour, int]]) -> None:
    """Each line has a shadow, so that it shows on light and dark photos alike."""
    for shadow in (1, 0):
        for line, colour, width in lines:
            x1, y1, x2, y2 = (round(value) - width // 2 + shadow for value in line)
            fill = (*_PAPER, 170) if shadow else colour
            pen.rectangle((x1, y1, x2 + width - 1, y2 + width - 1), fill)


def _labels(found: Detections, classes: Sequence[str], font_px: int) -> Iterator[list[Image.Image]]:
    """For each box a label with class and score, and a shorter one with the score alone."""
    fields, unknown = found.tensors(), torch.zeros(len(found))
    nats = torch.stack([fields.get(f"{kind}_class", unknown) for kind in _KINDS], 1).nan_to_num()
    lengths = nats / nats.sum(1, keepdim=True).clamp(min=_FULL_BAR_NATS)
    columns = found.labels.tolist(), found.scores.tolist(), lengths.tolist()
    for label, score, bar in zip(*columns, strict=True):
        name = unicodedata.normalize("NFC", " ".join(classes[label].split()))
        name = name if name and font_for(name) else f"#{label}"
        words = [lettering(name, font_px), lettering(f"{score:.2f}", font_px)]
        yield [_label(words, bar), _label(words[1:], bar)]


def _label(words: list[Image.Image], bar: list[float]) -> Image.Image:
    """A full bar is as long as the score, which is the last word."""
    gap, top = round(words[0].height / 5), words[0].height
    label = Image.new("RGB", (gap + sum(word.width + gap for word in words), top + gap), _PAPER)
    x = gap
    for word in words:
        label.paste(_INK, (x, 0), word)
        x += word.width + gap
    x = 0
    for length, colour in zip(bar, _KINDS.values(), strict=True):
        start, x = x, x + round(length * (words[-1].width + 2 * gap))
        label.paste(colour, (start, top, x, top + gap))
    return label


def _place(picture: Image.Image, labels: Iterator[list[Image.Image]], boxes: np.ndarray) -> None:
    """Put each label at the free corner where it hides the least. Strong boxes choose first."""
    taken = np.zeros((picture.height, picture.width), bool)
    room = _LABELS_FRACTION * max(picture.size) ** 2
    for choices, (x1, y1, x2, y2) in zip(labels, boxes.tolist(), strict=True):
        for label in choices:
            width, height = label.size
            places = product((y1 - height, y2, y1, y2 - height), (x1, x2 - width))
            last = picture.height - height, picture.width - width
            corners = np.minimum(list(places), last).clip(0).round().astype(int).tolist()
            free = [(x, y) for y, x in corners if not taken[y : y + height, x : x + width].any()]
            if free and width * height <= room:
                x, y = free[_hidden(np.array(free), label.size, boxes).round(1).argmin()]
                picture.paste(label, (x, y))
                taken[max(0, y - 1) : y + height + 1, max(0, x - 1) : x + width + 1] = True
                room -= width * height
                break


def _hidden(corners: np.ndarray, size: tuple[int, int], boxes: np.ndarray) -> np.ndarray:
    """For a label at each corner, the sum over boxes of the fraction that it covers."""
    starts, stops = boxes[:, :2], boxes[:, 2:]
    common = np.minimum(corners[:, None] + size, stops) - np.maximum(corners[:, None], starts)
    return (common.clip(0) / (stops - starts).clip(1)).prod(2).sum(1)


def _image_note(found: Detections) -> str:
    if not isinstance(found, CalibratedDetections) or math.isnan(found.expected_misses):
        return ""
    misses = f"Expected misses: {found.expected_misses:.1f}"
    if found.out_of_range:
        return f"{misses}. ALARM: unlike anything calibrated on; do not trust these estimates."
    return misses + ". ALARM: unfamiliar image; estimates may be off." * found.unfamiliar


def _with_footer(
    picture: Image.Image, paragraphs: list[list[tuple[str, Colour]]], font_px: int
) -> Image.Image:
    gap, width = font_px // 2, max(picture.width, 24 * font_px)
    placed, y = [], picture.height - font_px
    for paragraph in paragraphs:
        x = width
        for text, colour in paragraph:
            mask = lettering(text, font_px)
            if x + mask.width > width:
                x, y = gap, y + font_px + gap
            placed.append((colour, (x, y), mask))
            x += mask.width + gap
    page = Image.new("RGB", (width, y + font_px + 2 * gap), _PAPER)
    page.paste(picture, ((width - picture.width) // 2, 0))
    for colour, corner, mask in placed:
        page.paste(colour, corner, mask)
    return page
