import subprocess
import sys
from pathlib import Path

import pytest

from yolov8_uq.commands.arguments import parse
from yolov8_uq.commands.main import COMMANDS, main
from yolov8_uq.commands.predict import PredictConfig
from yolov8_uq.study.config import StudyConfig
from yolov8_uq.training.config import TrainConfig
from yolov8_uq.uncertainty.rules import THESIS_FUSION

CONFIGS = Path(__file__).parents[2] / "configs"


def test_options_override_a_file_as_windows_saves_it(tmp_path):
    text = "\ufeffepochs: 3\r\nseed: 4\r\noptimizer:\r\n  lr: 1e-3\r\ndropout: {site: neck}\r\n"
    (file := tmp_path / "a.yaml").write_text(text, encoding="utf-8")
    words = [
        "--seed=9",
        "--config",
        str(file),
        "--data",
        "007",
        "--out",
        "a=b",
        "--batch-size",
        "8",
        "--compile",
    ]
    config = parse(TrainConfig, "train", words)
    assert (config.epochs, config.seed, config.optimizer.lr, config.dropout.site) == (
        3,
        9,
        0.001,
        ("neck",),
    )
    assert (config.data, config.out, config.batch_size, config.compile) == (
        Path("007"),
        Path("a=b"),
        8,
        True,
    )


def test_lists_and_bare_images():
    job = parse(
        PredictConfig,
        "predict",
        ["--weights", "a.pt", "é b.pt", "--out", "o", "1", "[x].jpg"],
        "images",
    )
    assert (job.weights, job.images) == ((Path("a.pt"), Path("é b.pt")), ("1", "[x].jpg"))
    study = parse(
        StudyConfig,
        "evaluate",
        ["--data", "d", "--out", "o", "--corruptions", "fog", "snow", "--severities", "3", "1"],
    )
    assert study.conditions()[1:] == [("fog", 1), ("fog", 3), ("snow", 1), ("snow", 3)]


@pytest.mark.parametrize("options", ["--tta.flip", "--tta.flip true --tta.scales 0.8 1"])
def test_images_may_follow_a_switch_or_numbers(options):
    job = parse(PredictConfig, "predict", f"--out o {options} 1.jpg b".split(), bare="images")
    assert (job.tta.flip, job.images) == (True, ("1.jpg", "b"))


@pytest.mark.parametrize(
    ("text", "hint"),
    [('data: "C:\\Users"', "single quotes"), ("nc: 1\nnames: [a]", "after --data")],
)
def test_a_config_s_common_faults_have_a_remedy(text, hint, tmp_path, capsys):
    (file := tmp_path / "config.yaml").write_text(text)
    assert main(["train", "--config", str(file), "--data", "d", "--out", "o"]) == 2
    assert hint in capsys.readouterr().err


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("train --data d --out o --epoch 3", "--epoch"),
        ("train --data d --out o --epochs 0", "epochs must be at least 1"),
        ("train --data d --out o --optimizer.lr fast", "optimizer.lr"),
        ("train --data d --out o --swag.rank null", "swag.rank is empty"),
        ('train --data d --out o --optimizer {"name":null}', "optimizer.name"),
        ("train --data d --out o --device gpu", "device must be"),
        ("train --data nowhere --out o", "nowhere: no such data set"),
        ("train --config nowhere.yaml", "nowhere.yaml"),
        ("evaluate --data d --out o --confidence 25", "confidence must lie"),
        ("evaluate --data d --out o --corruptions blur", "unknown corruption"),
        ("predict --weights w.pt --out o", "name some images"),
        ("predict --out o --weights w.pt photos", "photos follows --weights"),
        ("predict model=w.pt source=photos", "model is --weights here"),
        ("train --data d --out o --imgsz 64", "imgsz is --image_size here"),
        (f"train --data d --out {__file__}", "out must name a folder"),
        ("predict --weights w.pt --out o nowhere/*.jpg", "no images found"),
        ("detect", "no command named 'detect'"),
    ],
)
def test_a_mistake_gives_one_line_and_writes_nothing(line, message, capsys, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    assert main(line.split()) == 2
    (error,) = capsys.readouterr().err.splitlines()
    assert message in error
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("command", COMMANDS)
def test_help(command, capsys):
    with pytest.raises(SystemExit, match="0"):
        main([command, "--help"])
    text = capsys.readouterr().out
    assert "--out" in text
    assert not any(python in text for python in ("Config(", "tuple[", "Literal[", "null"))


def test_the_thesis_is_thirty_trainings_and_their_study():
    def load(kind, file):
        return parse(kind, "", ["--config", str(file), "--data", "coco"])

    files = [file for file in CONFIGS.glob("thesis/*.yaml") if file.stem != "study"]
    trainings = {file.stem: load(TrainConfig, file) for file in files}
    runs = [run.alone() for training in trainings.values() for run in training.runs()]
    assert len({run.out for run in runs}) == len({(run.seed, run.dropout) for run in runs}) == 30
    assert {(run.optimizer.name, run.aleatoric.coupled, run.epochs) for run in runs} == {
        ("sgd", True, 100)
    }
    study = load(StudyConfig, CONFIGS / "thesis/study.yaml")
    assert {name: m.weights for name, m in study.methods.items()} == {
        n: t.out for n, t in trainings.items()
    }
    assert (len(study.conditions()), study.fusion) == (21, THESIS_FUSION)


def test_the_package_and_predict_load_no_heavy_library():
    heavy = {
        "albumentations",
        "imagecorruptions",
        "matplotlib",
        "pandas",
        "tensorboard",
        "torchvision",
        "scipy",
        "ultralytics",
    }
    loaded = subprocess.check_output(
        [sys.executable, "-c", "import sys, yolov8_uq.commands.predict; print(*sys.modules)"],
        text=True,
    )
    assert not heavy & set(loaded.split())
