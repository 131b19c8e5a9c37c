"""What the benchmarks share: their options, their clock and their tables."""

import argparse
import os
import statistics
import sys
import time
from collections.abc import Callable
from pathlib import Path

import torch

from yolov8_uq.hardware import resolve_device, resolve_dtype


def command_line(description: str | None) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("--device", default="cpu", choices=("cpu", "cuda"))
    parser.add_argument(
        "--assets",
        type=lambda name: Path(name).resolve(),
        default=os.environ.get("YOLOV8_UQ_ASSETS") or None,
        help="the folder of real data and weights; without it, inputs are generated",
    )
    return parser


def precisions(device: str) -> list[str]:
    """Float32, and the reduced precision that the hardware has natively, if it has one."""
    types = dict.fromkeys([torch.float32, resolve_dtype("auto", resolve_device(device))])
    return [str(dtype).removeprefix("torch.") for dtype in types]


def seconds(work: Callable[[], object], repeats: int = 1) -> float:
    """The median time that `work` takes, a GPU's share included. The caller warms it up."""

    def now() -> float:
        if torch.cuda.is_initialized():
            torch.cuda.synchronize()
        return time.perf_counter()

    times = []
    for _ in range(repeats):
        start = now()
        work()
        times.append(now() - start)
    return statistics.median(times)


def peak_megabytes() -> int:
    """The most memory that this process has held, on Linux or macOS."""
    import resource

    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    return peak // (10**6 if sys.platform == "darwin" else 10**3)


class Table:
    """Prints Markdown, a row as soon as it is measured."""

    def __init__(self, *columns: str) -> None:
        self.add(*columns)
        print("|---" * len(columns) + "|")

    def add(self, *cells: object) -> None:
        print("|", " | ".join(map(_text, cells)), "|", flush=True)


def _text(cell: object) -> str:
    if not isinstance(cell, float):
        return str(cell)
    return f"{cell:,.{sum(cell < limit for limit in (1, 10, 100))}f}"
