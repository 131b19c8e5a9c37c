import platform
import subprocess
import sys
import threading

import pytest
import torch

from tests.builders import blotches, lively_model
from yolov8_uq import Predictor
from yolov8_uq.process import exact_float32

HOST_PROGRAM = """
import numpy as np, torch
from tests.builders import blotches, lively_model
from yolov8_uq import Predictor
from yolov8_uq.process import _resident_bytes, exact_float32, reusing_freed_memory

def kept_of_512_mb():
    before = _resident_bytes()
    np.ones(2**29, np.uint8)
    return (_resident_bytes() - before) / 2**20

start = _resident_bytes()
with reusing_freed_memory():
    Predictor(lively_model())([blotches()])
    assert kept_of_512_mb() > 400
assert _resident_bytes() - start < 2**28
assert kept_of_512_mb() < 32

# What inherited its precision before our call still does so after it.
if hasattr(torch.backends, "fp32_precision"):
    torch.backends.fp32_precision = "tf32"
    with exact_float32():
        assert torch.backends.cuda.matmul.fp32_precision == "ieee"
    assert torch.backends.cuda.matmul.fp32_precision == "tf32"
    torch.backends.fp32_precision = "ieee"
    assert torch.backends.cuda.matmul.fp32_precision == "ieee"
"""


def tf32_allowed():
    cudnn, matmul = torch.backends.cudnn, torch.backends.cuda.matmul
    if hasattr(torch.backends, "fp32_precision"):
        return cudnn.conv.fp32_precision == "tf32", matmul.fp32_precision == "tf32"
    return cudnn.allow_tf32, matmul.allow_tf32


@pytest.fixture
def host_uses_tf32():
    torch.set_float32_matmul_precision("high")
    yield
    torch.set_float32_matmul_precision("highest")


@pytest.mark.skipif(platform.libc_ver()[0] != "glibc", reason="only glibc's allocator is set")
def test_the_host_program_gets_its_memory_and_its_settings_back():
    subprocess.run([sys.executable, "-c", HOST_PROGRAM], check=True)


def test_the_network_runs_without_tf32(host_uses_tf32):
    predictor, seen = Predictor(lively_model()), set()
    predictor.sampler.register_forward_pre_hook(lambda *_: seen.add(tf32_allowed()))
    predictor([blotches()])
    assert seen == {(False, False)}
    assert tf32_allowed() == (True, True)
    assert torch.get_float32_matmul_precision() == "high"


def test_a_setting_lasts_until_the_last_of_overlapping_calls_ends(host_uses_tf32):
    started, may_end = threading.Event(), threading.Event()

    @exact_float32()
    def call():
        started.set()
        may_end.wait(60)

    with exact_float32():
        (thread := threading.Thread(target=call)).start()
        started.wait()
    meanwhile = tf32_allowed()
    may_end.set()
    thread.join()
    assert (meanwhile, tf32_allowed()) == ((False, False), (True, True))
