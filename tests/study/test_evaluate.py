import shutil
from dataclasses import replace
from unittest import mock

import numpy as np
import pandas as pd
import pytest
import torch
from PIL import Image

from tests.builders import assert_same_rows, find_blobs, lively_model
from yolov8_uq import Ensemble, ExternalDetector, InputError, Predictor, predictor, save_model
from yolov8_uq.data import chunks
from yolov8_uq.data.corruptions import CLEAN
from yolov8_uq.data.scenes import CLASSES
from yolov8_uq.metrics.scores import SCORES
from yolov8_uq.structures import Detections
from yolov8_uq.study.config import StudyConfig, StudyMethod
from yolov8_uq.study.evaluate import evaluate
from yolov8_uq.study.store import SampleStore
from yolov8_uq.study.study import Study
from yolov8_uq.study.sweeps import fusion_variants, sweep, threshold_variants
from yolov8_uq.uncertainty.measures import MEASURES
from yolov8_uq.uncertainty.rules import THESIS_FUSION


@pytest.fixture
def config(study_config):
    return study_config


@pytest.fixture
def passes(monkeypatch):
    """The number of images in each chunk that a study samples and stores."""
    original, calls = SampleStore.write, []

    def counted(self, condition, chunk, sampled):
        calls.append(len(sampled.ranked.image.unique()))
        return original(self, condition, chunk, sampled)

    monkeypatch.setattr(SampleStore, "write", counted)
    return calls


def test_the_tables_and_the_store(config, monkeypatch):
    original, corrupted = chunks.corrupt, []
    monkeypatch.setattr(chunks, "corrupt", lambda *a: corrupted.append(a[1:]) or original(*a))
    evaluate(config)
    assert len(corrupted) == len(set(corrupted)) == 2 * 35

    results = pd.read_csv(config.out / "results.csv")
    assert list(results) == ["method", "corruption", "severity", "metric", "value", "low", "high"]
    promised = {"map", "map50", "detections_per_image", "mean_diameter", *MEASURES, "box_nll"}
    promised |= {"coverage_50", "coverage_90", "coverage_95", "dece", "auroc_score", "pdq"}
    cells = dict(list(results.groupby(["method", "corruption", "severity"])))
    assert set(cells) == {(m, *c) for m in config.methods for c in (CLEAN, ("gaussian_noise", 2))}
    assert all(promised <= set(rows.metric) for rows in cells.values())
    bounded = results.dropna()
    assert ((bounded.low <= bounded.value) & (bounded.value <= bounded.high)).all()

    pdq = results[results.metric == "pdq"].set_index(["method", "corruption"]).value
    paired = pd.read_csv(config.out / "comparisons.csv").query(
        "metric == 'pdq' and corruption == 'clean'"
    )
    assert paired.value.item() == pytest.approx(
        pdq["pair", "clean"] - pdq["dropout", "clean"], abs=1e-6
    )

    samples = pd.read_parquet(Study.open(config.out).methods[1].store.folder / "samples")
    assert set(samples["sample"]) == {0, 1, 2}
    assert set(samples.corruption) == {"clean", "gaussian_noise"}
    assert samples.class_logits[0].shape == (3,)


def test_what_is_scored_is_what_the_predictor_returns(config):
    evaluate(config)
    for method in Study.open(config.out).methods:
        live = Detections.cat(
            config.pipelines()[method.name].predictor()(method.dataset.paths.tolist())
        )
        labelled = live[live.labels < len(CLASSES)]
        assert 0 < len(labelled) < len(live)
        assert_same_rows(method.judge(CLEAN).found, labelled, rtol=5e-3, atol=2e-3)


def test_a_killed_study_repeats_no_finished_work(config, passes, monkeypatch, tmp_path):
    original = chunks.corrupt

    def killed_at_the_first_corruption(pixels, condition, *_):
        if condition != CLEAN:
            raise KeyboardInterrupt
        return pixels

    monkeypatch.setattr(chunks, "corrupt", killed_at_the_first_corruption)
    with pytest.raises(KeyboardInterrupt):
        evaluate(config)
    monkeypatch.setattr(chunks, "corrupt", original)
    resumed = evaluate(config)
    assert sum(passes) == 2 * 2 * 35
    pd.testing.assert_frame_equal(resumed, evaluate(replace(config, out=tmp_path / "fresh")))


