import json
import math
import os
import shutil
import signal
import subprocess
import sys
import threading
import weakref
from contextlib import ExitStack
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
import torchvision
from PIL import Image
from pycocotools.coco import COCO

from tests.builders import assert_same_rows, blotches, make_boxes, make_detections
from tests.data.test_video import make_video
from yolov8_uq import Ensemble, ExternalDetector, Predictor, load_model
from yolov8_uq.commands import predict as job
from yolov8_uq.commands.main import main
from yolov8_uq.data.formats import load_dataset
from yolov8_uq.data.images import read_image
from yolov8_uq.data.video import read_frames
from yolov8_uq.files import file_digest
from yolov8_uq.outputs import pipeline
from yolov8_uq.outputs.progress import Finished, Progress
from yolov8_uq.outputs.writers import WRITERS, CsvWriter, Job, Result
from yolov8_uq.structures import CalibratedDetections
from yolov8_uq.uncertainty.measures import MEASURES, Measure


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


def outputs(folder):
    files = (
        f for f in folder.rglob("*") if f.is_file() and not {".yolov8_uq", ".lock"} & {*f.parts}
    )
    return {file.relative_to(folder).as_posix(): file.read_bytes() for file in files}


def test_drawings_in_other_output_folders_are_no_inputs_but_photos_there_are(members, photos):
    root = photos[0].parent
    assert predict(members[:1], root / "first", root) == 0
    shutil.copy(photos[0], mine := root / "first/pictures/mine.png")
    assert predict(members[:1], root / "second", root, root / "**/*.jpg") == 0
    assert set(pd.read_csv(root / "second/ranking.csv").file) == {*map(str, [*photos, mine])}


@pytest.mark.parametrize("name", ["pictures/a.jpg", "detections.json", "ranking.csv", "pictures"])
def test_other_people_s_files_stop_it_before_any_work(members, photos, tmp_path, name, passes):
    (file := tmp_path / "out" / name).parent.mkdir(parents=True)
    file.write_text("mine")
    before = set((tmp_path / "out").rglob("*"))
    assert predict(members[:1], tmp_path / "out", *photos) == 2
    assert set((tmp_path / "out").rglob("*")) == before
    assert file.read_text() == "mine"
    assert not passes


def test_a_rerun_leaves_nothing_stale_and_keeps_other_people_s_files(members, photos, tmp_path):
    out, fresh = tmp_path / "out", tmp_path / "fresh"
    assert predict(members, out, *photos, "--formats", *WRITERS) == 0
    (out / "pictures/mine.jpg").write_text("mine")
    photos[1].write_bytes(b"now damaged")
    for folder in (out, fresh):
        assert predict(members[:1], folder, *photos[:2], "--formats", "csv") == 2
    assert outputs(out) == outputs(fresh) | {"pictures/mine.jpg": b"mine"}
    assert not (out / "prelabels").exists()


@pytest.mark.parametrize("stem", ["x" * 251, "猫" * 83])
def test_the_longest_names_work(members, photos, tmp_path, stem):
    files = [photos[i].rename(tmp_path / f"{stem[:-1]}{i}.png") for i in range(2)]
    assert predict(members[:1], tmp_path / "out", *files, "--formats", "yolo_labels") == 0
    assert len(list(tmp_path.glob("out/pictures/*.jpg"))) == 2
    assert len(list(tmp_path.glob("out/prelabels/labels/*.txt"))) == 2


@pytest.fixture
def passes(monkeypatch):
    """The sizes of the predictor's calls. It is interrupted once it has done `passes.limit`."""

    class Passes(list):
        limit = math.inf

    def call(predictor, images):
        if sum(counts) >= counts.limit:
            counts.limit = math.inf
            raise KeyboardInterrupt
        counts.append(len(images))
        return original(predictor, images)

    counts, original = Passes(), Predictor.__call__
    monkeypatch.setattr(Predictor, "__call__", call)
    return counts


@pytest.fixture
def many(tmp_path):
    (folder := tmp_path / "many").mkdir()
    for seed in range(9):
        Image.fromarray(blotches(64, 48, seed)).save(folder / f"{seed:02}.bmp")
    return folder


# One image at a time, since a batch may change the last digit.
EXACT = "--batch_size", 1, "--confidence", 0.5, "--formats", "coco", "csv", "rvc1"
KILLED = """
import os, pathlib, signal, sys
from yolov8_uq.commands.main import main
from yolov8_uq.outputs.progress import Progress
add, added = Progress.add, []
def die_while_adding_the_seventh(progress, *arguments):
    added.append(add(progress, *arguments))
    if len(added) == 7:
        os.truncate(progress.file, progress.file.stat().st_size - 9)
        os.kill(os.getpid(), signal.SIGKILL)
Progress.add = die_while_adding_the_seventh
main(sys.argv[1:])
"""


