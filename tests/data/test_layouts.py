"""Data sets as labelling tools lay them out. A training image has a cat, and any other a dog."""

import json
import logging
from pathlib import Path

import pytest

from tests.data.test_formats import DOG, VOC, write
from yolov8_uq import InputError
from yolov8_uq.data.formats import load_dataset, load_for_training
from yolov8_uq.data.scenes import write_scenes

CAT_LINE, DOG_LINE = "0 0.4 0.5 0.4 0.6", "1 0.4 0.5 0.4 0.6"
CAT_XML, DOG_XML = VOC.format("cat"), VOC.format("dog")
NAMES, CLASS_LIST = "\nnames: [cat, dog]", "cat\r\ndog\r\n\r\n"


def document(category, *names):
    return json.dumps(
        {
            "images": [{"id": id, "file_name": name} for id, name in enumerate(names)],
            "categories": [{"id": 0, "name": "cat"}, {"id": 1, "name": "dog"}],
            "annotations": [{"image_id": 0, "category_id": category, "bbox": [20, 10, 40, 30]}],
        }
    )


def pair(image, label, contents, splits=("train", "val")):
    """An image and its label file in each of two splits."""
    files = {image.format(split): None for split in splits}
    return files | {label.format(s): text for s, text in zip(splits, contents, strict=True)}


def yolo(image="images/{}/a.png", label="labels/{}/a.txt", splits=("train", "val")):
    return pair(image, label, (CAT_LINE, DOG_LINE), splits)


def coco(image, label, name="a.png", splits=("train", "val")):
    return pair(image, label, [document(n, name.format(s)) for n, s in enumerate(splits)], splits)


def voc(image, label, splits=("train", "val")):
    return pair(image, label, (CAT_XML, DOG_XML), splits)


CAPITALS = ("Train", "Validation")
TWO_SPLITS = {
    "cvat ultralytics": yolo(splits=CAPITALS)
    | {f"{s}.txt": f"data/images/{s}/a.png" for s in CAPITALS}
    | {"data.yaml": "path: .\nTrain: Train.txt\nValidation: Validation.txt" + NAMES},
    "cvat darknet": yolo("obj_{}_data/a.png", "obj_{}_data/a.txt")
    | {f"{s}.txt": f"data/obj_{s}_data/a.png" for s in ("train", "val")}
    | {"obj.data": "train = data/train.txt\nvalid = data/val.txt\nnames = data/obj.names"}
    | {"obj.names": CLASS_LIST},
    "cvat coco": coco("images/{}/a.png", "annotations/instances_{}.json", splits=CAPITALS),
    "darknet": yolo("data/obj/{}.png", "data/obj/{}.txt", "ab")
    | {"data/train.txt": "/gone/data/obj/a.png", "data/test.txt": "x64\\data\\obj\\b.png"}
    | {"cfg/my.data": "# cats\ntrain=data/train.txt\nvalid=data/test.txt\nnames=data/my.names"}
    | {"data/my.names": CLASS_LIST},
    "moved": yolo() | {"my.yml": "train: /old/images/train\nval: C:\\old\\Images\\val\\" + NAMES},
    "moved root": yolo("data/{}/images/a.png", "data/{}/labels/a.txt")
    | {"data.yaml": "path: /old/data\ntrain: train/images\nval: val/images" + NAMES},
    "moved, named by split": yolo() | {"data.yaml": "train: /old/train\nval: /old/val" + NAMES},
    "names alone": yolo() | {"pets.yaml": NAMES, "yolov8.yaml": "nc: 2\nbackbone: []"},
    "class list": yolo() | {"classes.txt": CLASS_LIST},
    "roboflow darknet": yolo("{}/a.png", "{}/a.txt", ("train", "valid"))
    | {f"{s}/_darknet.labels": CLASS_LIST for s in ("train", "valid")},
    "roboflow voc": voc("{}/a.png", "{}/a.xml", ("train", "valid")),
    "mediapipe coco": coco("{}/images/a.png", "{}/labels.json", splits=("train", "validation")),
    "mediapipe voc": voc("{}/images/a.png", "{}/Annotations/a.xml"),
    "fiftyone coco": coco("{}/data/a.png", "{}/labels.json") | {"info.json": "{}"},
    "fiftyone voc": voc("{}/data/a.png", "{}/labels/a.xml"),
    "coco beside folders": coco("photos/{}/a.png", "pets_{}.json"),
    "vott": voc("JPEGImages/{}.png", "Annotations/{}.xml", ("a%20b", "c 1"))
    | {f"ImageSets/Main/{c}_train.txt": f"a%20b.png {f}" for c, f in (("cat", 1), ("dog", -1))}
    | {f"ImageSets/Main/{c}_val.txt": f"c 1.png {f}" for c, f in (("cat", -1), ("dog", 1))},
    "vocdevkit": voc("VOC07/JPEGImages/{}/a.jpg", "VOC07/Annotations/{}/a.xml", ("day", "night"))
    | {"VOC07/ImageSets/Main/train.txt": "day/a", "VOC07/ImageSets/Main/val.txt": "night/a"},
    "unzipped": yolo("pets/images/{}/a.png", "pets/labels/{}/a.txt")
    | {"pets/data.yaml": "train: images/train\nval: images/val" + NAMES},
    "stray formats": yolo()
    | {"data.yaml": "train: images/train\nval: images/val" + NAMES}
    | {"out/detections.json": document(0, "a.png"), "old/a.xml": CAT_XML},
}
ONE_SPLIT = {
    "label studio yolo": {
        "images/a.png": None,
        "labels/a.txt": DOG_LINE,
        "classes.txt": CLASS_LIST,
    },
    "labelimg": {"a.png": None, "a.txt": DOG_LINE, "classes.txt": CLASS_LIST},
    "fiftyone yolo": {"data/a.png": None, "data/a.txt": DOG_LINE + " 0.9", "obj.names": CLASS_LIST}
    | {"images.txt": "data/a.png"},
    "cvat subset": {
        "images/x/a.png": None,
        "labels/x/a.txt": DOG_LINE,
        "x.txt": "data/images/x/a.png",
    }
    | {"data.yaml": "default: x.txt" + NAMES},
    "kaggle voc": {"images/a.png": None, "annotations/a.xml": DOG_XML, "classes.txt": CLASS_LIST},
    "voc by file name": {"img/b.png": None}
    | {"xml/1.xml": DOG_XML.replace("<size>", "<filename>D:\\x\\b.png</filename><size>")},
    **{
        name: {"images/é 1.png": None, "result.json": document(1, name)}
        for name in (
            "..\\..\\media\\upload\\4\\é 1.png",
            "/data/local-files/?d=%C3%A9%201.png",
            "images/1/e\u0301 1.PNG",
        )
    },
}


