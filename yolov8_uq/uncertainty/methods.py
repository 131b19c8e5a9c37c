"""From the settings of a command or a study to a sampler."""

from dataclasses import dataclass
from pathlib import Path

from yolov8_uq.errors import require
from yolov8_uq.model.checkpoint import load_model
from yolov8_uq.model.dropout import DropoutSettings
from yolov8_uq.model.runs import checkpoints_in
from yolov8_uq.settings import several
from yolov8_uq.uncertainty.samplers import Ensemble, MCDropout, Sampler, SinglePass, WeightDraws
from yolov8_uq.uncertainty.samplers.ensemble import check_alike
from yolov8_uq.uncertainty.samplers.mc_dropout import DEFAULT_SAMPLES, DropoutMode
from yolov8_uq.uncertainty.samplers.tta import TTA, TTAConfig


@dataclass(frozen=True, kw_only=True)
class MethodConfig:
    weights: tuple[Path, ...] | Path = ()
    """Checkpoints, or folders of training runs. Several make an ensemble."""
    dropout: DropoutSettings = DropoutSettings()
    samples: int | None = None
    """Passes of each model with dropout, 20 by default, or with drawn weights, by default all."""
    dropout_mode: DropoutMode = "auto"
    """With full, each dropout sample detects on its own. With spread, one plain pass detects and
    the samples give only the uncertainty. auto is full if the model was trained with this dropout.
    """
    tta: TTAConfig = TTAConfig()
    aleatoric_fallback: bool = True
    """Let the DFL variance stand in for a missing aleatoric head, instead of refusing the model."""
    calibration: Path | None = None
    """A file from `yolov8-uq calibrate`."""

    def checkpoints(self) -> list[Path]:
        require(self.weights, "weights is needed: name a checkpoint, or several for an ensemble")
        return [file for path in several(self.weights) for file in checkpoints_in(path)]


def build_sampler(method: MethodConfig) -> Sampler:
    members: dict[str, Sampler] = {}
    for file in method.checkpoints():
        member = _member(file, method)
        require(member.identity not in members, f"{file}: these weights are given twice")
        check_alike(member, next(iter(members.values()), member), str(file))
        members[member.identity] = member
    sampler = member if len(members) == 1 else Ensemble(members.values())
    if method.tta != TTAConfig():
        sampler = TTA(sampler, method.tta.flip, method.tta.scales)
    return sampler


def _member(file: Path, method: MethodConfig) -> Sampler:
    model = load_model(file)
    require(
        model.aleatoric or method.aleatoric_fallback,
        f"{file}: has no aleatoric head; fit one with `train --weights {file} --freeze detector`",
    )
    if model.draws and method.dropout.p != 0:
        require(
            not method.dropout.given, f"{file}: is sampled by its drawn weights, not by dropout"
        )
        return WeightDraws(model, method.samples)
    # A distilled model predicts the spread itself, so its own dropout would count it twice.
    if dropout := method.dropout.over(None if model.epistemic else model.spec.dropout):
        samples = DEFAULT_SAMPLES if method.samples is None else method.samples
        return MCDropout(model, dropout.site, dropout.p, samples, dropout.kind, method.dropout_mode)
    require(
        method.samples in (None, 1) and method.dropout_mode == "auto",
        f"{file}: has no dropout to draw samples from; add --dropout.site head --dropout.p 0.3",
    )
    return SinglePass(model)
