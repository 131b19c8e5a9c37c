import os
from dataclasses import replace

import numpy as np
import pytest
import torch
from PIL import Image

from yolov8_uq import InputError
from yolov8_uq.data.augment import AugmentConfig, Example, augment
from yolov8_uq.data.dataset import Dataset, Object, Record
from yolov8_uq.data.letterbox import GREY
from yolov8_uq.data.loader import TrainingBatches, Workers

SAME_COLOURS = AugmentConfig(hue=0, saturation=0, value=0, pixel=0, mosaic_off_epochs=1)


@pytest.fixture
def batches(tmp_path):
    """Eight flat images, each of its own red, in batches of four for three epochs."""
    records = []
    for index in range(8):
        Image.new("RGB", (80, 60), (130 + 15 * index, 0, 0)).save(file := tmp_path / f"{index}.png")
        objects = [
            Object(-5, 10, 60, 50, 0),
            Object(9, 9, 9, 30, 1),
            Object(0, 0, 80, 60, 1, crowd=True),
        ]
        records.append(Record(file, index, (80, 60), objects))
    return TrainingBatches(
        Dataset.from_records(tmp_path, records, "ab"), SAME_COLOURS, 64, 4, 3, seed=0
    )


def reds(image):
    """Which images fill more than a blended seam of it."""
    values, counts = image[image[..., 1] == 0][:, 0].unique(return_counts=True)
    return set(values[counts > 70].tolist())


@pytest.mark.parametrize("tiles", [1, 4])
@pytest.mark.parametrize("seed", range(10))
def test_boxes_follow_their_pixels(tiles, seed):
    examples = []
    for label in range(tiles):
        pixels = np.zeros((48, 64, 3), np.uint8)
        pixels[8:30, 12:44] = [(255, 0, 0), (0, 255, 0), (0, 0, 255), (255, 255, 0)][label]
        examples.append(Example(pixels, np.array([[12.0, 8, 44, 30]]), np.array([label])))
    result = augment(examples, 64, SAME_COLOURS, np.random.default_rng(seed))
    for box, label in zip(result.boxes, result.labels, strict=True):
        y, x = ((result.pixels > 127) == (examples[label].pixels[9, 13] > 127)).all(2).nonzero()
        assert box == pytest.approx([x.min(), y.min(), x.max() + 1, y.max() + 1], abs=0.75)


def test_colour_changes_keep_red_red_and_repeat_with_the_seed():
    red = Example(np.full((64, 64, 3), (200, 0, 0), np.uint8), np.zeros((0, 4)), np.zeros(0))
    config = AugmentConfig(scale=0, translate=0, pixel=0)
    results = [augment([red], 64, config, np.random.default_rng(s)).pixels[9, 9] for s in range(8)]
    assert all(pixel.argmax() == 0 for pixel in results)
    assert len({tuple(pixel) for pixel in results}) == 8

    noisy = red._replace(pixels=np.random.default_rng(0).integers(0, GREY, (64, 64, 3), np.uint8))
    plain, first, second = (
        augment(
            [noisy], 64, replace(SAME_COLOURS, scale=0, pixel=p), np.random.default_rng(0)
        ).pixels
        for p in (0, 1, 1)
    )
    assert np.array_equal(first, second)
    assert not np.array_equal(first, plain)


def test_mosaic_is_off_for_the_last_epochs_also_in_workers(batches):
    loaded = list(Workers(batches, [(step, 0) for step in range(6)], count=2))
    counts = [max(len(reds(image)) for image in batch.pixels) for batch in loaded]
    assert min(counts[:4]) > 1
    assert counts[4:] == [1, 1]
    assert len({red for batch in loaded[4:] for image in batch.pixels for red in reds(image)}) == 8
    assert all(
        torch.equal(batch.pixels, batches[step, 0].pixels) for step, batch in enumerate(loaded)
    )


def test_the_seed_and_the_epoch_change_order_and_augmentation(batches):
    plain = replace(batches, config=replace(SAME_COLOURS, mosaic=0))
    variants = plain[0, 0], plain[2, 0], replace(plain, seed=1)[0, 0]
    assert len({tuple(max(reds(image)) for image in batch.pixels) for batch in variants}) == 3
    assert len({batch.targets.boxes.sum().item() for batch in variants}) == 3


def test_shards_add_up_to_the_batch(batches):
    halves = [replace(batches, shards=2)[1, shard].pixels for shard in (0, 1)]
    assert torch.equal(torch.cat(halves), batches[1, 0].pixels)


def test_crowds_and_flat_boxes_are_not_learned(batches):
    assert batches[0, 0].targets.labels.unique().tolist() == [0]
    assert batches.dataset.trainable_boxes() == 8


def test_a_worker_s_input_error_arrives_as_one_line(batches, tmp_path):
    (tmp_path / "3.png").write_bytes(b"not an image")
    with pytest.raises(InputError, match=r"^\S+3\.png: cannot be read[^\n]*$"):
        list(Workers(batches, [(4, 0), (5, 0)], count=1))


class ProcessIds:
    def __getitem__(self, key):
        return os.getpid()


def test_reused_workers_are_started_once():
    workers = Workers(ProcessIds(), [0], count=1, reused=True)
    assert list(workers) == list(workers) != [os.getpid()]
