"""What other code learns about a run, and which folders it accepts."""

import shutil
from dataclasses import replace

import pytest
import torch

from yolov8_uq import InputError
from yolov8_uq.data.formats import load_dataset
from yolov8_uq.data.scenes import write_scenes
from yolov8_uq.model.runs import RunFacts, checkpoints_in
from yolov8_uq.training.loop import train


def to_version_1(file):
    checkpoint = torch.load(file)
    del checkpoint["run"]
    torch.save(checkpoint | {"version": 1}, file)


def test_an_ensemble_is_used_only_when_it_is_complete(config):
    config = replace(config, epochs=1, members=2)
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
