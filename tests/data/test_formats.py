import json

import pytest
import torch
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from PIL import Image

from tests.builders import make_boxes
from yolov8_uq import InputError
from yolov8_uq.data.dataset import Object
from yolov8_uq.data.formats import load_dataset
from yolov8_uq.data.formats.coco import read_segmentations
from yolov8_uq.metrics.coco_map import coco_map

# Every format describes the same two images: "a" with a dog, and "b" with nothing.
DOG = [20.0, 10, 60, 40]
VOC = """<annotation><size><width>100</width><height>50</height></size><object><name>{}</name>
<bndbox><xmin>20</xmin><ymin>10</ymin><xmax>60.0</xmax><ymax>40</ymax></bndbox></object></annotation>"""
ROTATED = """<annotation><object><name>dog</name><bndbox><xmin>25</xmin><ymin>5</ymin>
<xmax>55</xmax><ymax>45</ymax></bndbox><attributes><attribute><name>rotation</name>
<value>90.0</value></attribute></attributes></object></annotation>"""


def write(root, files):
    for name, content in files.items():
        (file := root / name).parent.mkdir(parents=True, exist_ok=True)
        if content is None:
            Image.new("RGB", (100, 50)).save(file)
        else:
            file.write_bytes(content if isinstance(content, bytes) else content.encode())
    return root


def yolo(root, label="1 0.4 0.5 0.4 0.6\n", description="val: images/val\nnames: [cat, dog]"):
    images = {"images/val/a.jpg": None, "images/val/b.PNG": None}
    return write(root, {**images, "labels/val/a.txt": label, "data.yaml": description})


def coco(root, annotation=(), image=(), prefix=""):
    document = {
        "images": [
            {"id": 0, "file_name": "a.jpg", "width": 100, "height": 50, **dict(image)},
            {"id": "frame b", "file_name": "b.jpg"},
        ],
        "categories": [{"id": 3, "name": "cat"}, {"id": 90, "name": "dog"}],
        "annotations": [
            {"image_id": 0, "category_id": 90, "bbox": [20, 10, 40, 30], **dict(annotation)}
        ],
    }
    files = {"annotations/instances_val2017.json": prefix + json.dumps(document)}
    return write(root, files | {"val2017/a.jpg": None, "val2017/b.jpg": None})


def voc(root, xml=None):
    files = {"Annotations/a.xml": xml or VOC.format("dog"), "Annotations/b.xml": "<annotation/>"}
    files |= {
        "Annotations/c.xml": VOC.format("cat"),
        "ImageSets/Main/val.txt": "\ufeffa\r\n\r\nb \r\n",
    }
    return write(root, files | {"JPEGImages/a.jpg": None, "JPEGImages/b.JPG": None})


def assert_truth_scores_one(data):
    truth = data.truth
    single = truth[~truth.crowd]
    perfect = make_boxes(single.boxes, torch.ones(len(single)), single.labels, single.image)
    assert coco_map(perfect, truth, len(data), len(data.classes))["map"] == pytest.approx(1)


def in_capitals(root):
    (root / "labels/val/a.txt").rename(root / "labels/val/a.TXT")
    return root


