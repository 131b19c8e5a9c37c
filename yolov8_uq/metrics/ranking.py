"""How well a measure of uncertainty puts errors first."""

import torch
from torch import Tensor

from yolov8_uq.hardware import on_all_cores
from yolov8_uq.metrics.bootstrap import Bootstrap, Estimate


class Ranking:
    """Scores measures against fixed errors. Rows that tie count as coming in every order."""

    def __init__(self, image: Tensor, wrong: Tensor, error: Tensor, bootstrap: Bootstrap) -> None:
        self.image, self.bootstrap = image, bootstrap
        self.outcomes = torch.stack([wrong.double(), error.double()], dim=1)
        self.rows, self.wrong = bootstrap.total(image), bootstrap.total(image, wrong)
        self.error = bootstrap.total(image, error)
        self.ideal = self._rank_sums(error)[:, 1]

    def __call__(self, uncertainty: Tensor) -> tuple[Estimate, Estimate]:
        """The AUROC and the AUSE.

        AUROC is the chance that a wrong row is more uncertain than a right one. AUSE is the area
        between two curves of the fraction of the total error that remains as rows are removed:
        by uncertainty, and by true error.
        """
        if uncertainty.isnan().any():
            return self.rows * torch.nan, self.rows * torch.nan
        of_wrong, of_error = self._rank_sums(uncertainty).unbind(1)
        pairs = self.wrong * (self.rows - self.wrong)
        auroc = (of_wrong - self.wrong.square() / 2) / pairs.where(pairs > 0, torch.nan)
        return auroc, (self.ideal - of_error) / (self.rows * self.error)

    def _rank_sums(self, uncertainty: Tensor) -> Tensor:
        """[1 + resamples, 2] the sum over rows of each outcome times the row's mid-rank."""
        values, order = uncertainty.sort()
        first, last = (torch.searchsorted(values, values, right=right) for right in (False, True))
        image, outcomes = self.image[order], self.outcomes[order]
        tied = (last - first > 1).nonzero()[:, 0]
        first, last = first[tied], last[tied] - 1

        def sums(block: slice) -> Tensor:
            weights = self.bootstrap.row_weights(image, block)
            up_to = weights.cumsum(1)
            of_ties = (up_to[:, first] - weights[:, first] + up_to[:, last]) / 2
            ranks = up_to.sub_(weights, alpha=0.5).index_copy_(1, tied, of_ties)
            return ranks.mul_(weights) @ outcomes

        return torch.cat(on_all_cores(sums, self.bootstrap.blocks(len(order))))
