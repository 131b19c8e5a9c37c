import json
import weakref

import numpy as np
import pandas as pd
import pytest
import torch
from PIL import Image
from pycocotools.coco import COCO

from tests.builders import blotches
from yolov8_uq import Ensemble, Predictor, load_model
from yolov8_uq.commands import predict as job
from yolov8_uq.commands.main import main


@pytest.fixture
def photos(tmp_path):
    files = [tmp_path / "photos" / name for name in ("=b.png", "one/a.png", "two/A.PNG")]
    for seed, file in enumerate(files):
        file.parent.mkdir(parents=True, exist_ok=True)
        Image.fromarray(blotches(120, 80, seed)).save(file)
    return files


def predict(members, out, *arguments):
    return main(["predict", "--weights", *map(str, members), "--out", *map(str, (out, *arguments))])


def test_every_format_holds_the_predictor_s_detections(members, photos, tmp_path):
    out = tmp_path / "out"
    assert predict(members, out, tmp_path / "photos", "--formats", "coco", "csv", "rvc1") == 0
    results = Predictor(Ensemble(map(load_model, members)))(photos)
    found = type(results[0]).cat(results)
    assert len(list((out / "pictures").iterdir())) == 3

    coco = COCO(out / "detections.json")
    boxes = list(coco.anns.values())
    assert [coco.imgs[box["image_id"]]["file_name"] for box in boxes] == [
        str(photos[i]) for i in found.image
    ]
    assert [box["category_id"] for box in boxes] == found.labels.tolist()
    assert torch.equal(torch.tensor([box["all_scores"] for box in boxes]), found.class_probs)
    assert torch.equal(torch.tensor([box["epistemic_cov"] for box in boxes]), found.epistemic_cov)
    corners = torch.tensor([box["bbox"] for box in boxes]).view(-1, 2, 2).cumsum(1).flatten(1)
    torch.testing.assert_close(corners, found.boxes)

    table = pd.read_csv(out / "detections.csv")
    assert table[["x1", "y1", "x2", "y2"]].to_numpy() == pytest.approx(found.boxes.numpy())
    assert "'=<b>x" in set(table["class"])

    rvc1 = json.loads((out / "rvc1.json").read_text())
    assert list(map(len, rvc1["detections"])) == list(map(len, results))
    for box in rvc1["detections"][0]:
        assert np.linalg.eigvalsh(box["covars"]).min() > 0
        assert sum(box["label_probs"]) <= 1 + 1e-6

    by_doubt = sorted(range(3), key=lambda i: -results[i].epistemic_class.max())
    assert pd.read_csv(out / "ranking.csv").file.tolist() == [str(photos[i]) for i in by_doubt]


def test_globs_repeats_and_our_own_pictures(members, photos, tmp_path):
    for _ in range(2):
        assert predict(members[:1], tmp_path / "photos", tmp_path / "photos", photos[0]) == 0
        assert len(pd.read_csv(tmp_path / "photos/ranking.csv")) == 3
    assert (
        predict(members[:1], tmp_path / "out", tmp_path / "**/a.png", "--confidence", 0.999999) == 0
    )
    assert (tmp_path / "out/ranking.csv").read_text().endswith("one/a.png,a.jpg,0,\n")
    assert predict(members[:1], tmp_path / "photos", tmp_path / "photos/pictures") == 2


def test_an_unreadable_image_is_named_and_costs_no_other(members, photos, tmp_path, capsys):
    photos[1].write_bytes(b"not an image")
    assert predict(members[:1], tmp_path / "out", *photos) == 2
    assert "one/a.png: cannot be read" in capsys.readouterr().err
    images = json.loads((tmp_path / "out/detections.json").read_text())["images"]
    assert [image["file_name"] for image in images] == [str(photos[0]), str(photos[2])]


def test_images_stream_through(members, tmp_path, monkeypatch):
    alive, most = [], []

    def read_image(_):
        alive.append(weakref.ref(pixels := blotches(64, 64)))
        most.append(sum(ref() is not None for ref in alive))
        return pixels

    monkeypatch.setattr(job, "read_image", read_image)
    monkeypatch.setattr(
        job, "find_images", lambda *_, **__: [tmp_path / str(i) for i in range(400)]
    )
    assert predict(members[:1], tmp_path, "many", "--pictures", "false", "--confidence", 0.9) == 0
    assert len(most) == 400
    assert max(most) < 100
