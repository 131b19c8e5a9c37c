import imagecorruptions
import numpy as np
import pytest

from tests.builders import blotches
from yolov8_uq import InputError
from yolov8_uq.data.corruptions import (
    BENCHMARK,
    CLEAN,
    CORRUPTIONS,
    SEVERITIES,
    Condition,
    conditions,
    corrupt,
    corrupted_size,
)

PIXELS = np.random.default_rng(0).integers(20, 200, (40, 56, 3), dtype=np.uint8)


def test_the_names_are_the_library_s():
    assert list(BENCHMARK) == imagecorruptions.get_corruption_names("common")
    assert list(CORRUPTIONS) == imagecorruptions.get_corruption_names("all")


@pytest.mark.parametrize("name", CORRUPTIONS)
def test_each_severity_changes_the_image_repeatably(name):
    state = np.random.get_state()[1:3]  # noqa: NPY002
    for severity in SEVERITIES:
        first, second = (corrupt(PIXELS, Condition(name, severity), "a") for _ in range(2))
        assert (first.shape, first.dtype) == (PIXELS.shape, np.uint8)
        assert np.array_equal(first, second)
        assert not np.array_equal(first, PIXELS)
    np.testing.assert_equal(np.random.get_state()[1:3], state)  # noqa: NPY002
    assert corrupt(PIXELS[:3, :5], Condition(name, 3), "a").shape == (3, 5, 3)


@pytest.mark.parametrize("name", ["gaussian_noise", "impulse_noise", "glass_blur"])
def test_each_image_has_its_own_noise(name):
    assert not np.array_equal(*(corrupt(PIXELS, Condition(name, 2), image) for image in "ab"))


@pytest.mark.parametrize("name", ["motion_blur", "gaussian_noise", "brightness"])
def test_an_enlarged_image_is_corrupted_as_strongly_as_the_original(name):
    pixels, condition = np.tile(PIXELS[:, :40], (1, 16, 1)), Condition(name, 3)
    large = pixels.repeat(5, 0).repeat(5, 1)
    assert np.array_equal(corrupt(large, condition, "a"), corrupt(pixels, condition, "a"))
    assert corrupt(large, condition, "a", 1280).shape == (80, 1280, 3)
    assert corrupt(large, CLEAN, "a") is large


def test_only_an_image_larger_than_both_640_px_and_the_input_shrinks():
    assert corrupted_size((640, 480), 96) == (640, 480)
    assert corrupted_size((1000, 480), 1024) == (1000, 480)
    assert corrupted_size((3000, 4000), 96) == (480, 640)
    assert corrupted_size((9000, 2)) == (640, 1)


def test_the_grid():
    assert conditions((), SEVERITIES) == [CLEAN]
    assert len(conditions(("thesis", "pixelate"), (0, *SEVERITIES))) == 21
    with pytest.raises(InputError, match="unknown corruption 'noise'"):
        conditions(("noise",), (1,))
    with pytest.raises(InputError, match="from 1 to 5"):
        conditions(("fog",), (6,))


@pytest.mark.parametrize("name", ["brightness", "saturate"])
@pytest.mark.parametrize("severity", [1, 5])
def test_corrupting_each_colour_once_gives_the_library_s_pixels(name, severity):
    for pixels in (blotches(), np.zeros((40, 50, 3), np.uint8)):
        expected = imagecorruptions.corrupt(pixels, severity, name)
        assert np.array_equal(corrupt(pixels, Condition(name, severity), "a"), expected)