def test_changed_weights_pixels_or_settings_are_never_reused(config, passes, tmp_path):
    data, weights = shutil.copytree(config.data, tmp_path / "data"), tmp_path / "model.pt"
    save_model(lively_model(0, CLASSES), weights)
    config = replace(config, data=data, methods={}, weights=weights, corruptions=(), resamples=0)

    def images_run(**changes):
        passes.clear()
        evaluate(replace(config, **changes))
        return sum(passes)

    assert (images_run(), images_run(name="renamed"), images_run(nms_iou=0.5)) == (35, 0, 35)
    save_model(lively_model(1, CLASSES), weights)
    assert images_run() == 35
    shutil.copyfile(data / "images/val/val0001.bmp", data / "images/val/val0002.bmp")
    assert images_run() == 35


def test_a_condition_without_detections_has_empty_cells(config):
    results = evaluate(replace(config, confidence=0.999999, corruptions=(), fusion=THESIS_FUSION))
    assert results[results.metric.isin(MEASURES)].value.isna().all()
    assert "pair,clean,0,epistemic_box,,,\n" in (config.out / "results.csv").read_text()


def test_sweeps_come_from_the_store_alone_and_agree_with_a_fresh_study(
    config, tmp_path, monkeypatch
):
    config = replace(config, corruptions=(), methods={"dropout": config.methods["dropout"]})
    fresh = {
        "default": evaluate(config),
        "thesis": evaluate(replace(config, out=tmp_path / "a", fusion=THESIS_FUSION)),
        "0.7": evaluate(
            replace(config, out=tmp_path / "b", fusion=replace(config.fusion, iou=0.7))
        ),
    }
    monkeypatch.setattr(torch, "conv2d", None)
    monkeypatch.setattr(torch.nn.functional, "conv2d", None)
    (method,) = Study.open(config.out).methods
    table = sweep(method, CLEAN, [*fusion_variants(method), *threshold_variants(method, CLEAN)])
    assert set(table.samples) == {2, 3}
    for setting, results in fresh.items():
        row, expected = (
            table[(table.setting == setting) & (table.samples == 3)],
            results.set_index("metric").value,
        )
        for metric in ("detections_per_image", "recall", *MEASURES):
            assert row[metric].item() == pytest.approx(expected[metric], rel=1e-4)
    by_confidence = table[table.knob == "confidence"]
    assert by_confidence.setting.astype(float).min() == config.confidence
    assert by_confidence.detections_per_image.is_monotonic_decreasing


def test_mistakes_stop_before_anything_is_written(config, members, tmp_path):
    save_model(lively_model(classes=("x", "y"), aleatoric=None), other := tmp_path / "other.pt")
    for method, message in [
        (StudyMethod(), "weights is needed"),
        (StudyMethod(weights=(members[0], members[0])), "given twice"),
        (StudyMethod(weights=(members[0], other)), "other classes"),
        (StudyMethod(weights=other), "no class named 'disc'"),
        (StudyMethod(weights=other, aleatoric_fallback=False), "no aleatoric head"),
        (StudyMethod(weights=members[0], samples=20), "no dropout"),
    ]:
        with pytest.raises(InputError, match=message):
            evaluate(replace(config, methods={"m": method}))
    assert not config.out.exists()


@pytest.fixture
def small(config, members):
    return replace(config, methods={}, weights=members, corruptions=(), resamples=9, max_boxes=5)


def moved(function, field, change):
    def edited(*arguments):
        result = function(*arguments)
        return replace(result, **{field: getattr(result, field) + change})

    return edited


