"""A run's folder: what it tells other code, what it survives and what it refuses."""

import shutil
import threading
from dataclasses import replace
from unittest import mock

import pandas as pd
import pytest
import torch

from tests.training.conftest import assert_identical, weights_of
from yolov8_uq import InputError, load_model
from yolov8_uq.data.formats import load_dataset
from yolov8_uq.data.scenes import write_scenes
from yolov8_uq.model.runs import RunFacts, checkpoints_in
from yolov8_uq.model.trunk import Backbone
from yolov8_uq.training import loop, run_folder
from yolov8_uq.training.loop import train
from yolov8_uq.training.recipes.swag import Swag, SwagConfig


def to_version_1(file):
    checkpoint = torch.load(file)
    del checkpoint["run"]
    for name in ("images", "white_level"):
        del checkpoint["training"]["identity"][name]
    torch.save(checkpoint | {"version": 1}, file)


def test_an_ensemble_is_used_only_when_it_is_complete(config):
    config = replace(config, epochs=1, batch_size=10, members=2)
    train(replace(config, member=0))
    with pytest.raises(InputError, match=r"1 of its 2 members are missing \(member_1\)"):
        checkpoints_in(config.out)
    assert checkpoints_in(config.out / "member_0") == [config.out / "member_0/last.pt"]
    assert train(config) == checkpoints_in(config.out)

    grown = train(replace(config, members=3))
    assert checkpoints_in(config.out) == grown
    facts = RunFacts.read(grown[2])
    assert (facts.member, facts.members, facts.epochs, len(facts.history)) == (2, 3, 1, 1)

    for file in grown:
        to_version_1(file)
    assert checkpoints_in(config.out) == grown
    assert RunFacts.read(grown[2]) == replace(facts, member=None, members=None, images=[])
    grown[1].unlink()
    with pytest.raises(InputError, match=r"member_1: holds no last\.pt"):
        checkpoints_in(config.out)
    shutil.rmtree(grown[1].parent)
    with pytest.raises(InputError, match="1 of its 3 members are missing"):
        checkpoints_in(config.out)


def test_a_checkpoint_names_the_images_of_every_run_that_it_comes_from(config, tmp_path):
    (first,) = train(replace(config, epochs=1))
    write_scenes(other := tmp_path / "other", "train", 4, seed=1)
    (tuned,) = train(replace(config, epochs=1, weights=first, data=other, out=tmp_path / "tuned"))
    digests = [load_dataset(data, "train").image_digests() for data in (config.data, other)]
    assert set(RunFacts.read(tuned).images) == {*digests[0], *digests[1]}
    assert not torch.backends.cudnn.benchmark


def fail(*_, **__):
    raise MemoryError


def train_until_it_fails(config, owner, name, replacement=fail):
    with mock.patch.object(owner, name, replacement), pytest.raises(MemoryError):
        train(config)


def test_no_epoch_is_lost_to_what_follows_it(config, monkeypatch):
    config = replace(config, val_split="val", batch_size=10, accumulate=2)
    config = replace(config, swag=SwagConfig(skip_epochs=0, rank=2, samples=2))
    passes, forward = [], Backbone.forward
    monkeypatch.setattr(Backbone, "forward", lambda m, x: passes.append(len(x)) or forward(m, x))
    train_until_it_fails(config, Swag, "draws")
    with pytest.raises(InputError, match="before it stored its weight draws"):
        checkpoints_in(config.out)

    monkeypatch.setattr(loop, "_epoch", fail)
    train_until_it_fails(config, loop, "validate")
    draws = load_model(*checkpoints_in(config.out)).draws
    assert draws
    assert_identical(load_model(*train(config)).draws, draws)
    assert pd.read_csv(config.out / "history.csv")["map"].notna().tolist() == [False, True]
    assert max(passes) == 5  # What follows an epoch needs no more memory than the epoch.


def test_a_locked_history_does_not_stop_training(config, monkeypatch, caplog):
    config = replace(config, batch_size=10)

    def held_by_a_spreadsheet(path):
        raise PermissionError(13, "Permission denied", str(path))

    with monkeypatch.context() as patch:
        patch.setattr(run_folder, "atomic_text", held_by_a_spreadsheet)
        train(config)
    assert "history.csv" in caplog.text
    train(config)
    assert len(pd.read_csv(config.out / "history.csv")) == 2


@pytest.mark.parametrize("name", ["config.yaml", "environment.yaml", "history.csv", "last.pt"])
def test_a_file_of_the_user_is_not_replaced(config, name):
    config.out.mkdir()
    (config.out / name).write_text("mine")
    with pytest.raises(InputError, match=name):
        train(config)
    assert {file.name: file.read_text() for file in config.out.iterdir()} == {name: "mine"}


@pytest.mark.parametrize("slow_disk", [False, True])
def test_copied_data_resumes_and_a_changed_pixel_does_not(config, tmp_path, monkeypatch, slow_disk):
    epoch, digest, may_read = loop._epoch, loop.file_digest, threading.Event()
    train_until_it_fails(
        config, loop, "_epoch", lambda *a: fail() if a[0].steps_taken else epoch(*a)
    )
    saved = weights_of(config.out / "last.pt")
    config = replace(config, data=shutil.copytree(config.data, tmp_path / "copy"))
    image = config.data / "images/train/train0003.bmp"
    original = image.read_bytes()
    image.write_bytes(original[:-1] + bytes([original[-1] ^ 1]))
    if slow_disk:  # The images are read only once training has begun.
        monkeypatch.setattr(run_folder, "_WAIT_FOR_DIGESTS_S", 0)
        monkeypatch.setattr(loop, "file_digest", lambda file: may_read.wait(60) and digest(file))
        monkeypatch.setattr(loop, "_epoch", lambda *a: may_read.set() or epoch(*a))
    with pytest.raises(InputError, match="contents of the training images"):
        train(config)
    assert may_read.is_set() == slow_disk
    assert_identical(weights_of(config.out / "last.pt"), saved)
    image.write_bytes(original)
    assert RunFacts.read(*train(config)).finished
