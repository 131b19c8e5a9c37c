"""What an unfinished `predict` has found so far, so that it can resume after any interruption."""

import base64
import json
import zlib
from array import array
from collections import defaultdict
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch

from yolov8_uq import structures
from yolov8_uq.structures import Boxes, Detections


class Finished(NamedTuple):
    size: tuple[int, int]
    found: Detections
    picture: str = ""
    """The digest of its picture's file."""


class Progress:
    """A file with one line for each finished image or frame: a checksum, a key and the result.

    It is named after `identity`, a digest of all that decides the results besides the images.
    """

    def __init__(self, folder: Path, identity: str) -> None:
        self.file = folder / f"progress-{identity}"
        self._starts: dict[str, array[int]] = defaultdict(lambda: array("q"))
        if self.file.exists():
            with self.file.open("r+b") as file:
                end = 0
                for line in file:
                    if line[:9] != _checksum(line[9:]):  # cut short by a crash
                        break
                    self._starts[line.split(maxsplit=2)[1].decode()].append(end)
                    end += len(line)
                file.truncate(end)

    def get(self, key: str, frame: int) -> Finished | None:
        """What an earlier run added for this key, the `frame`th time."""
        if frame >= len(self._starts.get(key, ())):
            return None
        with self.file.open("rb") as file:
            file.seek(self._starts[key][frame])
            return Finished(*json.loads(file.readline().split(maxsplit=2)[2], object_hook=_decode))

    def add(self, key: str, finished: Finished) -> None:
        line = f"{key} {json.dumps(finished, default=_encode)}\n".encode()
        with self.file.open("ab") as file:
            file.write(_checksum(line) + line)

    def clear(self) -> None:
        """Forget this run, and the unfinished ones with other settings that it replaces."""
        for file in self.file.parent.glob("progress-*"):
            file.unlink()


def _checksum(line: bytes) -> bytes:
    return b"%08x " % zlib.crc32(line)


def _encode(value: Boxes | torch.Tensor) -> dict[str, Any]:
    if isinstance(value, Boxes):
        return {"class": type(value).__name__, "fields": vars(value)}
    numbers = value.numpy()
    encoded = base64.b64encode(numbers.tobytes()).decode()
    return {"base64": encoded, "dtype": numbers.dtype.str, "shape": numbers.shape}


def _decode(value: dict[str, Any]) -> Any:
    if "base64" in value:
        numbers = np.frombuffer(base64.b64decode(value["base64"]), value["dtype"])
        return torch.tensor(numbers.reshape(value["shape"]))
    return getattr(structures, value["class"])(**value["fields"]) if "class" in value else value