@pytest.mark.parametrize(
    "make",
    [
        voc,
        coco,
        lambda root: coco(root) / "annotations/instances_val2017.json",
        lambda root: coco(
            root, {"image_id": "0", "category_id": 90.0, "iscrowd": "0"}, prefix="\ufeff"
        ),
        yolo,
        lambda root: yolo(root) / "data.yaml",
        lambda root: in_capitals(yolo(root)),
        lambda root: yolo(root, description="val: images\nnames: [cat, dog]".encode("utf-16")),
        lambda root: yolo(
            root, description="val: [images/val/a.jpg, images/val/b.PNG]\nnames: [cat, dog]"
        ),
        lambda root: yolo(root, "\ufeff\r\n1.0\t0.4  0.5 4e-1 0.6 \r\n\r\n"),
        lambda root: yolo(root, "1 0.2 0.5 0.3 0.2 0.6 0.8"),
        lambda root: yolo(root, "1 0.4 0.5 0.4 0.6 0.87"),
        lambda root: yolo(root, "1 0.4 0.5 0.4 0.6 17\n1 0.4 0.5 0.4 0.6 18"),
        lambda root: yolo(
            root,
            "1 0.4 0.5 0.4 0.6 0 0 1 1",
            "validation: images\nnames: [cat, dog]\nkpt_shape: [2, 2]",
        ),
        lambda root: coco(root, {"bbox": [25, 5, 30, 40], "attributes": {"rotation": 270}}),
        lambda root: voc(root, ROTATED),
        lambda root: yolo(
            root, description="path: /gone\nvalid: ../images/val\nnames: {1: dog, 0: cat}"
        ),
        lambda root: yolo(
            root, description="\ufeffval: [images\\val]\r\nnc: 2\r\nnames:\r\n- cat\r\n- dog"
        ),
        lambda root: write(
            yolo(root, description="val: list.txt\nnames: [cat, dog]"),
            {"list.txt": "./images/val/a.jpg\nimages/val/b.PNG\n"},
        ),
    ],
)
def test_every_spelling_gives_the_same_data(tmp_path, make):
    path = make(tmp_path / "données")
    before = sorted(tmp_path.rglob("*"))
    data = load_dataset(path, "val")
    assert data.classes == ("cat", "dog")
    assert [(data.name(i), data.size(i), len(data.objects(i))) for i in (0, 1)] == [
        ("a", (100, 50), 1),
        ("b", (100, 50), 0),
    ]
    assert (data.truth.labels.tolist(), data.truth.crowd.tolist()) == ([1], [False])
    assert data.truth.boxes[0].tolist() == pytest.approx(DOG)
    assert sorted(tmp_path.rglob("*")) == before
    assert_truth_scores_one(data)


def test_a_corrected_label_takes_effect_and_a_shortened_class_list_is_refused(tmp_path):
    assert load_dataset(yolo(tmp_path), "val").truth.labels.tolist() == [1]
    assert load_dataset(yolo(tmp_path, "0 0.4 0.5 0.4 0.6"), "val").truth.labels.tolist() == [0]
    with pytest.raises(InputError, match="class 1 is not one of the 1 names"):
        load_dataset(yolo(tmp_path, description="val: images\nnames: [cat]"), "val")


def test_boxes_over_the_border_stay_and_those_without_area_count_for_nothing(tmp_path):
    data = load_dataset(yolo(tmp_path, "1 0.1 0.5 0.200002 0.4\n1 0.5 0.5 0 0.4"), "val")
    assert data.truth.boxes[0, 0] < 0
    assert data.trainable_boxes() == 1
    assert_truth_scores_one(data)


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda root: root, "not a data.yaml"),
        (lambda root: yolo(root, "\n2 0.5 0.5 0.1 0.1"), r"a\.txt, line 2: class 2"),
        (lambda root: yolo(root, "1 .5 .5 .1 .1\n" * 20_001), "more than 20000 boxes"),
        (lambda root: yolo(root, "1 40 25 40 30"), "fractions"),
        (lambda root: yolo(root, "1 nan 0.5 0.1 0.1"), "fractions"),
        (lambda root: yolo(root, "1 0,4 0,5 0,4 0,6"), "numbers like 0.5"),
        (lambda root: yolo(root, "1 0.4 0.5 0.4"), "x y width height"),
        (lambda root: yolo(root, "1 .4 .5 .4 .6 .2 .2 2 .3 .3 2"), "kpt_shape"),
        (
            lambda root: yolo(root, description="val: images\nnames: [' ', b]"),
            "class 0 has an empty",
        ),
        (lambda root: yolo(root, "1 0.4 0.5 0.4 0.6".encode("utf-16")), "UTF-8"),
        (lambda root: yolo(root, description="val: images/val\nnc: 3\nnames: [a, b]"), "nc is 3"),
        (
            lambda root: yolo(root, description="train: images\ntest: images\nnames: [a]"),
            "no split named 'val', only train, test",
        ),
        (
            lambda root: write(
                yolo(root, description="val: image\nnames: [a]"), {"image/a.jpg": None}
            ),
            r"no label files .*image/a\.txt",
        ),
        (lambda root: coco(root, {"category_id": 11}), "'category_id': 11.* not listed"),
        (lambda root: coco(root, {"bbox": [1, 2, -3, 4]}), "image 0 has a box"),
        (lambda root: coco(root, {"bbox": [1, 2, 3]}), "not COCO's format"),
        (lambda root: coco(root, image={"file_name": "z.jpg"}), r"cannot find z\.jpg"),
        (lambda root: coco(root, image={"width": 50, "height": 100}), "EXIF"),
        (lambda root: voc(root, "<annotation>"), r"a\.xml: not valid"),
        (lambda root: voc(root, VOC.format("dog").replace("60.0", "")), r"a\.xml: object 1"),
    ],
)
def test_mistakes_are_named(tmp_path, make, message):
    with pytest.raises(InputError, match=message):
        load_dataset(make(tmp_path), "val")


