"""Where the work runs: the device, its precision, and the other processes under torchrun."""

import gc
import os
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass
from datetime import timedelta
from typing import Any, Literal, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor

from yolov8_uq.errors import require

Precision = Literal["auto", "float32", "bfloat16", "float16"]
T = TypeVar("T")
_MOST_WORKERS = 16  # More would only wait for the GIL.


def resolve_device(name: str | torch.device = "auto") -> torch.device:
    """Turn "auto", "cpu", "cuda" or "cuda:N" into a device; torchrun picks a bare "cuda"'s GPU."""
    if name == "auto":
        name = "cuda" if torch.cuda.is_available() else "cpu"
    kind, _, index = str(name).partition(":")
    known = name in ("cpu", "cuda") or (kind in ("cpu", "cuda") and (index or "0").isdigit())
    require(known, f"device must be auto, cpu, cuda or cuda:N, not {name!r}")
    if kind == "cpu":
        return torch.device("cpu")
    gpu, gpus = int(index or os.environ.get("LOCAL_RANK", "0")), torch.cuda.device_count()
    require(gpu < gpus, f"device cuda:{gpu} was asked for, but torch sees {gpus} GPUs")
    return torch.device("cuda", gpu)


def resolve_dtype(precision: Precision, device: torch.device) -> torch.dtype:
    """The network's number type; "auto" is the fastest that the hardware has natively."""
    if precision != "auto":
        dtype: torch.dtype = getattr(torch, precision)
        return dtype
    if device.type == "cuda":
        native = torch.cuda.is_bf16_supported(including_emulation=False)
        return torch.bfloat16 if native else torch.float16
    return torch.bfloat16 if torch.cpu._is_avx512_bf16_supported() else torch.float32


def available_cores() -> int:
    """The cores that this process may use, divided evenly among the ranks on this machine."""
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    return max(1, (cores or 1) // int(os.environ.get("LOCAL_WORLD_SIZE", 1)))


def in_threads(function: Callable[..., T], *arguments: Iterable[Any]) -> list[T]:
    """`map` over as many threads as torch has, for image work that releases the GIL."""
    with ThreadPoolExecutor(torch.get_num_threads()) as pool:
        return list(pool.map(function, *arguments))


def on_all_cores(function: Callable[[Any], T], items: Iterable[Any]) -> list[T]:
    """`map` for tensor work: torch's threads go to whole items, which scales better.

    Under torchrun, which gives torch one thread, the rank uses its part of the cores.
    """
    items, before = list(items), torch.get_num_threads()
    cores = available_cores() if "LOCAL_WORLD_SIZE" in os.environ else before
    workers = min(cores, len(items), _MOST_WORKERS)
    if workers <= 1:
        return list(map(function, items))
    torch.set_num_threads(cores // workers)  # New threads start with this number.
    try:
        with ThreadPoolExecutor(workers) as pool:
            return list(pool.map(function, items))
    finally:
        torch.set_num_threads(before)


@dataclass(frozen=True)
class World:
    """This process among its peers. Alone, every collective is the identity."""

    device: torch.device
    rank: int = 0
    size: int = 1

    @property
    def is_main(self) -> bool:
        return self.rank == 0

    def mean(self, value: Tensor) -> Tensor:
        """The mean of `value` over all ranks."""
        if self.size == 1:
            return value
        value = value / self.size
        dist.all_reduce(value)
        return value

    def broadcast(self, tensors: Iterable[Tensor]) -> None:
        """Overwrite `tensors` with the main rank's."""
        for tensor in tensors if self.size > 1 else ():
            dist.broadcast(tensor, src=0)

    def gather(self, value: T) -> list[T]:
        """Every rank's `value`, in rank order, on every rank."""
        values: list[Any] = [value] * self.size
        if self.size > 1:
            dist.all_gather_object(values, value)
        return values

    def from_main(self, compute: Callable[[], T]) -> T:
        """What `compute` gives on the main rank, on every rank."""
        return self.gather([compute()] if self.is_main else [])[0][0]

    def barrier(self) -> None:
        self.gather(None)


@contextmanager
def join_world(device_name: str = "auto", patience: timedelta | None = None) -> Iterator[World]:
    """Join the processes that torchrun started, if it did. They wait `patience` for each other."""
    require(
        not device_name.startswith("cuda:") or int(os.environ.get("LOCAL_WORLD_SIZE", 1)) == 1,
        f"device {device_name} would put every rank on one GPU; use device cuda, and choose the "
        "GPUs with CUDA_VISIBLE_DEVICES",
    )
    device = resolve_device(device_name)
    if device.type == "cuda":
        torch.cuda.set_device(device)
    if int(os.environ.get("WORLD_SIZE", 1)) == 1:
        yield World(device)
        return
    os.environ.setdefault("RAYON_NUM_THREADS", str(available_cores()))  # for hotcoco
    nccl = device.type == "cuda" and dist.is_nccl_available()  # Windows has no NCCL.
    dist.init_process_group("nccl" if nccl else "gloo", timeout=patience)
    # No `finally`: a failing rank must exit at once, so that torchrun stops the others.
    yield World(device, dist.get_rank(), dist.get_world_size())
    # DDP holds the group in a cycle. Left alive, its threads can abort the interpreter's exit.
    gc.collect()
    dist.destroy_process_group()
