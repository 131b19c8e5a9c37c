"""Every speed benchmark, as Markdown for the docs; on a GPU, after the CUDA tests.

python -m benchmarks [--device cuda] [--assets FOLDER] [--out FILE]
"""

import os
import platform
import subprocess
import sys
import time
from pathlib import Path

import torch

from benchmarks.isolation import ROOT
from benchmarks.timing import command_line
from yolov8_uq.hardware import resolve_device

_GPU_SECONDS = 470  # A borrowed GPU is soon taken back: whatever is unfinished by then is named.


def main() -> int:
    parser = command_line(__doc__)
    parser.add_argument("--out", type=Path, default=Path("runs/benchmarks.md"))
    arguments = parser.parse_args()
    on_gpu = resolve_device(arguments.device).type == "cuda"
    options = ["--device", arguments.device]
    options += ["--assets", str(arguments.assets)] if arguments.assets else []
    names = ["clustering", "inference", "training"] + (
        [] if on_gpu else ["overhead", "waits", "features"]
    )
    steps = {name.title(): [f"benchmarks.{name}", *options] for name in names}
    if on_gpu:
        steps = {"CUDA tests": ["pytest", "-q", "-k", "cuda", "--tb=short"], **steps}

    hardware = torch.cuda.get_device_name() if on_gpu else platform.machine()
    page = (
        f"{hardware}, {torch.get_num_threads()} threads, torch {torch.__version__}, "
        f"{'real' if arguments.assets else 'generated'} inputs.\n"
    )
    deadline, failed = time.monotonic() + _GPU_SECONDS, False
    arguments.out.parent.mkdir(parents=True, exist_ok=True)
    for title, command in steps.items():
        text, passed = _run(command, deadline - time.monotonic() if on_gpu else None)
        print(section := f"\n## {title}\n\n{text}", end="", flush=True)
        arguments.out.write_text(page := page + section)
        failed |= not passed
    return int(failed)


def _run(command: list[str], timeout: float | None) -> tuple[str, bool]:
    """What `python -m command` printed, with the reason if it did not finish."""
    try:
        done = subprocess.run(
            [sys.executable, "-m", *command],
            cwd=ROOT,
            env={**os.environ, "PYTHONUNBUFFERED": "1"},
            capture_output=True,
            timeout=timeout,
        )
    except subprocess.TimeoutExpired as late:
        return f"{(late.stdout or b'').decode()}\nStopped: out of time.\n", False
    reason = f"\nFailed:\n\n```\n{done.stderr.decode()[-1500:]}```\n" if done.returncode else ""
    return done.stdout.decode() + reason, done.returncode == 0


if __name__ == "__main__":
    sys.exit(main())
