"""What version 0.1.0 stored still opens, and gives the numbers that it gave.

That version's code is taken from the git history, and writes the files in a process of its own.
"""

import io
import json
import os
import subprocess
import sys
import tarfile
from pathlib import Path

import pandas as pd
import pytest
import torch

from tests.builders import blotches
from yolov8_uq import TTA, Predictor, load_model
from yolov8_uq.commands.main import main
from yolov8_uq.data.corruptions import CLEAN
from yolov8_uq.study.store import SampleStore
from yolov8_uq.study.study import Study

RELEASE = "30c3f1a"
WRITE = """
import json, torch
from pathlib import Path
from tests.builders import blotches, lively_model
from yolov8_uq import TTA, Predictor, save_model
from yolov8_uq.cli.main import main
from yolov8_uq.data.scenes import CLASSES, write_scenes

model = lively_model(classes=CLASSES)
save_model(model, "model.pt")
for split in ("fit", "val"):  # The labels are most of the model's own boxes, moved a little.
    write_scenes(Path("data"), split, 14)
    document = json.loads((file := Path(f"data/annotations/instances_{split}.json")).read_text())
    results = Predictor(model)(sorted(Path("data/images", split).iterdir()))
    found, _ = type(results[0]).cat(results), torch.manual_seed(0)
    boxes = found.boxes + torch.randn_like(found.boxes) / 2
    boxes[:, 2:] = (boxes[:, 2:] - boxes[:, :2]).abs()
    rows = zip(found.image.tolist(), found.labels.tolist(), boxes.tolist())
    labels = [dict(image_id=i, category_id=c, bbox=box) for i, c, box in rows]
    file.write_text(json.dumps(document | {"annotations": labels[::3] + labels[1::3]}))

common = "--weights model.pt --data data --tta.scales 1 1.03"
assert main(f"calibrate {common} --split fit --out views.json".split()) == 0
assert main("calibrate --weights model.pt --data data --split fit --out single.json".split()) == 0
line = "evaluate --weights model.pt --data data --calibration single.json --out study --resamples 9"
assert main(line.split()) == 0
predictors = {
    "raw": Predictor(model),
    "single": Predictor(model, calibration="single.json"),
    "views": Predictor(TTA(model, scales=[1, 1.03], flip=False), calibration="views.json"),
}
answers = {name: p(blotches(200, 200))[0].tensors() for name, p in predictors.items()}
torch.save(answers, "answers.pt")
"""


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    command = ["git", "archive", RELEASE, "yolov8_uq", "tests/__init__.py", "tests/builders.py"]
    archive = subprocess.run(command, cwd=Path(__file__).parent.parent, capture_output=True)
    if archive.returncode:
        pytest.skip(f"needs the git history back to {RELEASE}")
    folder = tmp_path_factory.mktemp("released")
    with tarfile.open(fileobj=io.BytesIO(archive.stdout)) as files:
        files.extractall(folder, filter="data")
    environment = os.environ | {"PYTHONPATH": str(folder)}
    subprocess.run([sys.executable, "-c", WRITE], cwd=folder, env=environment, check=True)
    assert json.loads((folder / "single.json").read_text())["version"] == 1
    return folder


@pytest.mark.parametrize("name", ["raw", "single", "views"])
def test_checkpoints_and_calibrations_give_the_same_numbers(folder, name, caplog):
    source, expected = load_model(folder / "model.pt"), torch.load(folder / "answers.pt")[name]
    source = TTA(source, scales=[1, 1.03], flip=False) if name == "views" else source
    predictor = Predictor(source, calibration=None if name == "raw" else folder / f"{name}.json")
    found, _ = predictor([blotches(200, 200)] * 2)
    assert caplog.text.count("fit it again") == (name != "raw")
    if name == "views":  # A miss now counts in these two.
        del expected["aleatoric_class"], expected["epistemic_class"]
    assert len(found) > 3
    ours = {field: found.tensors()[field] for field in expected}
    torch.testing.assert_close(ours, expected, rtol=1e-3, atol=1e-4)


def test_a_study_opens_keeps_its_samples_and_gains_a_method(folder, monkeypatch):
    monkeypatch.chdir(folder)
    before = pd.read_csv("study/results.csv").set_index(["method", "metric"]).value
    (method,) = Study.open(folder / "study").methods
    assert len(method.judge(CLEAN).found) == round(14 * before["single", "detections_per_image"])

    common = ["evaluate", "--weights", "model.pt", "--data", "data", "--out", "study"]
    assert main([*common, "--tta.flip"]) == 0
    after = pd.read_csv("study/results.csv").set_index(["method", "metric"]).value
    assert "tta" in after.index
    pd.testing.assert_series_equal(after[before.index], before, rtol=1e-4)
    monkeypatch.setattr(SampleStore, "write", None)
    assert main([*common, "--calibration", "single.json"]) == 0
