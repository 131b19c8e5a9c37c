import subprocess
import sys

import pytest
import torch

from yolov8_uq import InputError, Predictor, load_model
from yolov8_uq.ops.boxes import area, to_xywh


def assert_within(ours, theirs, relative=1e-4):
    """Each value agrees to `relative` of itself, or of the typical value where it is near 0."""
    typical = float(theirs.square().mean().sqrt())
    torch.testing.assert_close(ours, theirs, rtol=relative, atol=relative * typical)


def test_parameter_count(answers):
    model = load_model(answers["checkpoint"])
    with_fixed_dfl_weights = sum(p.numel() for p in model.parameters()) + 16
    assert with_fixed_dfl_weights == answers["parameters"]
    assert model.spec.size != "n" or with_fixed_dfl_weights == 3_157_200


@pytest.mark.parametrize("folded", [False, True])
@torch.no_grad()
def test_raw_outputs(answers, folded):
    model = load_model(answers["checkpoint"])
    output = (model.for_inference() if folded else model)(answers["images"])
    assert answers["class_logits"].std(-1).mean() > 0.05, "a dead network would prove nothing"
    assert_within(output.class_logits.mT, answers["class_logits"])
    assert_within(output.box_logits.flatten(2).mT, answers["box_logits"])
    assert_within(to_xywh(output.boxes_px()).mT, answers["decoded"][:, :4])


def test_boxes_from_image_files(answers):
    predictor = Predictor(load_model(answers["checkpoint"]), device="cpu")
    results = predictor(list(answers["files"]))
    assert sum(map(len, results)) >= 20
    for found, theirs in zip(results, answers["files"].values(), strict=True):
        theirs = theirs[area(theirs[:, :4]) > 0]
        assert len(found) == len(theirs)
        # Scores that tie to within rounding may be listed in either order.
        theirs = (
            theirs[torch.cdist(found.boxes, theirs[:, :4], p=1).argmin(1)] if len(found) else theirs
        )
        torch.testing.assert_close(found.boxes, theirs[:, :4], rtol=0, atol=0.01)
        torch.testing.assert_close(found.scores, theirs[:, 4], rtol=0, atol=1e-4)
        assert found.labels.tolist() == theirs[:, 5].tolist()


def test_loading_does_not_import_ultralytics(oracle_folder):
    program = (
        "import sys; sys.modules['ultralytics'] = None; import yolov8_uq;"
        "print(yolov8_uq.load_model(sys.argv[1]).spec.size)"
    )
    command = [sys.executable, "-c", program, oracle_folder / "s.pt"]
    assert subprocess.check_output(command, text=True).strip() == "s"


@pytest.mark.parametrize("file", ["unfinished.pt", "dill.pt"])
@torch.no_grad()
def test_unfinished_run_with_other_classes_and_a_linear_sppf(oracle_folder, file):
    model = load_model(oracle_folder / file)
    images, class_logits = torch.load(oracle_folder / "unfinished.answers")
    assert len(model.spec.classes) == 130
    assert_within(model(images).class_logits.mT, class_logits)


@pytest.mark.parametrize(
    ("name", "reason"),
    [
        ("yolo11n", "C3k2.*ExternalDetector"),
        ("yolov5n", "C3"),
        ("yolov8n-seg", "a segmentation model"),
        ("grey", "1-channel images"),
        ("yolov8n-p2", "three strides"),
        ("yolov8n-p6", "not a YOLOv8 detection model"),
        ("fused", "fused"),
    ],
)
def test_other_models_are_refused_with_the_reason(oracle_folder, name, reason):
    with pytest.raises(InputError, match=f"{name}.pt: .*{reason}"):
        load_model(oracle_folder / f"{name}.pt")
