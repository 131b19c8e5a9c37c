"""Scores that set corrupted images against clean ones."""

import torch
from torch import Tensor

from yolov8_uq.data.corruptions import BENCHMARK, CLEAN, SEVERITIES, Condition
from yolov8_uq.metrics.bootstrap import Bootstrap
from yolov8_uq.metrics.judgement import Judgement
from yolov8_uq.metrics.ranking import Ranking
from yolov8_uq.metrics.scores import Scores
from yolov8_uq.uncertainty.measures import MEASURES


class Cohort:
    """Follows the objects that were found on clean images through rising severities.

    A plain mean at a high severity describes only the few large objects that are still found.
    Comparing the survivors with themselves shows what the corruption did to the uncertainty.
    """

    def __init__(self, clean: Judgement) -> None:
        self.image = clean.dataset.truth.image
        self.clean = self._by_object(clean)
        self.at_start = self.alive = self._found(clean)

    def follow(self, judgement: Judgement, bootstrap: Bootstrap) -> Scores:
        """Step to the next severity, keeping the objects that have been found at every one."""
        now = self._by_object(judgement)
        self.alive = alive = self.alive & self._found(judgement)
        scores = {"followed_share": bootstrap.mean(self.image[self.at_start], alive[self.at_start])}
        for name in MEASURES:
            for suffix, values in (("followed", now[name]), ("followed_clean", self.clean[name])):
                scores[f"{name}_{suffix}"] = bootstrap.mean(self.image[alive], values[alive])
        return scores

    def _found(self, judgement: Judgement) -> Tensor:
        return torch.isin(torch.arange(len(self.image)), judgement.matches.target)

    def _by_object(self, judgement: Judgement) -> dict[str, Tensor]:
        correct, missing = judgement.matches.correct, torch.full((len(self.image),), torch.nan)
        objects, found = (judgement.matches.target[correct],), judgement.found
        return {m: missing.index_put(objects, found.optional[m][correct]) for m in MEASURES}


def shift_detection(clean: Judgement, corrupted: Judgement, bootstrap: Bootstrap) -> Scores:
    """The AUROC of each image's mean uncertainty for telling it from its clean original."""
    images = torch.arange(bootstrap.images)
    is_corrupted = torch.arange(2 * len(images)) >= len(images)
    ranking = Ranking(images.repeat(2), is_corrupted, is_corrupted.float(), bootstrap)
    before, after = _by_image(clean), _by_image(corrupted)
    return {f"shift_auroc_{n}": ranking(torch.cat([before[n], after[n]]))[0] for n in before}


def _by_image(judgement: Judgement) -> dict[str, Tensor]:
    """An image without detections counts as the most uncertain of all."""
    image, nothing = judgement.found.image, torch.full((len(judgement.dataset),), torch.inf)
    novelty = {} if judgement.images is None else {"novelty": judgement.images.novelty}
    return novelty | {
        name: nothing.scatter_reduce(0, image, values, "mean", include_self=False)
        for name, values in judgement.uncertainties().items()
    }


def robustness(scores: dict[Condition, Scores]) -> Scores:
    """mPC and rPC (Michaelis et al. 2019); nothing unless the whole benchmark has run."""
    benchmark = [Condition(name, severity) for name in BENCHMARK for severity in SEVERITIES]
    if not scores.keys() >= set(benchmark):
        return {}
    mpc = torch.stack([scores[condition]["map"] for condition in benchmark]).mean(0)
    return {"mpc": mpc, "rpc": mpc / scores[CLEAN]["map"]}