def test_names_that_yaml_would_turn_into_other_things_stay_text(tmp_path):
    data = load_dataset(yolo(tmp_path, description="val: images/val\nnames: [no, 007]"), "val")
    assert data.classes == ("no", "007")


def test_an_accent_or_a_stray_space_does_not_make_another_class(tmp_path):
    data = load_dataset(yolo(tmp_path, description="val: images\nnames: [a, 'cafe\u0301 ']"), "val")
    assert data.with_classes(("caf\u00e9",)).truth.labels.tolist() == [0]


def test_classes_are_matched_by_name_or_refused(tmp_path):
    data = load_dataset(coco(tmp_path), "val")
    matched = data.with_classes(("dog", "bird"))
    assert matched.truth.labels.tolist() == [0]
    assert matched.labelled_classes().tolist() == [True, False]
    assert data.with_classes(("DOG", "cat")).category_ids == (90, 3)
    assert data.with_classes(("Dog", "dog")).truth.labels.tolist() == [1]
    for classes in (("cat", "dogs"), ("Dog", "DOG"), ("cat", "dog", "dog")):
        with pytest.raises(InputError, match="no class named 'dog'"):
            data.with_classes(classes)


def test_classes_without_names_are_numbered(tmp_path):
    data = load_dataset(yolo(tmp_path, description="val: images\nnc: 2"), "val")
    assert data.classes == ("0", "1")
    assert data.with_classes(("class_1", "class_0")).truth.labels.tolist() == [0]


def test_a_box_turned_by_45_degrees_reaches_as_far_as_its_corners():
    assert Object(-1, -1, 1, 1, 0).rotated(45)[:4] == pytest.approx([-(2**0.5)] * 2 + [2**0.5] * 2)


def test_each_box_remembers_where_it_is_written(tmp_path):
    lines = "\n1 .4 .5 .4 .6\n1 .4 .5 .4 .6\n0 .4 .5 .4 .6"
    data = load_dataset(yolo(tmp_path / "y", lines), "val")
    assert (data.origins.tolist(), data.starts.tolist()) == ([2, 4], [0, 2, 2])
    assert data.label_files.tolist() == [str(tmp_path / "y/labels/val/a.txt"), ""]
    assert "dropped 1 duplicate" in data.summary()
    assert load_dataset(coco(tmp_path / "c", {"id": "x7"}), "val").origins.tolist() == ["x7"]
    data = load_dataset(voc(tmp_path / "v"), "val")
    assert (data.origins.tolist(), data.label_files[0]) == (
        [1],
        str(tmp_path / "v/Annotations/a.xml"),
    )


def roboflow(root, project):
    """Its category 0 is the project. The first box is written twice."""
    boxes = [[1, 2, 3, 4], [1, 2, 3, 4], [5, 6, 7, 8]]
    document = {
        "images": [{"id": 0, "file_name": "a.bmp"}],
        "categories": [
            {"id": 0, "name": project, "supercategory": "none"},
            {"id": 1, "name": "dog", "supercategory": project},
        ],
        "annotations": [
            {"image_id": 0, "category_id": 1, "bbox": box, "segmentation": [box * 2]}
            for box in boxes
        ],
    }
    return write(root, {"valid/_annotations.coco.json": json.dumps(document), "valid/a.bmp": None})


