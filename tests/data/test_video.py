import cv2
import numpy as np
import pytest

from yolov8_uq.data.video import read_frames, write_video
from yolov8_uq.errors import InputError


def make_video(path, frames, rate=12.5):
    height, width, _ = frames[0].shape
    writer = cv2.VideoWriter(str(path), cv2.VideoWriter.fourcc(*"FFV1"), rate, (width, height))
    for frame in frames:
        writer.write(frame[..., ::-1].copy())
    writer.release()
    return path


COLOURS = [np.full((48, 64, 3), (250, 20 * step, 0), np.uint8) for step in range(10)]


def test_frames_keep_their_order_colours_and_rate(tmp_path):
    source = make_video(tmp_path / "a.avi", COLOURS).rename(tmp_path / "ü %03d.avi")
    assert np.array_equal(list(read_frames(source)), COLOURS)
    with write_video(copy := tmp_path / "é 100%d.mp4", like=source) as add:
        for frame in COLOURS:
            add(frame[:47])
    assert np.array(list(read_frames(copy))).mean((1, 2)) == pytest.approx(
        np.mean(COLOURS, (1, 2)), abs=8
    )
    assert cv2.VideoCapture(str(copy)).get(cv2.CAP_PROP_FPS) == 12.5
    assert set(tmp_path.iterdir()) == {source, copy}


def test_a_damaged_video_is_named(tmp_path, caplog):
    file = make_video(
        tmp_path / "a.avi", [*np.random.default_rng(0).integers(0, 255, (10, 48, 64, 3), np.uint8)]
    )
    file.write_bytes(file.read_bytes()[: file.stat().st_size // 2])
    assert 0 < len(list(read_frames(file))) < 10
    assert "of 10 frames" in caplog.text
    for contents in (b"", b"no video"):
        file.write_bytes(contents)
        with pytest.raises(InputError, match=r"a\.avi: cannot be read as a video"):
            list(read_frames(file))
