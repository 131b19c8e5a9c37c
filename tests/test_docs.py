"""The manual's examples. Every command is parsed, and those that need no real data are run."""

import os
import re
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

import pandas as pd
import pytest

from tests.data.test_video import make_video
from yolov8_uq.commands.arguments import parse
from yolov8_uq.commands.audit import AuditConfig
from yolov8_uq.commands.calibrate import CalibrateConfig
from yolov8_uq.commands.main import main
from yolov8_uq.commands.predict import PredictConfig
from yolov8_uq.commands.report import ReportConfig
from yolov8_uq.data.images import read_image
from yolov8_uq.data.scenes import write_scenes
from yolov8_uq.study.config import StudyConfig
from yolov8_uq.training.config import TrainConfig

ROOT = Path(__file__).parent.parent
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
CONFIGS = {
    "train": (TrainConfig, None),
    "evaluate": (StudyConfig, None),
    "predict": (PredictConfig, "images"),
    "calibrate": (CalibrateConfig, None),
    "audit": (AuditConfig, None),
    "report": (ReportConfig, "study"),
}
# The shell expands loops and variables; these functions print each command in place of running it.
SHELL = """
set -e; SLURM_ARRAY_TASK_ID=0
python() { printf '%q ' "$@"; echo; }
yolov8-uq() { python "$@"; }
torchrun() { while [[ $1 != *.py ]]; do shift; done; python "$@"; }
for name in make wget unzip mkdir cd pip source; do eval "$name() { :; }"; done
"""


def blocks(page, language):
    return re.findall(rf"^```{language}\n(.*?)^```", page.read_text(), re.DOTALL | re.MULTILINE)


def commands(script):
    printed = subprocess.check_output(["bash", "-c", SHELL + script], cwd=ROOT, text=True)
    lines = [shlex.split(line) for line in printed.splitlines()]
    return [
        [name.removesuffix(".py"), *rest]
        for name, *rest in lines
        if name != "-m" and "/" not in name
    ]


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.stem)
def test_commands_and_configs_parse_and_links_lead_somewhere(page, monkeypatch, tmp_path):
    monkeypatch.chdir(ROOT)
    for name, *arguments in commands("\n".join(blocks(page, "sh"))):
        parse(CONFIGS[name][0], name, arguments, CONFIGS[name][1])
    for text in blocks(page, "yaml"):
        (file := tmp_path / "study.yaml").write_text(text)
        assert parse(StudyConfig, "", ["--config", str(file), "--data", "d", "--out", "o"]).methods
    for file, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / file if file else page
        assert target.exists()
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", h).lower().replace(" ", "-") for h in headings]


@pytest.fixture(scope="module")
def workspace(demo, tmp_path_factory):
    """The files that the examples name. The demo's models stand in for long trainings."""
    root = tmp_path_factory.mktemp("manual")
    objects = write_scenes(root / "DATA", "test", 8, seed=2)
    write_scenes(root / "DATA", "train", 4, seed=2)
    write_scenes(root / "DATA", "val", 200, seed=2)
    shutil.copytree(root / "DATA/images/test", root / "photos")
    shutil.copytree(demo / "ensemble", root / "runs/ensemble")
    shutil.copytree(demo / "ensemble/member_0", root / "runs/first")
    shutil.copytree(ROOT / "configs", root / "configs")
    shutil.copy(root / "runs/first/last.pt", root / "yolov8n.pt")
    shutil.copy(root / "photos/test0000.bmp", root / "photo.jpg")
    make_video(root / "clip.mp4", [read_image(root / "photo.jpg")] * 3)
    rows = [f"photo.jpg,disc,{','.join(map(str, o.box))}\n" for o in objects if o.image == 0]
    (root / "boxes.csv").write_text("file,class,x1,y1,x2,y2\n" + "".join(rows))
    return root


def test_the_examples_run(workspace, monkeypatch, capsys):
    monkeypatch.chdir(workspace)
    shorter = {
        "train": ["--epochs", "4", "--batch_size", "4", "--val_split", "null"],
        "evaluate": ["--split", "test", "--severities", "3", "--resamples", "9"],
        "calibrate": ["--copies", "100"],
    }
    scripts = [blocks(ROOT / "README.md", "sh")[1]]
    for page in ("calibration", "recipes", "prediction"):
        scripts.append(blocks(ROOT / f"docs/{page}.md", "sh")[0])
    *guides, last = blocks(ROOT / "docs/guides.md", "sh")
    for name, *arguments in commands("".join(scripts + guides)):
        if "--members" not in arguments:
            assert main([name, *arguments, *shorter.get(name, [])]) == 0, arguments
    (report,) = commands(last)
    script = "\n".join(code for page in PAGES for code in blocks(page, "python"))
    # This report is made in the process in which the forking page has listed its measure.
    script += f"from yolov8_uq.commands.main import main\nexit(main({report}))"
    done = subprocess.run(
        [sys.executable, "-c", script],
        env={**os.environ, "PYTHONPATH": str(ROOT)},
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stderr
    assert "brier" in done.stdout
    assert "Expected recall" in capsys.readouterr().out
    assert pd.read_csv("runs/trusted/images.csv").expected_misses.gt(0).all()
    assert pd.read_csv("runs/audit/issues.csv").probability.is_monotonic_decreasing
    scores = pd.read_csv("runs/compared/results.csv").dropna(subset="value")
    assert {"class_margin", "auroc_class_margin"} <= set(scores.metric)
    assert "margin between two classes" in Path("runs/compared/report/index.html").read_text()
