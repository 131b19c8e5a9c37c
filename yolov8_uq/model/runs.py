"""What a training run's checkpoint says about the run, and which checkpoints a folder holds."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Self

from yolov8_uq.errors import require
from yolov8_uq.model.checkpoint import read_checkpoint


@dataclass(frozen=True, kw_only=True)
class RunFacts:
    history: list[dict[str, float]]
    """The rows of history.csv, one for each epoch that is done."""
    epochs: int
    """The epochs that were planned."""
    finished: bool
    """Whether all epochs are done, and any weight draws have been stored after them."""
    member: int | None = None
    """The run's index in its ensemble."""
    members: int | None = None
    """The size that was planned for the ensemble when this member was trained."""
    images: list[str] = field(default_factory=list)
    """The `file_digest` of each image that this run, or the runs it started from, trained on."""

    @classmethod
    def read(cls, checkpoint: Path) -> Self | None:
        """None for a checkpoint that `train` did not write."""
        fields = read_checkpoint(checkpoint, lazily=True).get("run")
        return cls(**{**fields, "images": fields.get("images", "").split()}) if fields else None

    def plain(self) -> dict[str, Any]:
        # One string loads far faster than a list of 100,000.
        return {**vars(self), "images": " ".join(self.images)}


def checkpoints_in(path: Path) -> list[Path]:
    """The checkpoints of an ensemble's folder, which must be complete, or that of a run or file."""
    runs = sorted(path.glob("member_*"), key=lambda run: (len(run.name), run.name))
    if not runs:
        return [checkpoint_of(path)]
    facts = list(map(_finished, runs))
    suffixes = [run.name.removeprefix("member_") for run in runs]
    present = {int(suffix) for suffix in suffixes if suffix.isdecimal()}
    planned = max(max(present, default=-1) + 1, *((run and run.members) or 0 for run in facts))
    missing = [f"member_{index}" for index in range(planned) if index not in present]
    require(
        not missing,
        f"{path}: {len(missing)} of its {planned} members are missing ({', '.join(missing[:5])}); "
        "train them, or name the members to use",
    )
    return [run / "last.pt" for run in runs]


def checkpoint_of(run: Path) -> Path:
    """A file itself, or the checkpoint in a run's folder if the run is finished."""
    if not run.is_dir():
        return run
    _finished(run)
    return run / "last.pt"


def _finished(run: Path) -> RunFacts | None:
    file = run / "last.pt"
    require(file.is_file(), f"{run}: holds no last.pt; train it, or name a checkpoint file")
    if facts := RunFacts.read(file):
        done = len(facts.history)
        cause = f"only {done} of {facts.epochs} epochs are done"
        if done == facts.epochs:
            cause = "stopped after its last epoch, before it stored its weight draws"
        require(facts.finished, f"{run}: {cause}; resume it, or name {file}")
    return facts
