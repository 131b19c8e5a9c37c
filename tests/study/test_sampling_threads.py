"""While the main thread of a study samples, other threads read and write."""

import threading

import pytest

from yolov8_uq import InputError, Predictor
from yolov8_uq.data.chunks import Chunks, one_ahead
from yolov8_uq.data.corruptions import CLEAN
from yolov8_uq.data.formats import load_dataset
from yolov8_uq.hardware import World
from yolov8_uq.study.sampling import fill_stores
from yolov8_uq.study.store import SampleStore


def test_the_next_item_is_made_meanwhile_and_its_error_reaches_the_caller():
    second_made = threading.Event()

    def items():
        yield 0
        second_made.set()
        yield 1
        raise InputError("third")

    stream = one_ahead(items())
    assert next(stream) == 0
    assert second_made.wait(10)
    assert next(stream) == 1
    with pytest.raises(InputError, match="third"):
        next(stream)


def test_a_failure_to_store_the_last_chunk_is_raised(scenes, model, tmp_path, monkeypatch):
    chunks, predictor, threads = Chunks(load_dataset(scenes, "val")), Predictor(model), []
    store, write = SampleStore(tmp_path, len(chunks)), SampleStore.write

    def failing(self, condition, number, sampled):
        threads.append(threading.current_thread())
        if number == len(chunks) - 1:
            raise OSError("disk full")
        write(self, condition, number, sampled)

    monkeypatch.setattr(SampleStore, "write", failing)
    monkeypatch.setattr("yolov8_uq.study.sampling._TIMED_IMAGES", 1)
    with pytest.raises(OSError, match="disk full"):
        fill_stores({store: predictor}, chunks, [CLEAN], World(predictor.device), workers=0)
    assert store.has(CLEAN, 0)
    assert threading.main_thread() not in threads
