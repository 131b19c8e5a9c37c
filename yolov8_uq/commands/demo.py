"""The whole pipeline on generated scenes: train, calibrate, evaluate, draw and report."""

import logging
import multiprocessing
import signal
import threading
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import pandas as pd
import torch
from tqdm import tqdm

from yolov8_uq.commands.arguments import parse
from yolov8_uq.commands.calibrate import CalibrateConfig, calibrate
from yolov8_uq.commands.predict import PredictConfig, predict
from yolov8_uq.commands.report import ReportConfig, write_report
from yolov8_uq.data.augment import AugmentConfig
from yolov8_uq.data.images import list_images
from yolov8_uq.data.scenes import SIZE, UNSEEN, SceneObject, write_scenes
from yolov8_uq.folders import claim
from yolov8_uq.model.dropout import DropoutSettings
from yolov8_uq.ops.boxes import iou
from yolov8_uq.ops.matching import CORRECT_IOU
from yolov8_uq.structures import Detections
from yolov8_uq.study.config import StudyConfig, StudyMethod
from yolov8_uq.study.evaluate import evaluate
from yolov8_uq.study.results import number, overview, write_table
from yolov8_uq.training.config import TrainConfig
from yolov8_uq.training.loop import train
from yolov8_uq.training.losses import AleatoricConfig
from yolov8_uq.training.optim import OptimizerConfig

log = logging.getLogger(__name__)

_PICTURES = 8


@dataclass(frozen=True)
class DemoConfig:
    """Run everything on generated scenes, in a few minutes and with no download."""

    out: Path = Path("runs/demo")
    """The folder for the scenes, the models and the results."""
    seed: int = 0
    """Decides the scenes and the models."""
    device: str = "auto"
    """auto, cpu, cuda or cuda:N."""


def main(arguments: Sequence[str]) -> None:
    config = parse(DemoConfig, "demo", arguments)
    with claim(config.out, "by_kind.csv"):
        print(run_demo(config))


def run_demo(config: DemoConfig) -> str:
    """Returns what to show the user."""
    scenes = config.out / "scenes"
    write_scenes(scenes, "train", 1440, config.seed)
    write_scenes(scenes, "calibration", 200, config.seed, stars="absent")
    objects = write_scenes(scenes, "val", 96, config.seed, stars="labelled")
    methods, file = _train_methods(config, scenes), config.out / "calibration.json"
    common: dict[str, Any] = {"weights": methods["ensemble"].weights, "device": config.device}
    calibrate(CalibrateConfig(data=scenes, split="calibration", out=file, copies=800, **common))
    study = StudyConfig(
        data=scenes,
        out=config.out / "study",
        methods=methods | {"calibrated": replace(methods["ensemble"], calibration=file)},
        unknown_classes=UNSEEN,
        corruptions=("gaussian_noise", "motion_blur"),
        severities=(1, 3, 5),
        resamples=200,
        device=config.device,
    )
    results = evaluate(study)

    images = list_images(scenes / "images" / "val")
    readings = {
        name: _by_kind(pipeline.predictor()(images), objects)
        for name, pipeline in study.pipelines().items()
        if name in methods
    }
    by_kind = pd.concat(readings, names=["method"]).reset_index("method")
    write_table(by_kind, config.out / "by_kind.csv")
    shown = tuple(map(str, images[:_PICTURES]))
    predict(PredictConfig(images=shown, out=config.out, **common))
    recalls = results.query("method == 'calibrated' and metric in ('recall', 'expected_recall')")
    recalls = recalls.pivot(index=["corruption", "severity"], columns="metric", values="value")
    return (
        f"\n{overview(results)}\n\n"
        "Each method's uncertainty for objects of known kinds (sigmas in px):\n"
        f"{by_kind.to_string(index=False, float_format=number, na_rep='-')}\n\n"
        "The recall that the calibrated ensemble expects without labels, and the true one:\n"
        f"{recalls.reset_index().to_string(index=False, float_format=number)}\n\n"
        f"Pictures: {config.out / 'pictures'}\n"
        f"Report:   {write_report(ReportConfig(study.out))}"
    )


def _train_methods(config: DemoConfig, scenes: Path) -> dict[str, StudyMethod]:
    # Colour tells the classes apart and zooming would blur the sharp edges, so neither changes.
    augment = AugmentConfig(
        mosaic=0, scale=0, translate=0.05, hue=0, saturation=0, value=0.1, pixel=0
    )
    ensemble = TrainConfig(
        data=scenes,
        out=config.out / "ensemble",
        val_split="calibration",
        epochs=6,
        image_size=SIZE,
        members=3,
        seed=config.seed,
        device=config.device,
        workers=0,
        validate_every=6,
        optimizer=OptimizerConfig(lr=0.003, warmup_epochs=0.5),
        augment=augment,
    )
    # Under dropout, six epochs of the detection loss leave little trace of blur in the features,
    # and a head that only reads them predicts nearly the mean noise. So it shapes them too.
    dropout = replace(
        ensemble,
        out=config.out / "mc_dropout",
        members=1,
        dropout=DropoutSettings("head", 0.3),
        aleatoric=AleatoricConfig(coupled=True, weight=1.0),
    )
    *members, with_dropout = _train_side_by_side([*ensemble.runs(), dropout])
    return {
        "single": StudyMethod(weights=members[0]),
        "ensemble": StudyMethod(weights=tuple(members)),
        "mc_dropout": StudyMethod(weights=with_dropout),
    }


def _train_side_by_side(runs: list[TrainConfig]) -> list[Path]:
    """On images this small, two runs with a core each are 1.5 times as fast as one with both."""
    threads, checkpoints = torch.get_num_threads(), []
    processes = min(len(runs), threads)
    log.info("Training %d models, %d at a time", len(runs), processes)
    spawn = multiprocessing.get_context("spawn")
    with spawn.Pool(processes, _start_process, [threads // processes]) as pool:
        for (checkpoint,) in pool.imap(train, runs):
            log.info("%s is finished", checkpoint)
            checkpoints.append(checkpoint)
    return checkpoints


def _start_process(threads: int) -> None:
    torch.set_num_threads(threads)
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # The parent answers Ctrl-C, and ends its pool.
    tqdm.set_lock(threading.RLock())  # Its own is a semaphore, which would then be left behind.


def _by_kind(results: Sequence[Detections], objects: Sequence[SceneObject]) -> pd.DataFrame:
    """Mean uncertainties by kind of object and true label noise, over the objects found."""
    rows = []
    for drawn in objects:
        found = results[drawn.image]
        best = found[iou(found.boxes, torch.tensor(drawn.box).float()) >= CORRECT_IOU][:1]
        rows.append(
            {
                "kind": drawn.kind,
                "true_sigma": drawn.sigma_px,
                "found": len(best),
                "aleatoric_sigma": best.aleatoric_box.sqrt().mean().item(),
                "epistemic_sigma": best.epistemic_box.sqrt().mean().item(),
                "aleatoric_class": best.aleatoric_class.mean().item(),
                "epistemic_class": best.epistemic_class.mean().item(),
            }
        )
    return pd.DataFrame(rows).groupby(["kind", "true_sigma"], as_index=False).mean()
