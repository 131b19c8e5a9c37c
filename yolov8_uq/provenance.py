"""What a result was made with: settings, versions and source."""

import platform
import subprocess
from importlib import metadata
from pathlib import Path
from typing import Any

import yaml

from yolov8_uq import __version__
from yolov8_uq.files import write_text
from yolov8_uq.settings import plain

_LIBRARIES = ("torch", "numpy", "pillow", "albumentations", "imagecorruptions-imaug")


def record_run(folder: Path, config: Any, **facts: object) -> None:
    """Write `config.yaml`, which `--config` accepts, and add this start to `environment.yaml`."""
    write_text(folder / "config.yaml", _yaml(plain(config)))
    versions = {
        name: found.version for name in _LIBRARIES for found in metadata.distributions(name=name)
    }
    start = {
        "yolov8_uq": __version__,
        "git_commit": _git_commit(),
        "python": platform.python_version(),
        **versions,
        **facts,
    }
    file = folder / "environment.yaml"
    starts = yaml.safe_load(file.read_bytes()) if file.exists() else []
    write_text(file, _yaml(starts if start in starts else [*starts, start]))


def _yaml(value: object) -> str:
    return yaml.safe_dump(value, sort_keys=False, allow_unicode=True)


def _git_commit() -> str | None:
    """The checkout's commit, marked if it has been edited since; None for an installed package."""
    root = Path(__file__).parent.parent
    if not (root / ".git").exists():
        return None
    command = ["git", "describe", "--always", "--dirty", "--abbrev=40", "--exclude=*"]
    try:
        return subprocess.run(command, cwd=root, capture_output=True, text=True).stdout.strip()
    except FileNotFoundError:
        return None
