import signal
import subprocess
import sys
from dataclasses import replace

import pandas as pd
import pytest
import torch
import yaml
from filelock import FileLock
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from tests.builders import blotches, lively_model
from tests.training.conftest import assert_identical, weights_of
from yolov8_uq import InputError, MCDropout, Predictor, load_model, save_model
from yolov8_uq.commands.arguments import parse
from yolov8_uq.data.scenes import CLASSES, write_scenes
from yolov8_uq.model.dropout import DropoutSettings
from yolov8_uq.settings import plain
from yolov8_uq.training import step
from yolov8_uq.training.config import TrainConfig
from yolov8_uq.training.loop import train
from yolov8_uq.training.losses import AleatoricConfig
from yolov8_uq.training.optim import OptimizerConfig
from yolov8_uq.uncertainty.methods import MethodConfig

KILLED_WHILE_SAVING = """
import os, pathlib, signal, sys, torch
from yolov8_uq.commands.main import main
rename, saves = pathlib.Path.replace, []
def die_half_way_through_the_second(partial, path):
    saves.append(path.name)
    if saves.count("last.pt") == 2:
        os.truncate(partial, 1000)
        os.killpg(0, signal.SIGKILL)
    rename(partial, path)
pathlib.Path.replace = die_half_way_through_the_second
torch.set_num_threads(int(sys.argv[2]))
main(["train", "--config", sys.argv[1], "--workers", "2"])
"""


def detector_only(weights):
    return {key: value for key, value in weights.items() if not key.startswith("aleatoric.")}


def test_a_run_leaves_its_model_record_and_curves(config, device):
    config = replace(config, val_split="val", size="n", device=str(device))
    (checkpoint,) = train(config)
    assert load_model(checkpoint).spec.classes == CLASSES
    assert parse(TrainConfig, "train", ["--config", str(config.out / "config.yaml")]) == config
    (start,) = yaml.safe_load((config.out / "environment.yaml").read_text())
    assert torch.__version__.startswith(start["torch"])
    assert "git_commit" in start
    history = pd.read_csv(config.out / "history.csv")
    assert history["map"].notna().tolist() == [False, True]
    curve = EventAccumulator(str(config.out)).Reload().Scalars("box")
    assert [point.value for point in curve] == pytest.approx(history["box"].tolist())


@pytest.mark.parametrize("optimizer", ["adamw", "sgd"])
def test_the_aleatoric_head_leaves_the_detector_bit_identical(config, tmp_path, optimizer):
    config = replace(config, dropout=DropoutSettings("head"), optimizer=OptimizerConfig(optimizer))
    heads = (
        AleatoricConfig(min_iou=0),
        AleatoricConfig("none"),
        AleatoricConfig(coupled=True, min_iou=0),
    )
    default, without, coupled = (
        weights_of(*train(replace(config, aleatoric=head, out=tmp_path / str(number))))
        for number, head in enumerate(heads)
    )
    assert default["aleatoric.out.weight"].any()
    assert_identical(detector_only(default), without)
    assert not torch.equal(
        coupled["backbone.stem.conv.weight"], without["backbone.stem.conv.weight"]
    )


def test_a_killed_run_resumes_bit_identically_with_other_workers(config, tmp_path):
    config = replace(config, epochs=3, dropout=DropoutSettings("neck", 0.1))
    (tmp_path / "config.yaml").write_text(yaml.safe_dump(plain(config)))
    command = [
        sys.executable,
        "-c",
        KILLED_WHILE_SAVING,
        tmp_path / "config.yaml",
        str(torch.get_num_threads()),
    ]
    assert subprocess.run(command, start_new_session=True).returncode == -signal.SIGKILL
    assert len(torch.load(config.out / "last.pt")["training"]["history"]) == 1
    with pytest.raises(InputError, match="only 1 of 3 epochs"):
        MethodConfig(weights=config.out).checkpoints()

    (resumed,), (straight,) = train(config), train(replace(config, out=tmp_path / "straight"))
    assert_identical(weights_of(resumed), weights_of(straight))
    assert_identical(weights_of(resumed, live=True), weights_of(straight, live=True))
    assert pd.read_csv(config.out / "history.csv")["epoch"].tolist() == [1, 2, 3]


def test_compiling_changes_nothing_but_speed(config, tmp_path, monkeypatch):
    graphs, compile = [], torch.compile

    def run_as_traced(graph, _):
        graphs.append(graph)
        return graph

    monkeypatch.setattr(torch, "compile", lambda f: compile(f, backend=run_as_traced))
    config = replace(config, epochs=1, precision="float32")
    compiled = weights_of(*train(replace(config, compile=True, out=tmp_path / "compiled")))
    assert len(graphs) == 1
    assert_identical(compiled, weights_of(*train(config)))


