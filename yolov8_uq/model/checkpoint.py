"""Our checkpoints: tensors and plain values under a format version."""

import io
import zipfile
import zlib
from dataclasses import asdict
from os import PathLike
from pathlib import Path
from pickle import UnpicklingError
from typing import Any

import torch
from torch import Tensor

from yolov8_uq.errors import InputError, concerning, require
from yolov8_uq.files import atomic_write
from yolov8_uq.model.detector import Detector
from yolov8_uq.model.dropout import DropoutConfig
from yolov8_uq.model.spec import ModelSpec
from yolov8_uq.model.ultralytics import convert_ultralytics, stand_ins
from yolov8_uq.seeding import seeded

FORMAT = "yolov8_uq.checkpoint"
VERSION = 2
_DAMAGE = UnpicklingError, zipfile.BadZipFile, zlib.error, RuntimeError, ValueError, EOFError


def save_model(
    model: Detector,
    path: str | PathLike[str],
    training: dict[str, Any] | None = None,
    run: dict[str, Any] | None = None,
) -> None:
    """Write `model` atomically, with a trainer's own state and its public `RunFacts`."""
    checkpoint = {
        "format": FORMAT,
        "version": VERSION,
        "spec": asdict(model.spec),
        "weights": model.state_dict(),
        "draws": model.draws,
        "training": training,
        "run": run,
    }
    torch.save(checkpoint, whole := io.BytesIO())  # Torch would hide a full disk's error.
    with atomic_write(Path(path)) as file:
        file.write(whole.getbuffer())


def load_model(path: str | PathLike[str]) -> Detector:
    """Open one of our checkpoints or an Ultralytics YOLOv8 file, on the CPU, in evaluation mode.

    Nothing in the file is executed, and every tensor in it must find its place.
    """
    checkpoint = read_checkpoint(Path(path))
    with concerning(path):
        if checkpoint.get("format") == FORMAT:
            model = _build(_read_spec(checkpoint["spec"]), checkpoint["weights"])
            model.draws = checkpoint.get("draws", {})
        else:
            model = _build(*convert_ultralytics(checkpoint))
        _check_finite(model)
    return model


def read_checkpoint(path: Path, lazily: bool = False) -> dict[str, Any]:
    """The contents of a checkpoint, with inert stand-ins for any pickled objects."""
    last = (path if path.is_dir() else path.parent) / "last.pt"
    hint = f"did you mean {last}?" if last.is_file() else "nothing is downloaded"
    require(path.is_file(), f"{path}: no such checkpoint file; {hint}")
    require(zipfile.is_zipfile(path), f"{path}: not a PyTorch checkpoint, or cut short")
    try:
        if not lazily:
            _check_checksums(path)
        names = torch.serialization.get_unsafe_globals_in_checkpoint(path)
        with torch.serialization.safe_globals(stand_ins(names)):
            checkpoint = torch.load(path, map_location="cpu", weights_only=True, mmap=lazily)
    except InputError as error:
        raise InputError(f"{path}: {error}") from None
    except _DAMAGE as error:
        raise InputError(f"{path}: damaged, or not a checkpoint that is safe to open") from error
    require(isinstance(checkpoint, dict), f"{path}: not a yolov8_uq or Ultralytics checkpoint")
    if checkpoint.get("format") == FORMAT:
        version = checkpoint["version"]
        require(version <= VERSION, f"{path}: format version {version} needs a newer yolov8_uq")
        if version == 1 and (training := checkpoint.get("training")):
            history, epochs = training["history"], training["identity"]["epochs"]
            finished = len(history) == epochs
            checkpoint["run"] = {"history": history, "epochs": epochs, "finished": finished}
    return checkpoint


def _check_checksums(path: Path) -> None:
    """Torch does not check them. It can be told not to write them, and then they are 0."""
    with zipfile.ZipFile(path) as archive:
        if (name := archive.testzip()) and any(entry.CRC for entry in archive.infolist()):
            raise InputError(f"damaged: {name} fails its CRC checksum; copy or download it again")


def _check_finite(model: Detector) -> None:
    for name, tensor in (*model.state_dict().items(), *model.draws.items()):
        # A variance that overflowed in half precision only switches its channel off.
        wrong = tensor.isnan() if name.endswith("running_var") else ~tensor.isfinite()
        require(not wrong.any(), f"{name} holds NaN or infinite weights; its training diverged")


def _read_spec(fields: dict[str, Any]) -> ModelSpec:
    dropout = fields["dropout"] and DropoutConfig(**fields["dropout"])
    return ModelSpec(**{**fields, "dropout": dropout})


def _build(spec: ModelSpec, weights: dict[str, Tensor]) -> Detector:
    with seeded(0):  # Loading leaves the caller's random stream alone.
        model = Detector(spec)
    expected = model.state_dict()
    unmatched = sorted(
        key
        for key in expected.keys() | weights.keys()
        if key not in expected or key not in weights or expected[key].shape != weights[key].shape
    )
    require(
        not unmatched,
        f"{len(unmatched)} tensors do not fit YOLOv8{spec.size}, such as {''.join(unmatched[:1])}",
    )
    model.load_state_dict(weights)
    return model.eval()
