"""Settings of the whole process, held only for the length of a call. Each is also a decorator."""

import ctypes
import mmap
import os
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from functools import wraps
from pathlib import Path
from typing import Any, TypeVar, cast

import torch

Setting = TypeVar("Setting", bound=Callable[[], AbstractContextManager[None]])

_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD, _M_MMAP_MAX = -1, -3, -4  # from malloc.h
_KEPT_BYTES = 2**27  # Mapping this again would slow a call on one image by 30%.


@contextmanager
def attribute_set(owner: object, name: str, value: object) -> Iterator[None]:
    before = getattr(owner, name)
    setattr(owner, name, value)
    try:
        yield
    finally:
        setattr(owner, name, before)


def while_anyone_needs(setting: Setting) -> Setting:
    """Of calls that nest or overlap in threads, the first sets it and the last restores it."""
    lock, stack, users = threading.Lock(), ExitStack(), 0

    @wraps(setting)
    def shared() -> Iterator[None]:
        nonlocal users
        with lock:
            if not users:
                stack.enter_context(setting())
            users += 1
        try:
            yield
        finally:
            with lock:
                users -= 1
                if not users:
                    stack.close()

    return cast(Setting, contextmanager(shared))


@while_anyone_needs
@contextmanager
def exact_float32() -> Iterator[None]:
    """Keep convolutions and matrix products in float32 from being rounded to TF32 or bfloat16."""
    backends: Any = torch.backends
    cudnn, mkldnn, matmul = backends.cudnn, backends.mkldnn, backends.cuda.matmul
    with ExitStack() as stack:
        if hasattr(backends, "fp32_precision"):
            # An inherited value reads like an own one. Going from the top down, only own values
            # still differ, so only they are set, and the rest go on inheriting afterwards.
            for owner in (backends, cudnn, cudnn.conv, matmul, mkldnn.conv, mkldnn.matmul):
                if owner.fp32_precision != "ieee":
                    stack.enter_context(attribute_set(owner, "fp32_precision", "ieee"))
        else:  # before torch 2.9
            stack.enter_context(attribute_set(cudnn, "allow_tf32", False))
            stack.callback(torch.set_float32_matmul_precision, torch.get_float32_matmul_precision())
            torch.set_float32_matmul_precision("highest")
        yield


@while_anyone_needs
@contextmanager
def reusing_freed_memory() -> Iterator[None]:
    """Have glibc keep freed memory for the next batch, unless the user has tuned it.

    Otherwise every large tensor is mapped and zeroed afresh, which takes a third of a CPU's time.
    """
    libc = ctypes.CDLL(None) if sys.platform == "linux" else None
    tuned = any(
        name.startswith(("MALLOC_MMAP", "MALLOC_TRIM", "GLIBC_TUNABLES")) for name in os.environ
    )
    if libc is None or not hasattr(libc, "gnu_get_libc_version") or tuned:
        yield
        return
    before = _resident_bytes()
    libc.mallopt(_M_MMAP_MAX, 0)
    libc.mallopt(_M_TRIM_THRESHOLD, 2**31 - 1)
    try:
        yield
    finally:
        # Any mallopt stops glibc from raising its thresholds as large blocks are freed. These are
        # the values that it ends at; those that it starts with would slow the host program down.
        libc.mallopt(_M_MMAP_MAX, 2**16)
        libc.mallopt(_M_MMAP_THRESHOLD, 2**25)
        libc.mallopt(_M_TRIM_THRESHOLD, 2**26)
        if _resident_bytes() - before > _KEPT_BYTES:
            libc.malloc_trim(0)


def _resident_bytes() -> int:
    return int(Path("/proc/self/statm").read_text().split()[1]) * mmap.PAGESIZE