def contents(data):
    assert data.truth.boxes.flatten().tolist() == pytest.approx(DOG)
    return len(data), data.classes[data.truth.labels[0]]


@pytest.fixture(params=["absolute", "."])
def root(request, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return tmp_path if request.param == "absolute" else Path()


@pytest.mark.parametrize("layout", TWO_SPLITS)
def test_each_split_has_its_own_image_and_label(root, layout):
    training, validation = load_for_training(write(root, TWO_SPLITS[layout]), "train", "val")
    assert (contents(training), contents(validation)) == ((1, "cat"), (1, "dog"))
    assert not Path(training.paths[0]).samefile(validation.paths[0])
    assert layout == "darknet" or "left out" not in training.summary()
    with pytest.raises(InputError, match="has no split named 'test'"):
        load_dataset(root, "test")


@pytest.mark.parametrize("layout", ONE_SPLIT)
def test_an_only_split_serves_any_command_but_is_not_held_out(root, layout):
    training, validation = load_for_training(write(root, ONE_SPLIT[layout]), "train", "val")
    assert contents(training) == contents(load_dataset(root, "val")) == (1, "dog")
    assert "left out" not in training.summary()
    assert validation is None
    with pytest.raises(InputError, match="has no split named 'test'"):
        load_for_training(root, "train", "test")


def test_val_split_may_name_a_file_and_training_images_in_it_are_counted(tmp_path, caplog):
    file = write(tmp_path, TWO_SPLITS["fiftyone coco"]) / "train/labels.json"
    assert (
        contents(load_for_training(file, "train", str(tmp_path / "val/labels.json"))[1])[1] == "dog"
    )
    assert not [record for record in caplog.records if record.levelno >= logging.WARNING]
    load_for_training(file, "train", "labels.json")
    assert "1 validation images are training images" in caplog.text


def test_a_path_that_exists_as_written_is_the_one_that_is_read(tmp_path):
    write(
        tmp_path / "cfg",
        yolo(splits=("val", "other")) | {"data.yaml": "val: ../images/val" + NAMES},
    )
    assert contents(load_dataset(write(tmp_path, yolo()) / "cfg", "val")) == (1, "dog")


@pytest.mark.parametrize(
    ("files", "notes"),
    [
        (TWO_SPLITS["moved"], ["found 1 paths by their last parts, such as /old/images/train at"]),
        (
            TWO_SPLITS["class list"]
            | {"labels/train/x/b.txt": DOG_LINE, "images/train/c.gif": None, "d.png": None},
            [
                "1 label files",
                "1 images of other file types",
                "1 images that are not in this split",
            ],
        ),
        (TWO_SPLITS["vott"] | {"JPEGImages/z.png": None}, ["left out 1 images", "z.png"]),
        (TWO_SPLITS["roboflow voc"] | {"test/z.png": None}, ["left out 1 images", "z.png"]),
        (TWO_SPLITS["cvat coco"] | {"images/Train/z.png": None}, ["left out 1 images", "z.png"]),
    ],
)
def test_the_summary_says_what_was_mended_or_left_out(root, files, notes):
    summary = load_dataset(write(root, files), "train").summary()
    assert [note for note in notes if note not in summary] == []


def test_the_images_of_a_split_with_any_name_are_not_reported_as_left_out(tmp_path):
    for split in ("val", "calibration", "night"):
        write_scenes(tmp_path, split, 2)
    assert [load_dataset(tmp_path, split).notes for split in ("val", "night")] == [(), ()]


def test_labels_beside_their_images_are_found_in_a_folder_named_images(tmp_path):
    files = yolo("{}/a.png", "{}/a.txt", ("one", "two/images")) | {"data.yaml": "val: ." + NAMES}
    assert load_dataset(write(tmp_path, files), "val").truth.labels.tolist() == [0, 1]


WIDER = DOG_XML.replace("100", "104")


@pytest.mark.parametrize(
    ("files", "message"),
    [
        (
            {"x/a.png": None, "y/a.png": None, "result.json": document(1, "/old/a.png")},
            "could be any of .*x/a.png, .*y/a.png",
        ),
        (
            {"day/a.png": None, "result.json": document(1, "day/a.png", "night/a.png")},
            "cannot be both day/a.png and night/a.png",
        ),
        (
            {"JPEGImages/x/a.png": None} | {f"Annotations/{s}/a.xml": DOG_XML for s in "xy"},
            "y/a.xml: .*cannot be both",
        ),
        (
            yolo("{}/images/a.png", "{}/labels/a.txt", ("train", "test"))
            | {"data.yaml": "train: ../train/images\nval: ../valid/images" + NAMES},
            "cannot find ../valid/images",
        ),
        (
            voc("{}.png", "{}.xml", "ab") | pair("{}.png", "{}.xml", [WIDER] * 2, "cd"),
            r"c\.xml, .*d\.xml: 2 images disagree",
        ),
        (voc("{}.png", "{}.xml", "ab") | {"b.png": "damaged"}, r"b\.png: cannot be read"),
        (
            {"a.png": None, "a.json": document(1, "a.png").replace('"bbox"', '"iscrowd":1,"bbox"')},
            "all 1 boxes are crowds.*iscrowd 1",
        ),
        ({"a.png": None, "a.json": '{"shapes": []}'}, "LabelMe's JSON; convert it to COCO"),
        ({"annotations.xml": "<annotations></annotations>"}, "CVAT's own XML"),
        (yolo(), r"found 2 \.png, 2 \.txt files\. Add .*data\.yaml or classes\.txt"),
        (yolo() | {"a.yaml": NAMES, "b.yaml": NAMES}, "holds a.yaml and b.yaml; name one"),
        (yolo() | {"pets.yaml": "names: [cat"}, "pets.yaml: not valid YAML"),
        (yolo() | {"classes.txt": "cat\n\ndog"}, "class 1 has an empty name"),
        (yolo() | {"classes.txt": "cat\ndog", "labels/classes.txt": "dog\ncat"}, "differs from"),
    ],
)
def test_what_is_missing_or_ambiguous_stops_training_at_the_start(tmp_path, files, message):
    with pytest.raises(InputError, match=message):
        load_for_training(write(tmp_path, files), "train", "val")