def test_it_resumes_after_sigkill(members, many, tmp_path, passes):
    out = tmp_path / "out"
    line = map(str, ("predict", "--weights", members[0], "--out", out, many, *EXACT))
    assert subprocess.run([sys.executable, "-c", KILLED, *line]).returncode == -signal.SIGKILL
    drawn = (out / "pictures/00.jpg").stat().st_mtime_ns
    (out / "pictures/01.jpg").unlink()
    assert predict(members[:1], out, many, *EXACT) == 0
    assert sum(passes) == 9 - 6
    assert (out / "pictures/00.jpg").stat().st_mtime_ns == drawn
    assert predict(members[:1], tmp_path / "whole", many, *EXACT) == 0
    assert outputs(out) == outputs(tmp_path / "whole")


@pytest.mark.parametrize(
    ("change", "redone"),
    [("nothing", 0), ("image", 1), ("setting", 4), ("weights", 4), ("code", 4)],
)
def test_after_ctrl_c_only_what_changed_is_done_again(
    members, many, tmp_path, passes, monkeypatch, change, redone
):
    weights, options = [shutil.copy(members[0], tmp_path / "w.pt")], [many, *EXACT]
    passes.limit = 4
    assert predict(weights, tmp_path / "out", *options) == 130
    assert sum(passes) == 4
    if change == "nothing":  # A start with a mistyped setting costs no finished work.
        passes.limit = 4
        assert predict(weights, tmp_path / "out", *options, "--nms_iou", 0.07) == 130
    elif change == "image":
        before = (file := many / "00.bmp").stat()
        Image.fromarray(blotches(64, 48, 99)).save(file)
        os.utime(file, ns=(before.st_atime_ns, before.st_mtime_ns))
    elif change == "setting":
        options += ["--nms_iou", 0.3]
    elif change == "weights":
        shutil.copy(members[1], weights[0])
    elif change == "code":
        monkeypatch.setattr(
            job, "file_digest", lambda f: f"{f.name == 'fusion.py' or file_digest(f)}"
        )
    assert predict(weights, tmp_path / "out", *options) == 0
    assert sum(passes) == 9 + redone
    assert predict(weights, tmp_path / "whole", *options) == 0
    assert outputs(tmp_path / "out") == outputs(tmp_path / "whole")


def test_a_video_gives_what_its_frames_give_and_resumes(members, many, tmp_path, passes):
    files, out = sorted(many.iterdir()), tmp_path / "out"
    video = make_video(tmp_path / "clip.avi", list(map(read_image, files)))
    passes.limit = 4
    assert predict(members[:1], out, video, files[0], *EXACT) == 130
    assert predict(members[:1], out, video, files[0], *EXACT) == 0
    assert sum(passes) == 10
    assert predict(members[:1], tmp_path / "stills", many, *EXACT) == 0

    table, stills = (pd.read_csv(f / "detections.csv") for f in (out, tmp_path / "stills"))
    frames = table[table.file == str(video)]
    assert frames.frame.tolist() == [files.index(Path(file)) for file in stills.file] != []
    assert frames.score.tolist() == stills.score.tolist()
    assert [i.get("frame") for i in COCO(out / "detections.json").imgs.values()] == [
        *range(9),
        None,
    ]
    best = pd.read_csv(tmp_path / "stills/ranking.csv").file[0]
    ranking = pd.read_csv(out / "ranking.csv").set_index("picture")
    assert ranking.frame["clip.mp4"] == files.index(Path(best))
    drawn = list(read_frames(out / "pictures/clip.mp4"))
    stills = [read_image(f"{tmp_path}/stills/pictures/{f.stem}.jpg").mean((0, 1)) for f in files]
    assert np.mean(drawn, (1, 2)) == pytest.approx(np.array(stills), abs=6)


def test_frames_stream_through_and_the_main_thread_only_detects(members, tmp_path, monkeypatch):
    alive, most, threads = [], [], set()

    def frames(_):
        for _ in range(200):
            alive.append(weakref.ref(pixels := np.zeros((32, 32, 3), np.uint8)))
            most.append(sum(ref() is not None for ref in alive))
            threads.add(threading.current_thread())
            yield pixels

    monkeypatch.setattr(pipeline, "read_frames", frames)
    monkeypatch.setattr(CsvWriter, "add", lambda *_: threads.add(threading.current_thread()))
    (video := tmp_path / "long.mp4").touch()
    options = "--pictures", "false", "--confidence", 0.9, "--image_size", 64
    assert predict(members[:1], tmp_path, video, *options) == 0
    assert len(most) == 200
    assert max(most) < 110
    assert threading.main_thread() not in threads


