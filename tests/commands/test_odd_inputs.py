"""Odd but real images and names, through every command."""

import errno
import json
import os
import shutil

import numpy as np
import pandas as pd
import pytest
from PIL import Image

from tests.builders import blotches, lively_model
from yolov8_uq import save_model
from yolov8_uq.commands.main import main

CLASSES = ("<b>", "=1+1", "a_b$", "../x")
IMAGES = {
    "speck.png": ((1, 1), "RGB"),
    "small.PNG": ((20, 9), "P"),
    "wide.jpg": ((1000, 20), "L"),
    "tall.tif": ((10, 900), "CMYK"),
    "=1+1 ü.png": ((64, 48), "RGBA"),
    "a_b$.bmp": ((64, 48), "1"),
}


@pytest.fixture
def workspace(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for folder in ("data/images", "data/labels"):
        (tmp_path / folder).mkdir(parents=True)
    for number, (name, (size, mode)) in enumerate(IMAGES.items()):
        Image.fromarray(blotches(*size, number)).convert(mode).save(f"data/images/{name}")
        label = (tmp_path / "data/labels" / name).with_suffix(".txt")
        label.write_text(f"{number % len(CLASSES)} 0.5 0.5 0.6 0.8\r\n")
    description = dict(train="images", val="images", names=CLASSES)
    (tmp_path / "data/data.yaml").write_text(json.dumps(description))
    save_model(lively_model(classes=CLASSES, image_size=64), "start.pt")
    return tmp_path


def contents(folder):
    return {file: file.read_bytes() for file in folder.rglob("*") if file.is_file()}


def test_every_command_takes_them_and_leaves_them_alone(workspace):
    before = contents(workspace / "data")
    for line in (
        "train --data data --weights start.pt --epochs 1 --batch_size 6 --out out/run",
        "evaluate --data data --weights start.pt --tta.flip --out out/study --resamples 9"
        " --corruptions motion_blur brightness --severities 5",
        "predict --weights out/run --confidence 0.01 --out out/photos data/images",
    ):
        assert main(line.split()) == 0
    assert contents(workspace / "data") == before
    assert sorted(entry.name for entry in workspace.iterdir()) == ["data", "out", "start.pt"]
    assert len(list(workspace.glob("out/photos/pictures/*"))) == len(IMAGES)
    found = json.loads((workspace / "out/photos/detections.json").read_text())
    sizes = {image["id"]: (image["width"], image["height"]) for image in found["images"]}
    assert sorted(sizes.values()) == sorted(size for size, _ in IMAGES.values())
    for box in found["annotations"]:
        assert (
            np.add(box["bbox"][:2], box["bbox"][2:]) < np.add(sizes[box["image_id"]], 1e-3)
        ).all()
    names = set(pd.read_csv("out/photos/detections.csv")["class"])
    assert names <= {"<b>", "'=1+1", "a_b$", "../x"}
    assert len(names) > 1


@pytest.mark.parametrize(
    ("fault", "status"), [(OSError(errno.ENOSPC, "No space left"), 2), (KeyboardInterrupt(), 130)]
)
@pytest.mark.parametrize("command", ["predict data/images", "evaluate --data data --resamples 0"])
def test_a_full_disk_or_ctrl_c_leaves_earlier_results(
    workspace, command, fault, status, monkeypatch, capsys
):
    def fail(*_):
        raise fault

    line = [*command.split(), "--weights", "start.pt", "--out", "out"]
    assert main(line) == 0
    before = contents(workspace / "out")
    monkeypatch.setattr(os, "fsync", fail)
    capsys.readouterr()
    assert main([*line, "--confidence", "0.1"]) == status
    assert contents(workspace / "out") == before
    assert "Traceback" not in capsys.readouterr().err


@pytest.mark.parametrize(
    ("first", "second", "message"),
    [
        ("train --members 2", "train", "holds an ensemble"),
        ("train", "train --members 2", "holds one run"),
        ("evaluate", "evaluate --split train", "holds the scores on split 'val'"),
        ("evaluate", "calibrate", "exists and is no calibration"),
        ("evaluate", "evaluate --data other", "holds the scores"),
    ],
)
def test_a_folder_is_not_reused_for_something_else(workspace, first, second, message, capsys):
    def run(line):
        command, *options = line.split()
        short = "--epochs 1 --batch_size 2 --val_split null" if command == "train" else ""
        return main(
            [command, *f"--data data --weights start.pt --out out {short}".split(), *options]
        )

    shutil.copytree("data", "other", ignore=shutil.ignore_patterns("speck.*"))
    assert run(first) == 0
    before = contents(workspace / "out")
    assert run(second) == 2
    assert message in capsys.readouterr().err
    assert contents(workspace / "out") == before


def test_slips_with_paths_are_understood_or_named(workspace, capsys):
    assert main(["train", "--data", "data/images", "--out", "out"]) == 2
    assert f"did you mean {workspace / 'data'}?" in capsys.readouterr().err
    (workspace / "data/images").rename("Trip [2024]")
    line = ["predict", "--weights", "start.pt", "--out", "out", "Trip [2024]/*.bmp"]
    assert main(line) == 0
    assert pd.read_csv("out/ranking.csv").picture.tolist() == ["a_b$.jpg"]
    assert main([*line, "--rank_by", "epistemic_box"]) == 2
    assert "no epistemic uncertainty" in capsys.readouterr().err
