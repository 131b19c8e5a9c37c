import json
from dataclasses import replace

import pandas as pd
import pytest
import torch

from tests.builders import find_blobs
from yolov8_uq import ExternalDetector, InputError, Predictor
from yolov8_uq.data.scenes import CLASSES, write_scenes
from yolov8_uq.study.config import StudyConfig
from yolov8_uq.study.evaluate import evaluate
from yolov8_uq.study.store import SampleStore
from yolov8_uq.study.study import Study


@pytest.fixture
def labels(tmp_path):
    """A COCO document in which every object has a triangle of its own as its mask."""
    write_scenes(tmp_path, "val", 8)
    (file,) = tmp_path.rglob("*.json")
    document = json.loads(file.read_text())
    for annotation in document["annotations"]:
        x, y, width, height = annotation["bbox"]
        annotation["segmentation"] = [[x, y, x + width, y, x, y + height]]
    return file, document


def with_variances(images):
    found = find_blobs(images)
    return [f | {"aleatoric_cov": torch.eye(4).expand(len(f["labels"]), 4, 4)} for f in found]


def config_for(file, document, root, out):
    """Scores a detector that is a little off, by a different amount for each object."""
    file.write_text(json.dumps(document))
    found = [
        a | {"bbox": [v + a["id"] % 5 for v in a["bbox"]], "score": 1 - a["id"] / 200}
        for a in document["annotations"]
    ]
    (root / "found.json").write_text(json.dumps(found))
    return StudyConfig(data=root, detections=root / "found.json", out=root / out, resamples=9)


def test_a_subset_scores_as_a_data_set_that_holds_nothing_else(labels, tmp_path):
    file, document = labels
    images, category = document["images"][2::2], document["categories"][1]
    listed = "\r\n".join(image["file_name"] for image in images[::-1])
    (tmp_path / "some.txt").write_text(f"{listed}\n\n", encoding="utf-8-sig")
    config = config_for(file, document, tmp_path, "subset")
    blobs = {"blobs": Predictor(ExternalDetector(with_variances, CLASSES), device="cpu")}
    config = replace(config, images=tmp_path / "some.txt", classes=category["name"])
    subset = evaluate(config, predictors=blobs)
    method, _ = Study.open(config.out).methods

    ids = {image["id"] for image in images}
    own = [
        a
        for a in document["annotations"]
        if a["image_id"] in ids and a["category_id"] == category["id"]
    ]
    assert (len(method.dataset), len(method.dataset.truth)) == (3, len(own))
    assert len(own) > 1
    document |= dict(images=images, annotations=own, categories=[category])
    alone = evaluate(config_for(file, document, tmp_path, "alone"), predictors=blobs)
    pd.testing.assert_frame_equal(subset, alone)
    assert subset.query("metric == 'pdq'").value.max() > 0


def test_classes_apply_to_every_method_and_images_need_their_own_folder(
    labels, tmp_path, monkeypatch
):
    config = replace(config_for(*labels, tmp_path, "study"), images=5)
    before = evaluate(replace(config, name="first"))
    monkeypatch.setattr(SampleStore, "write", None)
    both = evaluate(replace(config, name="second", classes="disc"))
    first, second = both.query("metric == 'detections_per_image'").value
    assert first == second < before.query("metric == 'detections_per_image'").value.item()
    for images in (None, 6):
        with pytest.raises(InputError, match="scores on 5 images of"):
            evaluate(replace(config, images=images))
    with pytest.raises(InputError, match="no class named 'cat'"):
        evaluate(replace(config, classes="cat"))
    (tmp_path / "list.txt").write_text("nothing.jpg")
    with pytest.raises(InputError, match=r"0 images of the split match 'nothing\.jpg'"):
        evaluate(replace(config, images=tmp_path / "list.txt"))
