"""DETR beside YOLOv8n in one study: raw, mirrored and calibrated.

pip install transformers timm
python examples/detr.py YOLOV8N.pt FIT_DATA TEST_DATA OUT

Both data sets must have COCO's class names. DETR is facebook/detr-resnet-50 from huggingface.co.
"""

import sys
from pathlib import Path

import torch
from transformers import DetrForObjectDetection

from yolov8_uq import TTA, ExternalDetector, Predictor, load_model
from yolov8_uq.commands.calibrate import CalibrateConfig, calibrate
from yolov8_uq.ops.boxes import from_xywh
from yolov8_uq.study.config import StudyConfig
from yolov8_uq.study.evaluate import evaluate

MEAN, STD = torch.tensor([[0.485, 0.456, 0.406], [0.229, 0.224, 0.225]])[..., None, None]
SCORES = ["map", "precision", "recall", "auroc_score", "dece", "box_nll", "expected_recall"]
SCORES += ["coverage_50", "coverage_90", "coverage_95", "conformal_coverage"]


def detr(classes: tuple[str, ...]) -> ExternalDetector:
    network = DetrForObjectDetection.from_pretrained("facebook/detr-resnet-50").eval()
    names = {id: name for id, name in sorted(network.config.id2label.items()) if name in classes}

    def detect(images):
        output = network.to(images.device)((images - MEAN.to(images)) / STD.to(images))
        probs = output.logits.softmax(-1)[..., list(names)]  # without "no object" and unused ids
        scores, labels = probs.max(-1)
        height, width = images.shape[-2:]
        boxes = from_xywh(output.pred_boxes) * images.new_tensor([width, height] * 2)
        return [
            {"boxes": boxes[i], "scores": scores[i], "labels": labels[i], "class_probs": probs[i]}
            for i in range(len(images))
        ]

    return ExternalDetector(detect, classes=list(names.values()), image_size=640)


def main(weights: str, fit: str, test: str, out: str) -> None:
    predictors, yolo = {}, load_model(weights)
    for name, detector in {"yolov8n": yolo, "detr": detr(yolo.spec.classes)}.items():
        # Degraded copies would take DETR seven times as long, and these images are all clean.
        config = CalibrateConfig(data=Path(fit), out=Path(out, f"{name}.json"), copies=0)
        if not config.out.exists():
            calibrate(config, Predictor(detector))
        predictors[name] = Predictor(detector)
        predictors[f"{name} mirrored"] = Predictor(TTA(detector, flip=True, scales=[1]))
        predictors[f"{name} calibrated"] = Predictor(detector, calibration=config.out)
    results = evaluate(StudyConfig(data=Path(test), out=Path(out, "study")), predictors=predictors)
    table = results.pivot(index="metric", columns="method", values="value")
    print(table.loc[SCORES, list(predictors)].round(3).to_string(na_rep="-"))


if __name__ == "__main__":
    main(*sys.argv[1:])