@pytest.mark.parametrize(
    ("place", "edit"),
    [
        ((Ensemble, "forward"), lambda f: moved(f, "boxes", 0.2)),
        ((Ensemble, "forward"), lambda f: moved(f, "aleatoric_cov", 0.5)),
        ((predictor, "fuse_by_label"), lambda f: moved(f, "scores", 0.01)),
    ],
)
def test_an_edit_to_the_code_is_noticed_and_undoing_it_costs_nothing(small, passes, place, edit):
    first = evaluate(small)
    with mock.patch.object(*place, edit(getattr(*place))):
        evaluate(small)
        evaluate(small)
    assert sum(passes) == 2 * 35
    pd.testing.assert_frame_equal(evaluate(small), first)
    assert sum(passes) == 2 * 35


def test_methods_accumulate_by_name(small, members, passes, tmp_path):
    first = evaluate(replace(small, name="pair", corruptions="pixelate", severities=1))
    both = evaluate(replace(small, name="alone", weights=members[0]))
    pd.testing.assert_frame_equal(both[both.method == "pair"], first)
    assert both.groupby("method").corruption.nunique().to_dict() == {"pair": 2, "alone": 1}
    paired = pd.read_csv(small.out / "comparisons.csv").query("method != other_method")
    assert set(paired.corruption) == {"clean"}
    assert sum(passes) == 3 * 35
    again = evaluate(replace(small, name="alone", weights=members[1], resamples=5))
    assert again.method.unique().tolist() == ["pair", "alone"]
    assert again.value.tolist() != both.value.tolist()


def test_other_pixels_of_equal_file_size_are_noticed(small, tmp_path):
    small = replace(small, data=shutil.copytree(small.data, tmp_path / "data"))
    evaluate(replace(small, name="before"))
    shutil.copyfile(*(small.data / f"images/val/val000{index}.bmp" for index in (1, 2)))
    with pytest.raises(InputError, match="has changed"):
        Study.open(small.out)
    assert set(evaluate(replace(small, name="after")).method) == {"after"}


def test_a_large_image_is_corrupted_as_a_small_one_is(tmp_path):
    detector, scores = ExternalDetector(find_blobs, CLASSES, image_size=640), []
    for zoom in (1, 2):
        (root := tmp_path / str(zoom)).mkdir()
        pixels = np.zeros((480 * zoom, 640 * zoom, 3), np.uint8)
        pixels[100 * zoom : 140 * zoom, 200 * zoom : 240 * zoom, 0] = 255
        Image.fromarray(pixels).save(root / "a.png")
        (root / "a.txt").write_text(f"0 {220 / 640} 0.25 {40 / 640} {40 / 480}")
        (root / "data.yaml").write_text("val: .\nnames: [disc, square]")
        config = StudyConfig(
            data=root, out=tmp_path / f"out{zoom}", corruptions="motion_blur", severities=5
        )
        results = evaluate(config, predictors={"blobs": Predictor(detector)})
        scores.append(results.query("severity == 5").set_index("metric").value)
    assert scores[1]["map"] == scores[0]["map"] < 1
    assert scores[1]["mean_diameter"] == pytest.approx(2 * scores[0]["mean_diameter"])


def test_a_file_of_the_user_s_is_not_replaced(small):
    small.out.mkdir()
    (small.out / "results.csv").write_text("epoch,time\n")
    with pytest.raises(InputError, match=r"results\.csv: was not written by"):
        evaluate(small)
    assert [file.name for file in small.out.iterdir()] == ["results.csv"]


def test_a_kept_method_gets_a_new_metric(small, members, monkeypatch):
    def found(judgement, bootstrap):
        return {"found": bootstrap.total(judgement.found.image) / bootstrap.images}

    evaluate(replace(small, name="pair"))
    monkeypatch.setattr("yolov8_uq.study.scoring.SCORES", [*SCORES, found])
    results = evaluate(replace(small, name="alone", weights=members[0]))
    scores = results.query("method == 'pair'").set_index("metric").value
    assert scores["found"] == scores["detections_per_image"] > 0


def test_a_data_set_may_be_named_by_its_folder_or_by_its_file(small, passes):
    first = evaluate(small)
    again = evaluate(replace(small, data=small.data / "annotations/instances_val.json"))
    pd.testing.assert_frame_equal(again, first)
    assert sum(passes) == 35
