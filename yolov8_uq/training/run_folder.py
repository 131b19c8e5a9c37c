"""A run's folder: its checkpoint, its record and its history."""

import csv
import logging
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from dataclasses import replace
from multiprocessing.pool import AsyncResult
from typing import Any

from yolov8_uq.data.dataset import Dataset
from yolov8_uq.errors import InputError, require
from yolov8_uq.files import atomic_text, file_digest
from yolov8_uq.folders import claim
from yolov8_uq.model.checkpoint import read_checkpoint, save_model
from yolov8_uq.model.runs import RunFacts
from yolov8_uq.provenance import record_run
from yolov8_uq.seeding import derive_seed
from yolov8_uq.settings import differences
from yolov8_uq.training.config import TrainConfig
from yolov8_uq.training.step import Learner

log = logging.getLogger(__name__)

_WAIT_FOR_DIGESTS_S = 5.0


class RunFolder:
    """A run resumes only if its `identity`, all that decides the result, is unchanged.

    `digests` are those of the training images. They take minutes for a large data set, so they are
    computed in the background, and compared at the latest before anything is saved.
    """

    def __init__(self, member: TrainConfig, digests: AsyncResult[list[str]]) -> None:
        self.config, self.digests = member.alone(), digests
        self.checkpoint = self.config.out / "last.pt"
        self.identity: dict[str, Any] = {}
        self.saved_identity: dict[str, Any] = {}
        self.facts = RunFacts(history=[], epochs=member.total_epochs, finished=False)
        if member.members > 1:
            self.facts = replace(self.facts, member=member.member, members=member.members)

    def claimed(self) -> AbstractContextManager[object]:
        """Lock the folder. A run that has begun goes on even if its record has been edited."""
        record = ("config.yaml", "environment.yaml", "history.csv")
        return claim(self.config.out, "last.pt", *(() if self.checkpoint.exists() else record))

    def open(self) -> dict[str, Any] | None:
        """The checkpoint to resume from, if there is one."""
        if not self.checkpoint.exists():
            return None
        checkpoint = read_checkpoint(self.checkpoint)
        if not checkpoint.get("training"):
            raise InputError(f"{self.checkpoint}: exists and cannot be resumed; choose another out")
        run, self.saved_identity = checkpoint["run"], checkpoint["training"]["identity"]
        self.facts = replace(self.facts, history=run["history"], finished=run["finished"])
        if self.saved_identity["aleatoric.head"] == "edges" and not self.config.aleatoric.head:
            # Version 0.1 trained this head by default, whatever head the weights had.
            head = replace(self.config.aleatoric, head="edges")
            self.config = replace(self.config, aleatoric=head)
        return checkpoint

    def identify(self, learner: Learner, dataset: Dataset) -> None:
        """Refuse to resume a run that was begun differently."""
        config, recipe, head = learner.config, learner.recipe, learner.model.aleatoric
        self.identity = config.decisive() | {
            "aleatoric.head": (head.coordinates if head.training else "kept") if head else "none",
            "data": dataset.fingerprint(),
            "weights": config.weights and file_digest(config.weights),
            "recipe": f"{type(recipe).__name__} {recipe.identity}".strip(),
        }
        settings = {name: value for name, value in self.saved_identity.items() if name != "images"}
        changes = differences(settings, self.identity)
        require(
            not changes,
            f"{config.out}: holds a run with other settings ({changes}); "
            "restore them to resume it, or choose another out",
        )
        if learner.world.is_main and "images" in self.saved_identity:
            self.digests.wait(None if self.facts.finished else _WAIT_FOR_DIGESTS_S)
            if self.digests.ready():
                self._check_images()

    def record(self, config: TrainConfig, **setting: object) -> None:
        with _only_warning():
            record_run(config.out, config, **setting)

    def save(self, learner: Learner) -> None:
        """Write the checkpoint, and then the table that can be made again from it."""
        self._check_images()
        state = {"identity": self.identity, "history": self.facts.history}
        training = {**state, "learner": learner.state_dict()}
        save_model(learner.average.model, self.checkpoint, training, self.facts.plain())
        self.write_history()

    def write_history(self) -> None:
        columns = dict.fromkeys(name for row in self.facts.history for name in row)
        with _only_warning(), atomic_text(self.config.out / "history.csv") as file:
            writer = csv.DictWriter(file, list(columns), lineterminator="\n")
            writer.writeheader()
            writer.writerows(self.facts.history)

    def _check_images(self) -> None:
        if "images" in self.identity:
            return
        digests = self.digests.get()
        images = self.identity["images"] = derive_seed(*digests)
        require(
            self.saved_identity.get("images", images) == images,
            f"{self.config.out}: holds a run on other data (the contents of the training images "
            "have changed); restore them to resume it, or choose another out",
        )
        source = self.config.weights and RunFacts.read(self.config.weights)
        earlier = source.images if source else ()
        self.facts = replace(self.facts, images=sorted({*digests, *earlier}))


@contextmanager
def _only_warning() -> Iterator[None]:
    """Training goes on if a file beside the checkpoint is edited, or locked by a spreadsheet."""
    try:
        yield
    except (OSError, InputError) as error:
        log.warning("Not updated: %s", error)
