"""Small networks that learn from planted errors to give the probability of real ones."""

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.autograd import grad

FOLDS = 5
_HIDDEN, _STEPS, _BATCH, _LEARNING_RATE = 24, 400, 384, 0.01


@torch.enable_grad()
def error_probabilities(
    parts: list[list[Tensor]], kinds: int, rows: Tensor, fold: Tensor, l2: float
) -> Tensor:
    """[rows, kinds] the probability of each kind of real error, from one network for each fold.

    Each part has features, the planted kind or 0, and the fold. Some with 0 are real errors. So a
    network gives the odds of a planted error against a right label, and the ratio of real errors
    to planted ones is fitted beside it, on the fold that the network does not learn from.
    """
    table, planted, own_fold = map(torch.cat, zip(*parts, strict=True))
    table, rows = ((x - table.mean(0)) / (table.std(0) + 1e-3) for x in (table, rows))
    shapes = (table.shape[1], _HIDDEN), (_HIDDEN, kinds), (1, _HIDDEN), (1, kinds)
    w1, w2, b1, b2 = parameters = [0.1 * torch.randn(FOLDS, *shape) for shape in shapes]
    parameters.append(log_ratio := torch.full((kinds,), -3.0))
    moments = [(p.requires_grad_(), p.data * 0, p.data * 0) for p in parameters]
    never_planted = planted.bincount(minlength=kinds + 1)[1:] == 0

    def log_odds(features: Tensor) -> Tensor:
        return F.silu(features @ w1 + b1) @ w2 + b2 - 50 * never_planted

    # Planted errors are drawn more often, which changes the odds and the ratio by inverse factors.
    draws = torch.where(planted > 0, 4.0, 1.0).multinomial(_STEPS * _BATCH, replacement=True)
    for step, batch in enumerate(draws.split(_BATCH)):
        odds, held_out = log_odds(table[batch]), F.one_hot(own_fold[batch], FOLDS).T[..., None] > 0
        odds, ratio = odds.detach().where(held_out, odds), log_ratio.where(held_out, log_ratio.data)
        logits = torch.cat([F.softplus((odds + ratio).logsumexp(2, keepdim=True)), odds], 2)
        loss = F.cross_entropy(logits.flatten(0, 1), planted[batch].tile(FOLDS))
        gradients = grad(loss + l2 * (w1.square().sum() + w2.square().sum()), parameters)
        for (p, mean, square), gradient in zip(moments, gradients, strict=True):
            # Adam. The first use of `torch.optim` takes longer than this whole fit.
            change = mean.lerp_(gradient, 0.1) / (square.lerp_(gradient**2, 0.01).sqrt() + 1e-8)
            p.data -= _LEARNING_RATE * (1 - step / _STEPS) * change
    real = log_odds(rows)[fold, torch.arange(len(rows))] + log_ratio
    return F.pad(real.detach(), (1, 0)).softmax(1)[:, 1:]
