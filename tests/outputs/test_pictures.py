from dataclasses import replace

import numpy as np
import pytest
import torch
from fontTools.fontBuilder import FontBuilder
from fontTools.pens.ttGlyphPen import TTGlyphPen
from scipy import ndimage

from tests.builders import make_boxes, make_detections
from yolov8_uq import TTA, Predictor, load_model
from yolov8_uq.outputs import fonts, pictures
from yolov8_uq.outputs.pictures import ALEATORIC, EPISTEMIC, draw
from yolov8_uq.structures import CalibratedDetections

GREY = np.full((640, 640, 3), 128, np.uint8)


def drawn(found, classes="abc", **options):
    return np.asarray(draw(GREY, found, classes, **options))


def one_box(score=0.9, sigma=0.0):
    return make_detections(make_boxes([[200, 200, 500, 500]], [score]), sigma=sigma)


def test_error_bars_span_each_edge_s_90_percent_interval():
    found = one_box(sigma=torch.tensor([20.0, 0, 5, 0]))
    found = replace(found, epistemic_cov=torch.diag(torch.tensor([0, 0, 0, 100.0]))[None])
    below_label = drawn(found)[210:640]
    columns = (below_label == ALEATORIC).all(2).any(0).nonzero()[0]
    rows = (below_label == EPISTEMIC).all(2).any(1).nonzero()[0] + 210
    bars = columns[columns < 350], columns[columns > 350], rows
    for bar, edge, sigma in zip(bars, (200, 500, 500), (20, 5, 10), strict=True):
        assert bar[[0, -1]] == pytest.approx([edge - 1.645 * sigma, edge + 1.645 * sigma], abs=1.5)


def test_a_weak_box_is_dashed():
    solid, dashed = ((drawn(one_box(score))[500, 200:500] == 255).mean() for score in (0.6, 0.4))
    assert solid == 1
    assert 0.4 < dashed < 0.7


def test_labels_never_touch_and_a_crowd_stays_visible():
    corners = torch.rand(120, 2, generator=torch.Generator().manual_seed(0)) * 580
    boxes = torch.cat([corners, corners + 50], 1)
    picture = drawn(make_detections(make_boxes(boxes, [0.9] * 120), sigma=4.0), ["person"])[:640]
    assert (picture != GREY).any(2).mean() < 0.3
    labels, count = ndimage.label(ndimage.binary_fill_holes((picture == 20).all(2)))
    heights = {rows.stop - rows.start for rows, _ in ndimage.find_objects(labels)}
    assert count > 30
    assert max(heights) < 20  # one line of 11 px text


def test_a_crowded_photo_stays_visible(assets, coco_weights):
    predictor = Predictor(TTA(load_model(coco_weights)))
    (found,) = predictor(assets / "data/coco-mini/images/val2017/000000336232.jpg")
    assert len(found) > 20
    assert (drawn(found, predictor.classes)[:427] != GREY[:427]).any(2).mean() < 0.3


def test_a_long_footer_wraps_below_the_photo(monkeypatch):
    plain = drawn(one_box())
    monkeypatch.setattr(pictures, "_image_note", lambda _: "2.5 expected misses. " * 9)
    with_footer = drawn(one_box())
    assert with_footer.shape[0] >= plain.shape[0] + 2 * 11
    assert np.array_equal(with_footer[:640], plain[:640])


def test_an_alarm_is_written_below_the_photo():
    fitted = dict(confidence=torch.ones(1), edge_scale=torch.ones(1, 4), margin=torch.ones(1, 4))
    found = CalibratedDetections(**one_box().tensors(), **fitted, degrees_of_freedom=4, level=0.9)
    plain, with_footer = drawn(found), drawn(replace(found, expected_misses=2, out_of_range=True))
    assert with_footer.shape[0] >= plain.shape[0] + 11
    assert np.array_equal(with_footer[:640], plain[:640])


@pytest.mark.parametrize("name", ["猫", "고양이", "कमल"])
def test_a_name_needs_a_font_or_becomes_its_number(name, tmp_path, monkeypatch):
    pen = TTGlyphPen(None)
    pen.moveTo((0, 0))
    pen.lineTo((900, 0))
    pen.lineTo((450, 800))
    pen.closePath()
    builder = FontBuilder(1000)
    builder.setupGlyphOrder([".notdef", "triangle"])
    builder.setupCharacterMap(dict.fromkeys(map(ord, name), "triangle"))
    builder.setupGlyf({".notdef": TTGlyphPen(None).glyph(), "triangle": pen.glyph()})
    builder.setupHorizontalMetrics({".notdef": (1000, 0), "triangle": (1000, 0)})
    builder.setupHorizontalHeader(ascent=800, descent=-200)
    builder.setupNameTable({"familyName": "Triangles", "styleName": "Regular"})
    builder.save(file := str(tmp_path / "triangles.ttf"))

    for installed in ([], [file]):
        monkeypatch.setattr(fonts, "_fonts", lambda more=installed: [fonts._default_font(), *more])
        fonts.font_for.cache_clear()
        as_number = np.array_equal(drawn(one_box(), [name]), drawn(one_box(), ["#0"]))
        assert as_number == (not installed)
    assert np.asarray(fonts.lettering(name, 11)).any()  # The missing glyph would be blank.
    fonts.font_for.cache_clear()
