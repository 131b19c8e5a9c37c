"""The table of every detection and object."""

import io
import pickle
from dataclasses import replace

import numpy as np
import pandas as pd
import pytest

from tests.builders import find_blobs, make_boxes, make_dataset, make_detections, make_truth
from yolov8_uq import ExternalDetector, Predictor
from yolov8_uq.data.corruptions import CLEAN
from yolov8_uq.data.scenes import CLASSES
from yolov8_uq.metrics.judgement import Judgement
from yolov8_uq.study.config import StudyConfig
from yolov8_uq.study.evaluate import evaluate
from yolov8_uq.study.results import match_rows
from yolov8_uq.uncertainty.measures import MEASURES


def test_each_outcome_has_its_row():
    truth = make_truth([[0, 0, 10, 10], [50, 50, 99, 99], [20, 0, 30, 9]], crowd=[0, 1, 0])
    data = replace(make_dataset(truth, 1), paths=np.array(["caf\udce9.jpg"]))
    boxes = make_boxes([[0, 0, 10, 8], [60, 60, 70, 70], [0, 30, 9, 40]], [0.9, 0.8, 0.7])

    def rows(found):
        sent = pickle.dumps(match_rows("m", CLEAN, Judgement.of(make_detections(found), data)))
        return pd.read_parquet(io.BytesIO(pickle.loads(sent)))

    table = rows(boxes)
    assert table.outcome.tolist() == ["correct", "ignored", "wrong", "crowd", "missed"]
    assert table.annotation.fillna("").tolist() == ["1", "", "", "2", "3"]
    assert table.loc[0, ["iou", "y2", "object_y2"]].tolist() == pytest.approx([0.8, 8, 10])
    assert table[["score", *MEASURES]].notna().all(axis=1).tolist() == [True] * 3 + [False] * 2
    assert set(table.file) == {r"caf\udce9.jpg"}
    assert rows(boxes[:0]).outcome.tolist() == ["missed", "crowd", "missed"]


def test_it_gives_the_studys_scores_as_methods_are_added_and_replaced(scenes, tmp_path):
    config, file = StudyConfig(data=scenes, out=tmp_path, resamples=0), tmp_path / "matches.parquet"

    def run(name, confidence):
        predictor = Predictor(ExternalDetector(find_blobs, CLASSES, 96), confidence=confidence)
        scores = evaluate(config, None, {name: predictor}).set_index(["method", "metric"]).value
        table = pd.read_parquet(file)
        assert set(table.method) == set(scores.index.get_level_values(0))
        for method, outcomes in table.groupby("method").outcome:
            correct, missed, wrong = ((outcomes == n).sum() for n in ("correct", "missed", "wrong"))
            assert correct / (correct + missed) == pytest.approx(scores[method, "recall"])
            assert correct / (correct + wrong) == pytest.approx(scores[method, "precision"])

    run("a", 0.25)
    run("=b", 0.25)
    run("a", 0.8)
    file.unlink()
    run("=b", 0.5)
