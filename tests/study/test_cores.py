"""Work after the network gives the same results however it is divided."""

import threading

import pandas as pd
import pytest
import torch

from benchmarks.features import features, generated_study
from yolov8_uq import hardware
from yolov8_uq.data.corruptions import CLEAN
from yolov8_uq.study.sweeps import sweep, threshold_variants


@pytest.fixture
def set_threads():
    before = torch.get_num_threads()
    yield torch.set_num_threads
    torch.set_num_threads(before)


@pytest.mark.parametrize(("ranks", "workers"), [(None, 4), ("3", 2)])
def test_each_core_gets_one_thread(ranks, workers, set_threads, monkeypatch):
    monkeypatch.setattr("os.sched_getaffinity", lambda _: range(6), raising=False)
    if ranks:
        monkeypatch.setenv("LOCAL_WORLD_SIZE", ranks)
    set_threads(before := 1 if ranks else 4)
    together = threading.Barrier(workers, timeout=30)

    def work(_):
        together.wait()
        return threading.get_ident(), torch.get_num_threads()

    idents, threads = zip(*hardware.on_all_cores(work, range(12)), strict=True)
    assert (len(set(idents)), set(threads), torch.get_num_threads()) == (workers, {1}, before)


def test_scores_and_sweeps_depend_on_neither_threads_nor_batches(
    tmp_path, set_threads, monkeypatch
):
    study = generated_study(tmp_path, 40)
    (method,) = study.methods

    def tables(threads):
        set_threads(threads)
        features(study)["The same with 500 resamples"]()
        variants = list(threshold_variants(method, CLEAN))[::13]
        return pd.read_csv(tmp_path / "results.csv"), sweep(method, CLEAN, variants)

    whole = tables(1)
    for constant in ("study.store._BATCH_ROWS", "study.sweeps._BATCH_ROWS"):
        monkeypatch.setattr(f"yolov8_uq.{constant}", 1)
    monkeypatch.setattr("yolov8_uq.metrics.pdq._LINES", 5000)
    assert method.store.batches(CLEAN, 1) == [[0], [1]]
    for ours, expected in zip(tables(3), whole, strict=True):
        pd.testing.assert_frame_equal(ours, expected, rtol=1e-6)