def test_a_run_is_neither_overwritten_nor_resumed_differently(config, tmp_path):
    (checkpoint,) = train(config)
    written = checkpoint.stat().st_mtime_ns
    train(replace(config, workers=1))
    with pytest.raises(InputError, match=r"optimizer\.lr was 0\.002 and is now 0\.1"):
        train(replace(config, optimizer=OptimizerConfig(lr=0.1)))
    write_scenes(tmp_path / "other", "train", 10, seed=1)
    with pytest.raises(InputError, match="data was"):
        train(replace(config, data=tmp_path / "other"))
    with FileLock(config.out / ".lock"), pytest.raises(InputError, match="another process"):
        train(config)
    assert checkpoint.stat().st_mtime_ns == written

    save_model(load_model(checkpoint), checkpoint)
    with pytest.raises(InputError, match="cannot be resumed"):
        train(config)


def test_members_differ_and_finished_ones_are_skipped(config):
    config = replace(config, epochs=1, members=2, seed=5)
    (second,) = train(replace(config, member=1))
    written = second.stat().st_mtime_ns
    first, second = train(config)
    assert second.stat().st_mtime_ns == written
    alone = replace(config, members=1, seed=6, out=config.out / "alone")
    assert_identical(weights_of(*train(alone)), weights_of(second))
    stems = [weights_of(file)["backbone.stem.conv.weight"].flatten() for file in (first, second)]
    assert torch.stack(stems).corrcoef()[0, 1].abs() < 0.3


def test_a_non_finite_loss_is_named_and_the_last_good_checkpoint_stays(config, monkeypatch):
    losses, calls = step.detection_losses, []

    def failing_in_the_second_epoch(*arguments):
        calls.append(terms := losses(*arguments))
        return terms | {"dfl": terms["dfl"] * (torch.nan if len(calls) == 5 else 1)}

    monkeypatch.setattr(step, "detection_losses", failing_in_the_second_epoch)
    with pytest.raises(InputError, match=r"non-finite dfl loss in epoch 2; last\.pt holds epoch 1"):
        train(config)
    assert all(tensor.isfinite().all() for tensor in weights_of(config.out / "last.pt").values())


def test_fitting_the_aleatoric_head_leaves_the_detections_identical(config, tmp_path):
    source = lively_model(classes=("square", "other", "disc"), aleatoric=None)
    save_model(source, file := tmp_path / "source.pt")
    head = AleatoricConfig(min_iou=0)
    fitted = load_model(*train(replace(config, weights=file, freeze="detector", aleatoric=head)))
    assert_identical(detector_only(fitted.state_dict()), dict(source.state_dict()))
    (before,), (after,) = (Predictor(model)([blotches()]) for model in (source, fitted))
    assert_identical((after.boxes, after.class_probs), (before.boxes, before.class_probs))
    assert not torch.allclose(after.aleatoric_box, before.aleatoric_box, rtol=0.01)


def test_fine_tuning_the_head_with_dropout_and_other_classes(config, tmp_path):
    source = lively_model(classes=("square", "other", "third"))
    source.head.classes[0].out.bias.data = torch.tensor([-1.0, -2, -3])
    save_model(source, file := tmp_path / "source.pt")
    tuned = load_model(
        *train(replace(config, weights=file, freeze="trunk", dropout=DropoutSettings(p=0.2)))
    )
    assert_identical(tuned.backbone.state_dict(), source.backbone.state_dict())
    assert_identical(tuned.neck.state_dict(), source.neck.state_dict())
    assert not torch.equal(tuned.head.boxes[0].out.weight, source.head.boxes[0].out.weight)
    assert tuned.head.classes[0].out.bias[CLASSES.index("square")].item() == pytest.approx(
        -1, abs=0.02
    )
    assert MCDropout(tuned).spec.dropout.p == 0.2


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (dict(accumulate=3), "multiple of ranks x accumulate"),
        (dict(val_split="test"), "no split named 'test'"),
        (dict(sync_batchnorm=True), "only on GPUs"),
        (dict(dropout=DropoutSettings("tail")), "'tail'"),
        (dict(freeze="trunk"), "needs weights"),
        (dict(image_size=100), "multiple of 32"),
    ],
)
def test_mistakes_stop_before_anything_is_written(config, change, message):
    with pytest.raises(InputError, match=message):
        train(replace(config, **change))
    assert not config.out.exists()
