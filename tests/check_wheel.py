"""Installs the wheel as the README says, in a new environment elsewhere, and runs the commands.

It is no part of `make test`, because it installs every dependency again.
"""

import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

ROOT = Path(__file__).parent.parent
INSPECT = """
from importlib import resources, util
from pathlib import Path
import cv2
from yolov8_uq.data.scenes import write_scenes

assert not util.find_spec("ultralytics")
assert resources.files("yolov8_uq").joinpath("py.typed").is_file()
assert "QT" not in cv2.getBuildInformation(), "this OpenCV needs libGL"
write_scenes(Path("data"), "train", 4)
write_scenes(Path("data"), "val", 4)
"""
COMMANDS = (
    "train --data data --out run --epochs 1 --image_size 64 --batch_size 4",
    "evaluate --weights run --data data --out study --corruptions frost --severities 1",
    "report study",
    "predict --weights run --out photos data/images/val",
)


def main(folder):
    def run(*command):
        subprocess.run(command, cwd=folder, check=True)

    # A copy, since setuptools would pack whatever an earlier build left in the checkout.
    shutil.copytree(ROOT / "yolov8_uq", folder / "source/yolov8_uq")
    for name in ("setup.cfg", "pyproject.toml", "README.md", "LICENSE"):
        shutil.copy(ROOT / name, folder / "source")
    run(sys.executable, "-m", "venv", "env")
    pip = folder / "env/bin/pip", "--quiet"
    run(*pip, "wheel", "--no-deps", "./source")
    run(*pip, "install", "--no-compile", *folder.glob("*.whl"))
    run(*pip, "install", "--force-reinstall", "--no-deps", "opencv-python-headless")
    run(folder / "env/bin/python", "-c", INSPECT)
    for command in COMMANDS:
        run(folder / "env/bin/yolov8-uq", *command.split())
    assert (folder / "study/report/index.html").is_file()
    assert len(list(folder.glob("photos/pictures/*.jpg"))) == 4


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as name:
        main(Path(name))
