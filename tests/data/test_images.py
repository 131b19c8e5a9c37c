import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import cv2
import numpy as np
import pillow_heif
import pytest
from PIL import Image

from tests.builders import blotches
from yolov8_uq import InputError
from yolov8_uq.data.images import list_images, pixel_digest, read_image, read_size


@pytest.mark.parametrize(
    ("mode", "suffix"),
    [
        ("RGB", "jpg"),
        ("CMYK", "jpg"),
        ("P", "png"),
        ("RGBA", "png"),
        ("RGB", "BMP"),
        ("RGB", "jp2"),
        ("RGB", "mpo"),
    ],
)
def test_red_stays_red(tmp_path, mode, suffix):
    Image.new("RGB", (9, 7), (255, 0, 0)).convert(mode).save(file := tmp_path / f"rôt.{suffix}")
    assert list_images(tmp_path) == [file]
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
    assert read_image(file, white).tolist() == [[[0] * 3, [51] * 3, [255] * 3]]


@pytest.mark.parametrize("white", [4095, 65535])
@pytest.mark.parametrize("alpha", [[], [0]])
@pytest.mark.parametrize("suffix", ["png", "tif"])
def test_deep_colour_spans_black_to_white(tmp_path, white, alpha, suffix):
    bgr = np.array([[[0, white // 5, white, *alpha]]], np.uint16)
    cv2.imwrite(str(file := tmp_path / f"a.{suffix}"), bgr)
    assert read_image(file, white).tolist() == [[[255, 51, 0]]]


def test_no_pixel_changes_the_brightness_of_another():
    for brightest in (4095, 4096, 65535):
        assert read_image(np.array([[4000, brightest]], np.uint16), 4095)[0, :, 0].tolist() == [
            249,
            255,
        ]
    for brightest in (2**14, 65535):
        assert read_image(np.array([[257 * 9, brightest]], np.uint16))[0, 0, 0] == 9
    assert not read_image(np.zeros((2, 2), np.uint16)).any()


@pytest.mark.parametrize("brightest", [255, 1023, 4096, 2**14 - 1])
def test_fewer_than_16_bits_need_a_white_level(tmp_path, brightest):
    cv2.imwrite(str(file := tmp_path / "a.png"), np.array([[[0, 0, brightest, 65535]]], np.uint16))
    with pytest.raises(InputError, match=rf"a\.png: .*{brightest}; set white_level"):
        read_image(file)
    with pytest.raises(InputError, match="white_level must be"):
        read_image(file, 0)


def test_a_lossless_copy_has_the_same_pixel_digest(tmp_path):
    Image.fromarray(blotches()).save(tmp_path / "a.jpg")
    Image.open(tmp_path / "a.jpg").save(tmp_path / "b.png")
    a, b = map(read_image, list_images(tmp_path))
    assert pixel_digest(a) == pixel_digest(b) != pixel_digest(blotches())
    assert pixel_digest(a) != pixel_digest(a.reshape(1, -1, 3))


def test_importing_the_package_leaves_pillow_alone():
    code = "from PIL import Image; n = Image.MAX_IMAGE_PIXELS; import yolov8_uq.data.images"
    subprocess.run(
        [sys.executable, "-c", f"{code}; assert Image.MAX_IMAGE_PIXELS == n"], check=True
    )


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("suffix", ["jpg", "png", "tif"])
def test_threads_read_beyond_the_limit_of_pillow_and_restore_it(tmp_path, monkeypatch, suffix):
    Image.fromarray(blotches(64, 64)).save(file := tmp_path / f"a.{suffix}")
    monkeypatch.setattr(Image, "MAX_IMAGE_PIXELS", 100)
    with ThreadPoolExecutor(4) as pool:
        assert {image.shape for image in pool.map(read_image, [file] * 100)} == {(64, 64, 3)}
    assert Image.MAX_IMAGE_PIXELS == 100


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


def test_listing_follows_links_and_gives_each_image_once(tmp_path):
    for name in ("train/real/a.jpg", "elsewhere/b.jpg", "val/c.jpg"):
        (tmp_path / name).parent.mkdir(parents=True)
        (tmp_path / name).touch()
    links = {"alias": "real", "linked": "../elsewhere", "real/loop": "..", "up": "..", "me": "me"}
    for name, target in links.items():
        (tmp_path / "train" / name).symlink_to(target)
    (tmp_path / "elsewhere/back").symlink_to("../train")
    expected = [tmp_path / "train/linked/b.jpg", tmp_path / "train/real/a.jpg"]
    assert list_images(tmp_path / "train") == expected


def test_listing_skips_hidden_and_other_files(tmp_path):
    for name in ("b.JPG", "sub/a.png", "._b.JPG", ".ipynb_checkpoints/c.jpg", "notes.txt"):
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).touch()
    assert list_images(tmp_path) == [tmp_path / "b.JPG", tmp_path / "sub/a.png"]
