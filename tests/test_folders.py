import errno
import fcntl
import os
import shutil
import signal
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import pytest
from filelock import FileLock
from PIL import Image, ImageDraw

from yolov8_uq import folders, save_model
from yolov8_uq.errors import InputError
from yolov8_uq.files import write_text
from yolov8_uq.folders import Record, claim

# Loads the package's modules without its __init__, which would import torch.
HOLDER = """
import errno, fcntl, pathlib, socket, sys, types
sys.modules["yolov8_uq"] = package = types.ModuleType("yolov8_uq")
package.__path__ = [sys.argv[1]]
def no_flock(*_):
    raise OSError(errno.ENOSYS, "no flock")
if sys.argv[3] == "elsewhere":
    fcntl.flock, socket.gethostname = no_flock, lambda: "another-node"
from yolov8_uq import files, folders
folders.LEASE_SECONDS = 1.0
with folders.claim(out := pathlib.Path(sys.argv[2])):
    files.write_text(out / "a.txt", "first")
    print(flush=True)
    sys.stdin.readline()
    files.write_text(out / "a.txt", "late")
"""

# The starts of files as version 0.1 wrote them, and of other people's files with those names.
OLD_AND_FOREIGN = {
    "config.yaml": ("last_layer_ensemble: null\nlast_layer_vi: null\nswag: null\n", "names: [a]\n"),
    "results.csv": ("method,corruption,severity,metric,value,low,high\n", "epoch,train/box_loss\n"),
    "history.csv": ("epoch,box,classes,dfl,lr,images_per_second,map\n", "epoch,loss,lr\n"),
    "detections.json": (
        '{"categories": [{"id": 0, "name": "a"}],\n"annotations": [\n],\n"images": []}\n',
        '{"categories": [{"id": 0, "name": "a"}], "annotations": [], "images": []}',
    ),
}


def contents(folder):
    return {path: path.is_file() and path.read_bytes() for path in folder.rglob("*")}


@contextmanager
def holder(out, where, monkeypatch):
    """Another process that holds `out`: on this machine, or on another and without flock."""

    def no_flock(*_):
        raise OSError(errno.ENOSYS, "no flock")

    monkeypatch.setattr(folders, "LEASE_SECONDS", 1.0)
    if where == "elsewhere":
        monkeypatch.setattr(fcntl, "flock", no_flock)
    command = [sys.executable, "-c", HOLDER, os.path.dirname(folders.__file__), out, where]  # noqa: PTH120
    pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
    with subprocess.Popen(command, **pipes) as process:
        try:
            assert process.stdout.readline(), process.stderr.read()
            yield process
        finally:
            process.kill()


@pytest.mark.parametrize("where", ["here", "elsewhere"])
def test_a_live_holder_excludes_and_a_killed_one_does_not(tmp_path, where, monkeypatch):
    (tmp_path / ".lock").write_text("4242\nan-old-node\n")
    with holder(tmp_path, where, monkeypatch):
        before = contents(tmp_path)
        with pytest.raises(InputError, match="another process"), claim(tmp_path):
            pass
        assert contents(tmp_path) == before
    with claim(tmp_path, "a.txt"):
        write_text(tmp_path / "a.txt", "second")
    assert (tmp_path / "a.txt").read_text() == "second"


def test_a_suspended_holder_that_lost_its_lease_writes_nothing_more(tmp_path, monkeypatch):
    with holder(tmp_path, "elsewhere", monkeypatch) as process:
        process.send_signal(signal.SIGSTOP)
        with claim(tmp_path):
            process.send_signal(signal.SIGCONT)
            assert b"another process has taken over" in process.communicate(b"\n")[1]
    assert (tmp_path / "a.txt").read_text() == "first"


def test_a_running_version_0_1_and_another_thread_are_excluded(tmp_path):
    def enter():
        with claim(tmp_path):
            pass

    with FileLock(tmp_path / ".lock"), pytest.raises(InputError, match="another process"):
        enter()
    with claim(tmp_path), ThreadPoolExecutor() as pool:
        enter()
        with pytest.raises(InputError, match="another process"):
            pool.submit(enter).result()


@pytest.mark.parametrize("how", ["before", "later", "edited", "folder", "link"])
def test_other_peoples_files_are_neither_replaced_nor_removed(tmp_path, how):
    file = tmp_path / "sub" / "a b\n%41.txt"
    if how != "before":
        with claim(tmp_path):
            write_text(file if how == "edited" else tmp_path / "other.txt", "ours")
    file.parent.mkdir(exist_ok=True)
    make = {"folder": file.mkdir, "link": lambda: file.symlink_to("nowhere")}
    make.get(how, lambda: file.write_text("theirs"))()
    before, name = contents(tmp_path), f"sub/{file.name}"
    with pytest.raises(InputError, match="would be replaced"), claim(tmp_path, name):
        pytest.fail("work began")
    with claim(tmp_path) as folder:
        folder.remove([name])
        with pytest.raises(InputError, match="would be replaced"):
            write_text(file, "ours")
    assert contents(tmp_path) == before


def test_a_failure_before_the_first_write_leaves_no_folder(tmp_path):
    with pytest.raises(KeyError), claim(tmp_path / "new" / "out"):
        raise KeyError
    assert not contents(tmp_path)


def test_copied_and_nested_folders_stay_ours(tmp_path):
    names = ["x" * 251 + ".txt", "inner/b.txt", "sub/é %41.txt"]
    with claim(tmp_path / "one"), claim(tmp_path / "one" / "inner"):
        for name in names:
            write_text(tmp_path / "one" / name, "1")
    with (tmp_path / "one" / folders.STATE / "files").open("a") as record:
        record.write("\n12ab")  # a line that a crash cut short
    out = shutil.copytree(tmp_path / "one", tmp_path / "two", copy_function=shutil.copy)
    with claim(out / "inner", "b.txt"), claim(out, names[0], names[2]) as folder:
        write_text(out / names[0], "2")
        folder.remove(names[2:])
    assert Record(out).owns(names[0])
    assert not (out / "sub").exists()


def test_checkpoints_and_stores_need_no_record(tmp_path, model):
    chunk = "store/0123456789abcdef/ranked/00000.parquet"
    save_model(model, tmp_path / "last.pt")
    write_text(tmp_path / chunk, "by another rank")
    assert all(map(Record(tmp_path).owns, ["last.pt", chunk]))
    (tmp_path / "last.pt").write_bytes(b"PK another program's")
    assert not Record(tmp_path).owns("last.pt")


@pytest.mark.parametrize("name", OLD_AND_FOREIGN)
def test_files_of_version_0_1_are_told_from_foreign_ones(tmp_path, name):
    old, foreign = OLD_AND_FOREIGN[name]
    (tmp_path / "environment.yaml").write_text("- yolov8_uq: 0.1.0\n")
    (tmp_path / name).write_text(foreign)
    assert not Record(tmp_path).owns(name)
    (tmp_path / name).write_text(old)
    with claim(tmp_path, name):
        write_text(tmp_path / "environment.yaml", "rewritten")
    assert Record(tmp_path).owns(name)


def test_drawings_of_version_0_1_are_told_from_photos(tmp_path):
    (tmp_path / "pictures").mkdir()
    picture = Image.new("RGB", (640, 506), (20, 20, 20))
    picture.save(tmp_path / "pictures" / "night.jpg", quality=90)
    ImageDraw.Draw(picture).rectangle((7, 488, 17, 498), (86, 180, 233))
    picture.save(tmp_path / "pictures" / "drawn.jpg", quality=90)
    assert Record(tmp_path).names() == ["pictures/drawn.jpg"]
