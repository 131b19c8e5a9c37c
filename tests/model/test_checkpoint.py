import os
import pickle
import types
from pathlib import Path

import dill
import pytest
import torch

from tests.builders import assert_same_rows, lively_model
from yolov8_uq import InputError, load_model, save_model
from yolov8_uq.model.checkpoint import read_checkpoint
from yolov8_uq.model.dropout import DropoutConfig


@torch.no_grad()
def test_a_checkpoint_rebuilds_the_model_from_tensors_and_plain_values(tmp_path):
    dropout = DropoutConfig(("neck", "backbone.pool"), 0.2, "block")
    model = lively_model(
        classes=("ü", "=1"), category_ids=(7, "x"), aleatoric="xywh", dropout=dropout
    )
    save_model(model, tmp_path / "m.pt")
    assert torch.load(tmp_path / "m.pt", weights_only=True)["version"] == 2

    stream = torch.get_rng_state()
    loaded = load_model(tmp_path / "m.pt")
    assert torch.equal(stream, torch.get_rng_state())
    assert loaded.spec == model.spec
    images = torch.rand(1, 3, 64, 96)
    assert_same_rows(loaded(images), model(images))


@pytest.mark.skipif(not Path("/dev/full").exists(), reason="needs a device that is always full")
def test_a_full_disk_leaves_the_previous_checkpoint(tmp_path, model):
    save_model(model, tmp_path / "m.pt")
    (tmp_path / ".m.pt.partial").symlink_to("/dev/full")
    with pytest.raises(OSError, match=r"No space.*m\.pt"):
        save_model(lively_model(seed=1), tmp_path / "m.pt")
    assert load_model(tmp_path / "m.pt").fingerprint() == model.fingerprint()
    assert [file.name for file in tmp_path.iterdir()] == ["m.pt"]


@pytest.mark.parametrize("function", [os.mkdir, torch.save])
def test_a_pickle_that_would_run_code_is_refused_without_running(tmp_path, function):
    marker = tmp_path / "marker"

    class Trap:
        def __reduce__(self):
            return function, ((str(marker),) if function is os.mkdir else (1, str(marker)))

    torch.save({"model": Trap()}, tmp_path / "trap.pt")
    with pytest.raises(InputError, match=f"trap.pt: refers to .*{function.__name__}"):
        load_model(tmp_path / "trap.pt")
    assert not marker.exists()


def edited(change):
    def write(file):
        checkpoint = torch.load(file)
        change(checkpoint)
        torch.save(checkpoint, file)

    return write


def flip_a_bit(file):
    data = bytearray(file.read_bytes())
    data[
        data.index(torch.load(file)["weights"]["backbone.stem.conv.weight"].numpy().tobytes())
    ] ^= 1
    file.write_bytes(data)


def test_a_checkpoint_saved_without_checksums_opens(tmp_path, model):
    torch.serialization.set_crc32_options(False)
    try:
        save_model(model, tmp_path / "m.pt")
    finally:
        torch.serialization.set_crc32_options(True)
    assert load_model(tmp_path / "m.pt").fingerprint() == model.fingerprint()


def test_dill_may_name_plain_types_and_no_others(tmp_path):
    torch.save({"a": {1}, "b": frozenset({2})}, file := tmp_path / "m.pt", pickle_module=dill)
    assert read_checkpoint(file) == {"a": {1}, "b": frozenset({2})}
    torch.save({"a": types.CodeType}, file, pickle_module=dill)
    with pytest.raises(InputError, match=r"m\.pt: refers to the type CodeType"):
        read_checkpoint(file)


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda f: f.unlink(), "no such checkpoint"),
        (lambda f: f.write_bytes(f.read_bytes()[:100_000]), "cut short"),
        (lambda f: f.write_bytes(pickle.dumps({})), "not a PyTorch checkpoint"),
        (lambda f: torch.save({"weight": torch.ones(1)}, f), "not a yolov8_uq or Ultralytics"),
        (lambda f: torch.save([1], f), "not a yolov8_uq or Ultralytics"),
        (edited(lambda c: c.update(version=99)), "needs a newer"),
        (edited(lambda c: c["weights"].pop("backbone.stem.conv.weight")), "backbone.stem.conv"),
        (edited(lambda c: c["weights"].update(stray=torch.ones(1))), "stray"),
        (flip_a_bit, "fails its CRC"),
        (edited(lambda c: c["weights"]["backbone.stem.norm.running_var"].fill_(torch.nan)), "NaN"),
        (edited(lambda c: c["weights"]["backbone.stem.norm.bias"].fill_(torch.inf)), "infinite"),
        (edited(lambda c: c["draws"].update(drawn=torch.tensor([torch.nan]))), "drawn holds NaN"),
    ],
)
def test_bad_files_are_refused_by_name(tmp_path, model, damage, message):
    save_model(model, tmp_path / "m.pt")
    damage(tmp_path / "m.pt")
    with pytest.raises(InputError, match=f"m.pt: .*{message}"):
        load_model(tmp_path / "m.pt")
