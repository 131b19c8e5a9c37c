"""Real `torchrun --standalone` with two CPU ranks on loopback."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pandas as pd
import pytest
import torch

from tests.builders import lively_model
from yolov8_uq import InputError, load_model, save_model
from yolov8_uq.commands.main import main
from yolov8_uq.data.augment import AugmentConfig
from yolov8_uq.data.formats import load_dataset
from yolov8_uq.data.loader import TrainingBatches
from yolov8_uq.data.scenes import CLASSES, write_scenes
from yolov8_uq.hardware import World, join_world
from yolov8_uq.training.validation import validate

ROOT = Path(__file__).parent.parent


def torchrun(script, *arguments):
    launcher = [
        sys.executable,
        "-m",
        "torch.distributed.run",
        "--standalone",
        "--local-addr=127.0.0.1",
        "--nproc-per-node=2",
    ]
    command = [*launcher, script, *map(str, arguments), "--device", "cpu"]
    environment = {**os.environ, "OMP_NUM_THREADS": "1", "GLOO_SOCKET_IFNAME": "lo"}
    return subprocess.run(
        command, cwd=ROOT, env=environment, capture_output=True, text=True, timeout=240
    )


def run_with_two_ranks_and_one(command, options, folder):
    """Leaves the results in `folder`, under "two" and "one"."""
    done = torchrun(f"{command}.py", *options, "--out", folder / "two")
    assert done.returncode == 0, done.stderr
    assert main([command, *map(str, options), "--device", "cpu", "--out", str(folder / "one")]) == 0


@pytest.fixture(autouse=True)
def one_thread_like_each_rank():
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    yield
    torch.set_num_threads(threads)


@pytest.fixture
def half_empty(tmp_path):
    """One labelled training image and one of background: each step has a rank without objects."""
    write_scenes(root := tmp_path / "data", "train", 2)
    write_scenes(root, "val", 35)
    document = json.loads((file := root / "annotations/instances_train.json").read_text())
    document["annotations"] = [a for a in document["annotations"] if a["image_id"] == 0]
    file.write_text(json.dumps(document))
    return root


def test_a_rank_of_backgrounds_trains_and_sharded_validation_is_exact(half_empty, tmp_path):
    save_model(lively_model(classes=CLASSES), start := tmp_path / "start.pt")
    data = load_dataset(half_empty, "train")
    shards = TrainingBatches(data, AugmentConfig(), 96, 2, 2, seed=0, shards=2)
    assert sorted(len(shards[0, rank].targets) > 0 for rank in (0, 1)) == [False, True]

    options = [
        "--data",
        half_empty,
        "--weights",
        start,
        "--epochs",
        3,
        "--batch_size",
        2,
        "--optimizer.lr",
        1e-5,
    ]
    done = torchrun("train.py", *options, "--out", tmp_path / "run")
    assert done.returncode == 0, done.stderr
    assert "deprecated" not in done.stderr
    alone = validate(
        load_model(tmp_path / "run/last.pt"),
        load_dataset(half_empty, "val"),
        World(torch.device("cpu")),
    )
    assert alone["map"] > 0
    assert pd.read_csv(tmp_path / "run/history.csv")["map"].iloc[-1] == pytest.approx(
        alone["map"], rel=1e-9
    )


def test_the_batch_size_is_global(scenes, tmp_path):
    # With the detector frozen no BatchNorm depends on the split, so the steps must be the same.
    save_model(lively_model(classes=CLASSES), start := tmp_path / "start.pt")
    options = [
        "--data",
        scenes,
        "--weights",
        start,
        "--freeze",
        "detector",
        "--epochs",
        1,
        "--batch_size",
        4,
    ]
    options += ["--precision", "float32", "--optimizer.name", "sgd", "--aleatoric.min_iou", 0.3]
    run_with_two_ranks_and_one("train", options, tmp_path)
    before, one, two = (
        load_model(tmp_path / f).aleatoric.out.weight
        for f in ("start.pt", "one/last.pt", "two/last.pt")
    )
    assert (two - one).norm() < 1e-3 * (one - before).norm()


def test_a_failing_rank_ends_the_job(half_empty, tmp_path):
    broken = half_empty / "images/train/train0001.bmp"
    broken.write_bytes(broken.read_bytes()[:500])
    done = torchrun(
        "train.py",
        "--data",
        half_empty,
        "--out",
        tmp_path / "run",
        "--epochs",
        2,
        "--image_size",
        64,
        "--batch_size",
        2,
    )
    assert done.returncode != 0
    assert "train0001.bmp: cannot be read" in done.stderr


def test_a_sharded_study_gives_the_same_results(scenes, tmp_path):
    save_model(lively_model(classes=CLASSES), model := tmp_path / "model.pt")
    options = [
        "--data",
        scenes,
        "--weights",
        model,
        "--dropout.p",
        0.05,
        "--samples",
        2,
        "--resamples",
        20,
    ]
    options += ["--corruptions", "gaussian_noise", "--severities", 2]
    run_with_two_ranks_and_one("evaluate", options, tmp_path)
    assert (tmp_path / "two/results.csv").read_text() == (tmp_path / "one/results.csv").read_text()


def test_a_recipe_s_own_parameters_learn_from_all_ranks(scenes, tmp_path):
    save_model(lively_model(classes=CLASSES), start := tmp_path / "start.pt")
    options = ["--data", scenes, "--weights", start, "--freeze", "detector", "--epochs", 2]
    options += ["--batch_size", 4, "--precision", "float32", "--last_layer_ensemble.heads", 2]
    run_with_two_ranks_and_one("train", options, tmp_path)
    two, one = (load_model(tmp_path / ranks / "last.pt").draws for ranks in ("two", "one"))
    torch.testing.assert_close(two, one, rtol=0, atol=2e-4)


def test_one_gpu_for_all_ranks_is_refused(monkeypatch):
    monkeypatch.setenv("LOCAL_WORLD_SIZE", "2")
    with pytest.raises(InputError, match="every rank on one GPU"), join_world("cuda:0"):
        pass