@pytest.mark.parametrize("kind", [int, str])
def test_a_data_set_gives_a_results_file_with_its_own_ids(members, photos, tmp_path, kind):
    images = [
        dict(id=kind(id), file_name=str(file), width=120, height=80)
        for id, file in zip((70, 0, 12), photos, strict=True)
    ]
    categories = [dict(id=7, name="disc"), dict(id=3, name="square")]
    box = dict(id=1, image_id=kind(0), category_id=3, bbox=[1, 1, 9, 9], area=81, iscrowd=0)
    data = tmp_path / "labels.json"
    data.write_text(
        json.dumps(dict(info={}, images=images, categories=categories, annotations=[box]))
    )
    assert predict(members[:1], tmp_path / "out", "--data", data) == 0

    predictor, ids = Predictor(load_model(members[0])), {"disc": 7, "square": 3}
    expected = [
        (image["id"], ids[predictor.classes[label]])
        for image, found in zip(images, predictor(photos), strict=True)
        for label in found.labels
        if predictor.classes[label] in ids
    ]
    results = COCO(data).loadRes(str(tmp_path / "out/results.json")).anns.values()
    assert [(box["image_id"], box["category_id"]) for box in results] == expected != []
    assert list(COCO(tmp_path / "out/detections.json").imgs) == [image["id"] for image in images]


@pytest.mark.parametrize("format", ["coco_labels", "yolo_labels"])
def test_pre_labels_read_back_with_one_box_for_each_object(members, photos, tmp_path, format):
    out = tmp_path / "out"
    assert predict(members[:1], out, tmp_path / "photos", "--formats", format) == 0
    shutil.copytree(tmp_path / "photos", out / "prelabels/images")
    dataset = load_dataset(out / "prelabels", "default" if format == "coco_labels" else "train")
    predictor, dropped = Predictor(load_model(members[0])), 0
    assert dataset.classes == predictor.classes
    assert len(dataset) == 3
    for index, found in enumerate(predictor(dataset.paths.tolist())):
        kept = found[torchvision.ops.nms(found.boxes, found.scores, 0.7).sort().values]
        dropped += len(found) - len(kept)
        torch.testing.assert_close(dataset.objects(index).boxes, kept.boxes, atol=1e-3, rtol=0)
        assert torch.equal(dataset.objects(index).labels, kept.labels)
    assert dropped
    for file in out.glob("prelabels/annotations/*"):  # CVAT's importer insists on these.
        assert all(a["segmentation"] == [] and a["category_id"] for a in COCO(file).anns.values())


def test_files_follow_the_measures_and_leave_out_what_a_detector_lacks(
    photos, tmp_path, monkeypatch
):
    def detect(images):
        return [dict(boxes=[[8, 8, 40, 30]], scores=[x.mean()], labels=[0]) for x in images]

    predictor = Predictor(ExternalDetector(detect, ["a"], 64), confidence=0.01)
    monkeypatch.setattr(job.PredictConfig, "predictor", lambda _: predictor)
    monkeypatch.setitem(MEASURES, "mine", Measure(lambda c: 1 - c.mean(c.samples.scores)))
    out = tmp_path / "out"
    assert predict(["unused"], out, *photos, "--rank_by", "mine", "--formats", *WRITERS) == 0
    table = pd.read_csv(out / "detections.csv", keep_default_na=False)
    assert {*table.aleatoric_box, *table.aleatoric_sigma_x1} == {""}
    assert table.mine.to_numpy() == pytest.approx(1 - table.score.to_numpy())
    assert (
        pd.read_csv(out / "ranking.csv").file.tolist() == table.sort_values("score").file.tolist()
    )
    box = COCO(out / "detections.json").anns[1]
    assert "mine" in box
    assert not {"aleatoric_box", "aleatoric_cov", "all_scores"} & box.keys()


def test_calibrated_results_survive_resuming_and_keep_their_raw_score(tmp_path):
    raw = make_detections(make_boxes([[1, 2, 30, 40]], [0.5]))
    found = CalibratedDetections(
        **raw.tensors() | {"scores": torch.tensor([0.75])},
        confidence=raw.scores,
        edge_scale=raw.boxes / 7,
        margin=raw.boxes / 3,
        degrees_of_freedom=3.0,
        level=0.9,
    )
    for part in (found, found[:0]):
        Progress(tmp_path, "run").add("key", Finished((64, 48), part))
    again, empty = (Progress(tmp_path, "run").get("key", frame).found for frame in (0, 1))
    assert_same_rows(again, found)
    assert_same_rows(empty, found[:0])
    assert (type(again), again.level) == (CalibratedDetections, 0.9)

    writer = CsvWriter(Job(tmp_path, {}, ("a",), [0], {}, "aleatoric_box"))
    with ExitStack() as stack:
        writer.start(stack)
        writer.add(Result(Path("a.jpg"), None, (64, 48), again))
    row = pd.read_csv(tmp_path / "detections.csv").iloc[0]
    assert (row.score, row.confidence, row.margin_x2) == (0.75, 0.5, 10)