@pytest.mark.parametrize("project", ["pets", "dog"])
def test_roboflow_s_project_is_no_class_but_a_model_may_have_it(tmp_path, project):
    data = load_dataset(roboflow(tmp_path / "r", project), "val")
    assert (data.classes, data.category_ids, data.truth.labels.tolist()) == (("dog",), (1,), [0, 0])
    assert read_segmentations(data) == [[[1, 2, 3, 4] * 2], [[5, 6, 7, 8] * 2]]
    assert data.with_classes((project, "dog")).truth.labels.tolist() == [1, 1]
    other = load_dataset(yolo(tmp_path / "y"), "val")
    assert other.with_classes((project, "dog")).truth.labels.tolist() == [1]


def test_stored_fingerprints_still_match_with_a_dummy_and_duplicates(tmp_path):
    data = load_dataset(roboflow(tmp_path, "pets"), "val")
    # Both values were computed by version 0.1.0.
    assert (
        data.fingerprint() == data.with_classes(("pets", "dog")).fingerprint() == "9e25791e89fa00c1"
    )
    assert data.with_classes(("dog", "cat")).fingerprint() == "1fa071d53848ca00"


json_values = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats() | st.text(max_size=3),
    lambda inner: st.lists(inner, max_size=5),
    max_leaves=6,
)
damaged = st.one_of(
    st.builds(lambda text: lambda root: yolo(root, text), st.text("01.-e \n,naif", max_size=20)),
    st.builds(
        lambda v: lambda root: yolo(root, description=f"val: {json.dumps(v)}\nnames: [a, b]"),
        json_values,
    ),
    st.builds(
        lambda v: lambda root: yolo(root, description=f"val: images\nnames: {json.dumps(v)}"),
        json_values,
    ),
    st.builds(
        lambda key, value: lambda root: coco(root, {key: value}, {key: value}),
        st.sampled_from(["id", "bbox", "area", "iscrowd", "image_id", "width", "file_name"]),
        json_values,
    ),
    st.builds(
        lambda at, text: lambda root: voc(root, VOC[:at] + text + VOC[at + 2 :]),
        st.integers(0, 200),
        st.text(max_size=3),
    ),
)


@settings(max_examples=300, suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(damaged)
def test_damaged_annotations_give_data_or_an_input_error(tmp_path_factory, make):
    try:
        data = load_dataset(make(tmp_path_factory.mktemp("fuzz")), "val")
    except InputError:
        return
    assert data.truth.boxes.isfinite().all()
    assert (data.truth.labels < len(data.classes)).all()


@pytest.mark.parametrize(
    ("path", "splits", "images", "boxes"),
    [
        ("coco-mini", ["val"], 400, 3307),
        ("coco-mini/data.yaml", ["train"], 464, 3689),
        ("bccd", ["train", "val", "test"], 364, 4888),
        ("exports/roboflow-yolo", ["train", "val", "test"], 12, 15),
        ("exports/roboflow-coco", ["train", "val"], 9, 121),
    ],
)
def test_real_data_sets_load_and_their_truth_scores_one(assets, path, splits, images, boxes):
    parts = [load_dataset(assets / "data" / path, split) for split in splits]
    assert (sum(map(len, parts)), sum(len(part.truth) for part in parts)) == (images, boxes)
    for data in parts:
        assert not data.notes
        assert_truth_scores_one(data)


def test_yolo_and_coco_labels_of_one_data_set_agree(assets):
    a, b = (load_dataset(assets / "data/coco-mini" / name, "val") for name in ("data.yaml", ""))
    assert a.classes == b.classes
    assert torch.equal(a.truth.labels, b.truth.labels)
    torch.testing.assert_close(a.truth.boxes, b.truth.boxes, rtol=0, atol=0.02)
