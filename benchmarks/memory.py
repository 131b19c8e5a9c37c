"""Peak memory and time of whole commands, on few images and on many.

python -m benchmarks.memory
"""

import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from benchmarks.inputs import Inputs
from benchmarks.isolation import ROOT
from benchmarks.timing import Table, command_line


def measure(*arguments: object) -> tuple[float, float]:
    """The seconds and the peak MB of `yolov8-uq` with these arguments."""
    command, start = [sys.executable, "-m", "yolov8_uq", *map(str, arguments)], time.perf_counter()
    process = subprocess.Popen(command, cwd=ROOT, stdout=subprocess.DEVNULL)
    _, status, usage = os.wait4(process.pid, 0)
    if status:
        raise subprocess.CalledProcessError(status, command)
    return time.perf_counter() - start, usage.ru_maxrss / 1e3


def main() -> None:
    arguments = command_line(__doc__).parse_args()
    table = Table("Command", "Images", "Seconds", "Peak MB")
    with tempfile.TemporaryDirectory() as folder:
        inputs = Inputs(arguments.assets, Path(folder))
        model = "--weights", inputs.weights(), "--device", arguments.device
        for count in (400, 5000):
            data = inputs.yolo_copy("coco-mini", "val", count)
            options = "--data", data, "--image_size", 320, "--out", data.parent / "out"
            table.add("`evaluate` at 320 px", count, *measure("evaluate", *model, *options))
        for count in (100, 200):
            root = inputs.yolo_copy("coco-mini", "val", count).parent
            options = "--dropout.site", "head", "--dropout_mode", "full"
            options += "--confidence", 0.001, "--pictures", "false"
            options += "--formats", "csv", "--out", root / "out", root / "images" / "val"
            title = "`predict`, head dropout, confidence 0.001"
            table.add(title, count, *measure("predict", *model, *options))


if __name__ == "__main__":
    main()
