"""A run's folder: its checkpoint, its record and its curves."""

import csv
from collections.abc import Iterator
from contextlib import contextmanager
from multiprocessing.pool import AsyncResult
from typing import Any

from filelock import FileLock, Timeout

from yolov8_uq.data.dataset import Dataset
from yolov8_uq.errors import InputError, require
from yolov8_uq.files import atomic_text, file_digest
from yolov8_uq.model.checkpoint import read_checkpoint, save_model
from yolov8_uq.model.runs import RunFacts
from yolov8_uq.settings import differences
from yolov8_uq.training.config import TrainConfig
from yolov8_uq.training.recipes.base import Recipe
from yolov8_uq.training.step import Learner


class RunFolder:
    """A run resumes only if its `identity`, all that decides the result, is unchanged."""

    def __init__(
        self,
        config: TrainConfig,
        dataset: Dataset,
        digests: AsyncResult[list[str]],
        recipe: Recipe,
        member: int | None,
        members: int | None,
    ) -> None:
        weights = config.weights and file_digest(config.weights)
        recipe_name = f"{type(recipe).__name__} {recipe.identity}".strip()
        inputs = {"data": dataset.fingerprint(), "weights": weights, "recipe": recipe_name}
        self.identity = config.decisive() | inputs
        self.config, self.digests, self.member, self.members = config, digests, member, members
        source = RunFacts.read(config.weights) if config.weights else None
        self.earlier_images = source.images if source else []
        self.checkpoint = config.out / "last.pt"
        self.history: list[dict[str, float]] = []

    def open(self) -> dict[str, Any] | None:
        """The checkpoint to resume from, if there is one."""
        if not self.checkpoint.exists():
            return None
        checkpoint = read_checkpoint(self.checkpoint)
        training = checkpoint.get("training")
        if not training:
            raise InputError(f"{self.checkpoint}: exists and cannot be resumed; choose another out")
        changes = differences(training["identity"], self.identity)
        require(
            not changes,
            f"{self.config.out}: holds a run with other settings ({changes}); "
            "restore them to resume it, or choose another out",
        )
        self.history = training["history"]
        return checkpoint

    @contextmanager
    def writing(self) -> Iterator[None]:
        """Claim the folder, so that a job submitted twice does not write into it twice."""
        self.config.out.mkdir(parents=True, exist_ok=True)
        try:
            lock = FileLock(self.config.out / ".lock").acquire(blocking=False)
        except Timeout:
            raise InputError(f"{self.config.out}: another process is training here") from None
        with lock:
            yield

    def save(self, learner: Learner, epoch: dict[str, float]) -> None:
        """Record a finished epoch. The checkpoint goes last: it is what makes the epoch count."""
        self.history.append(epoch)
        columns = dict.fromkeys(name for row in self.history for name in row)
        with atomic_text(self.config.out / "history.csv") as file:
            writer = csv.DictWriter(file, list(columns), lineterminator="\n")
            writer.writeheader()
            writer.writerows(self.history)
        state: dict[str, Any] = {"identity": self.identity, "history": self.history}
        facts = RunFacts(
            history=self.history,
            epochs=self.config.total_epochs,
            finished=len(self.history) == self.config.total_epochs,
            member=self.member,
            members=self.members,
            images=sorted({*self.earlier_images, *self.digests.get()}),
        )
        state["learner"] = learner.state_dict()
        save_model(learner.average.model, self.checkpoint, state, facts.plain())
