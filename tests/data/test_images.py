import cv2
import numpy as np
import pillow_heif
import pytest
from PIL import Image

from tests.builders import blotches
from yolov8_uq import InputError
from yolov8_uq.data.images import list_images, read_image, read_size


@pytest.mark.parametrize(
    ("mode", "suffix"),
    [("RGB", "jpg"), ("CMYK", "jpg"), ("P", "png"), ("RGBA", "png"), ("RGB", "BMP")],
)
def test_red_stays_red(tmp_path, mode, suffix):
    Image.new("RGB", (9, 7), (255, 0, 0)).convert(mode).save(file := tmp_path / f"rôt.{suffix}")
    assert read_image(file).shape == (7, 9, 3)
    assert np.abs(read_image(file).astype(int) - [255, 0, 0]).max() <= 2


@pytest.mark.parametrize(
    ("dtype", "white"), [(np.uint8, 255), (np.uint16, 4095), (np.uint16, 65535)]
)
@pytest.mark.parametrize("suffix", ["png", "tif"])
def test_grey_of_any_depth_spans_black_to_white(tmp_path, dtype, white, suffix):
    Image.fromarray(np.array([[0, white // 5, white]], dtype)).save(
        file := tmp_path / f"a.{suffix}"
    )
    assert read_image(file).tolist() == [[[0] * 3, [51] * 3, [255] * 3]]


@pytest.mark.parametrize("white", [4095, 65535])
@pytest.mark.parametrize("alpha", [[], [0]])
@pytest.mark.parametrize("suffix", ["png", "tif"])
def test_deep_colour_spans_black_to_white(tmp_path, white, alpha, suffix):
    bgr = np.array([[[0, white // 5, white, *alpha]]], np.uint16)
    cv2.imwrite(str(file := tmp_path / f"a.{suffix}"), bgr)
    assert read_image(file).tolist() == [[[255, 51, 0]]]


@pytest.mark.filterwarnings("ignore::PIL.Image.DecompressionBombWarning")
@pytest.mark.parametrize("side", [17_000, 60_000])
def test_a_huge_image_is_refused_from_its_header(tmp_path, side):
    (file := tmp_path / "a.png").write_bytes(b"P5 %d %d 255 " % (side, side))
    with pytest.raises(InputError, match=r"a\.png: has more than 268,435,456 pixels"):
        read_image(file)
    file.write_bytes(b"P5 16320 12240 255 ")  # a phone's 200 megapixels
    assert read_size(file) == (16320, 12240)


@pytest.mark.parametrize("suffix", ["jpg", "png", "tif", "webp", "avif", "HEIC"])
def test_exif_orientation_is_applied(tmp_path, suffix):
    pillow_heif.register_heif_opener()
    stored, exif = np.zeros((32, 64, 3), np.uint8), Image.Exif()
    stored[:16, :16], exif[0x0112] = 255, 6  # To be turned clockwise: top left goes to top right.
    Image.fromarray(stored).save(file := tmp_path / f"a.{suffix}", exif=exif.tobytes())
    assert read_size(file) == (32, 64)
    assert read_image(file).shape == (64, 32, 3)
    assert read_image(file)[4, 28].min() > 200 > read_image(file)[4, 4].max()


def test_truncated_files_are_named_and_trailing_bytes_accepted(tmp_path):
    Image.fromarray(blotches(200, 200)).save(file := tmp_path / "a.jpg")
    whole, pixels = file.read_bytes(), read_image(file)
    file.write_bytes(whole + b"trailer")
    assert np.array_equal(read_image(file), pixels)
    file.write_bytes(cut := whole[: len(whole) * 6 // 10])
    with pytest.raises(InputError, match=r"a\.jpg: .*truncated"):
        read_image(file)
    assert file.read_bytes() == cut


def test_listing_skips_hidden_and_other_files(tmp_path):
    for name in ("b.JPG", "sub/a.png", "._b.JPG", ".ipynb_checkpoints/c.jpg", "notes.txt"):
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).touch()
    assert list_images(tmp_path) == [tmp_path / "b.JPG", tmp_path / "sub/a.png"]
