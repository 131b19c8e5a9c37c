"""The audit, on scenes whose labels are exact until a test spoils them."""

import json
import shutil
from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
import torch

from tests.builders import find_blobs, make_boxes, make_dataset, make_detections, make_truth
from yolov8_uq import TTA, ExternalDetector, InputError, Predictor
from yolov8_uq.audit.issues import find_issues
from yolov8_uq.audit.planting import DUPLICATE, MISPLACED, NONE, SPURIOUS, WRONG_CLASS, plant
from yolov8_uq.commands.audit import AuditConfig, _training_note, audit
from yolov8_uq.commands.main import main
from yolov8_uq.data.formats import load_dataset
from yolov8_uq.data.scenes import CLASSES
from yolov8_uq.model.runs import RunFacts
from yolov8_uq.seeding import seeded
from yolov8_uq.structures import Boxes, Truth
from yolov8_uq.study.results import BOX

SUGGESTED_BOX = [f"suggested_{edge}" for edge in BOX]
LABELS = "annotations/instances_val.json"


def corners(bbox):
    x, y, width, height = bbox
    return pytest.approx([x, y, x + width, y + height], abs=1e-3)


def test_one_error_of_each_kind_comes_first_with_its_correction(scenes, tmp_path):
    data, out = shutil.copytree(scenes, tmp_path / "data"), tmp_path / "out"
    document = json.loads((data / LABELS).read_text())
    labels, rng = document["annotations"], np.random.default_rng(0)
    results = [label | {"score": rng.uniform(0.7, 0.95)} for label in labels]
    (tmp_path / "results.json").write_text(json.dumps(results))
    names = ["=<b>x", *CLASSES[1:]]
    document["categories"][0]["name"] = names[0]
    dropped, moved, swapped = (
        labels.pop(),
        results[0],
        next(r for r in results[9:] if r["category_id"]),
    )
    x, y, width, height = moved["bbox"]
    labels[0] = moved | {"bbox": [x + width / 6, y + height / 6, width * 0.8, height * 0.75]}
    labels[results.index(swapped)] = swapped | {"category_id": 0}
    labels.append(labels[20] | {"id": 999, "bbox": [0, 0, 9, 9]})
    (data / LABELS).write_text(written := json.dumps(document))

    words = ["--detections", tmp_path / "results.json", "--data", data, "--out", out]
    assert main(["audit", *map(str, words)]) == 0
    issues = pd.read_csv(out / "issues.csv")
    assert list(issues.columns[:7]) == ["file", "kind", "probability", *BOX]
    assert issues.probability.is_monotonic_decreasing
    assert (issues.probability > 0.5).tolist()[:5] == [True] * 4 + [False] * (len(issues) > 4)
    first = issues[:4].set_index("kind")
    ids = dict(wrong_class=swapped["id"], misplaced=moved["id"], spurious=999)
    assert first.annotation.dropna().to_dict() == ids
    assert first.loc["missing", BOX].tolist() == corners(dropped["bbox"])
    assert first.loc["misplaced", BOX].tolist() == corners(labels[0]["bbox"])
    assert first.loc["misplaced", SUGGESTED_BOX].tolist() == corners(moved["bbox"])
    assert first.loc["spurious", ["suggested_label", *SUGGESTED_BOX]].isna().all()
    assert first.label["wrong_class"] == "'=<b>x"
    assert first.suggested_label["wrong_class"] == names[swapped["category_id"]]
    page = (out / "index.html").read_text()
    assert ("=&lt;b&gt;x" in page, "<b>x" in page, "It is not known" in page) == (True, False, True)
    assert (data / LABELS).read_text() == written


def test_a_predictor_gives_the_same_issues_again_and_replaces_no_other_file(scenes, tmp_path):
    predictor = Predictor(TTA(ExternalDetector(find_blobs, CLASSES, 96), scales=[1]))
    config = AuditConfig(data=scenes, out=tmp_path)
    pd.testing.assert_frame_equal(audit(config, predictor), audit(config, predictor))
    (tmp_path / "issues.csv").write_text("notes")
    with pytest.raises(InputError, match="would be replaced"):
        audit(config, predictor)


def test_one_class_in_a_dozen_images_and_too_few_images():
    boxes = [[10 + 20 * (i % 4), 10 + i, 25 + 20 * (i % 4), 40 + i] for i in range(48)]
    image = [i // 4 for i in range(48)]
    weak = make_boxes(boxes, torch.linspace(0.7, 0.9, 48), image=image)
    data = make_dataset(make_truth([*boxes[1:], [5, 5, 5, 9]], image=[*image[1:], 11]), 12, 1)
    data = replace(data, paths=np.char.add("caf\udce9", data.paths))
    with seeded(0):
        issues = find_issues(data, make_detections(weak, 1), weak)
    assert issues.kind[:2].tolist() == ["spurious", "missing"]  # The first has no area.
    assert issues.file.iloc[1] == r"caf\udce90.jpg"
    assert "wrong_class" not in set(issues.kind)
    with pytest.raises(InputError, match="in only 2 images"):
        find_issues(data, make_detections(weak[:8], 1), weak[:8])
    with pytest.raises(InputError, match="in only 0 images"):
        find_issues(data, make_detections(weak[:0], 1), weak[:0])


def test_the_later_of_two_labels_on_one_object_is_spurious(scenes):
    data = load_dataset(scenes, "val")
    weak = Boxes(data.truth.image, data.truth.boxes, data.truth.labels, torch.ones(len(data.truth)))
    twins = replace(data.truth[::40], boxes=data.truth.boxes[::40] + 1)
    truth = Truth.merge([data.truth, twins])
    with seeded(0):
        issues = find_issues(make_dataset(truth, len(data), 2), make_detections(weak, 2), weak)
    likely = issues[: len(twins)].sort_index()
    assert set(likely.kind) == {"spurious"}
    assert np.allclose(likely[BOX], twins.boxes)
    assert likely.duplicate_of.tolist() == [
        str(1 + row - data.starts[data.truth.image[row]]) for row in range(0, len(data.truth), 40)
    ]


def test_planting_changes_what_it_says_and_spares_crowds():
    count = 2000
    truth = make_truth([[20, 20, 60, 70]] * count, [3] * count, crowd=[1, 0, 0, 0] * (count // 4))
    data = replace(make_dataset(truth, 1, 5), truth=truth, category_ids=("", 1, "", 3, 4))
    with seeded(0):
        spoiled, kind, removed = plant(data, rival=torch.tensor([4, -1] * (count // 2)))
    assert len(spoiled) + len(removed) == count + (kind >= SPURIOUS).sum()
    assert (kind[spoiled.crowd] == NONE).sum() == count // 4
    assert torch.equal(spoiled.labels != 3, kind == WRONG_CLASS)
    assert set(spoiled.labels.tolist()) == {1, 3, 4}
    has_moved = (spoiled.boxes != truth.boxes[0]).any(1)
    assert torch.equal(has_moved, torch.isin(kind, torch.tensor([MISPLACED, SPURIOUS, DUPLICATE])))


def test_the_note_says_what_the_checkpoints_know_of_the_images(scenes, members, tmp_path):
    data, file = load_dataset(scenes, "val"), tmp_path / "last.pt"

    def note(images, *others):
        run = RunFacts(history=[], epochs=0, finished=True, images=images).plain()
        torch.save(torch.load(members[0]) | {"run": run}, file)
        return _training_note(data, [file, *others])

    assert "trained on 3 of these 35 images" in note(data.image_digests()[:3], members[1])
    assert "record none of these" in note(["0" * 16])
    assert "not known" in note(["0" * 16], members[1])
    assert "not known" in note([])
