"""Probability-based Detection Quality (Hall et al. 2020), for independent edges.

The probability that a pixel lies in a box is then a function of its column times a function of
its row. The loss over a mask follows from running sums of those two, without a pixel map.
"""

import math

import numpy as np
import torch
from scipy import sparse
from scipy.optimize import linear_sum_assignment
from torch import Tensor
from torch.nn.functional import pad

from yolov8_uq.hardware import on_all_cores
from yolov8_uq.metrics.bootstrap import Bootstrap, Estimate
from yolov8_uq.metrics.corners import gaussian_corners
from yolov8_uq.metrics.regions import Regions
from yolov8_uq.ops.boxes import clip, intersection, sides
from yolov8_uq.ops.groups import top_within
from yolov8_uq.ops.overlaps import join_pairs, overlaps_between
from yolov8_uq.structures import Detections, Truth

_LEAST_PROBABILITY = 0.0027  # less counts as 0, as it is from 2.8 sigmas outside an edge on
_TINY = 1e-14  # stands in for 0 in a logarithm
_MOST_LOSS = -math.log(1e-8)  # for each pixel of the object; more is no match
_LINES, _TILE = 2**17, 16  # rows and columns at once, and of a tile


def pdq(
    found: Detections, truth: Truth, regions: Regions, sizes: Tensor, bootstrap: Bootstrap
) -> dict[str, Estimate]:
    """PDQ, and the mean spatial and label quality of its true positives."""
    if len(found) and "aleatoric_cov" not in found.optional:
        undefined = bootstrap.weights[:, 0] * torch.nan
        return dict.fromkeys(("pdq", "pdq_spatial", "pdq_label"), undefined)
    boxes, sigmas = gaussian_corners(found, sizes[found.image])
    probs = found.class_vectors(max(found.class_count, truth.labels.numpy().max(initial=0) + 1))
    image, spatial, label = true_positives(boxes, sigmas, probs, found.image, truth, regions, sizes)
    cases = bootstrap.total(found.image) + bootstrap.total(truth.image) - bootstrap.total(image)
    return {
        "pdq": bootstrap.total(image, (spatial * label).sqrt()) / cases,
        "pdq_spatial": bootstrap.mean(image, spatial),
        "pdq_label": bootstrap.mean(image, label),
    }


def true_positives(
    boxes: Tensor,
    sigmas: Tensor,
    class_probs: Tensor,
    image: Tensor,
    truth: Truth,
    regions: Regions,
    sizes: Tensor,
) -> tuple[Tensor, Tensor, Tensor]:
    """Match Gaussian boxes with the truth: each match's image, spatial and label quality."""
    boxes, sigmas, size = boxes.double(), sigmas.double().clamp(min=1e-6), sizes[image].long()
    reach = (2.8 * sigmas + 2) * torch.tensor([-1, -1, 1, 1])
    windows = clip((boxes + reach).long(), size)
    pairs = overlaps_between(windows.double(), regions.boxes.double(), image, truth.image, _TINY)
    i, j, overlap = join_pairs(pairs, boxes)
    label = class_probs[i, truth.labels[j]].double()
    # A lower bound, from the pixels outside the window, until a pair's loss is computed.
    covered = intersection(windows[i], regions.boxes[j]) / regions.pixels[j].double()
    loss = -math.log(_TINY) * (1 - covered).clamp(min=0)

    def quality() -> Tensor:
        return (label / loss.exp()).sqrt() * (loss < _MOST_LOSS)

    def compute(rows: Tensor) -> None:
        own = i[rows]
        loss[rows] = _losses(boxes[own], sigmas[own], size[own], windows[own], regions, j[rows])

    def compute_all(rows: Tensor) -> None:
        batch = sides(windows[i[rows]]).sum(1).cumsum(0) // _LINES
        on_all_cores(compute, filter(len, rows.split(batch.bincount().tolist())))

    # A pair that is better than all its rivals together is a match, whatever their losses are.
    likely = torch.zeros_like(i, dtype=torch.bool)
    likely[top_within(j, quality() * overlap, 1)] = True
    compute_all((likely & (quality() > 0)).nonzero()[:, 0])
    sure = likely & (3 * quality() > i.bincount(quality())[i] + j.bincount(quality())[j])
    undecided = ~torch.isin(i, i[sure]) & ~torch.isin(j, j[sure])
    compute_all((undecided & ~likely & (quality() > 0)).nonzero()[:, 0])
    rest = (undecided & (quality() > 0)).nonzero()[:, 0]
    sure[rest] = _assign(i[rest], j[rest] + len(boxes), quality()[rest])
    return image[i[sure]], (-loss[sure]).exp(), label[sure]


def _assign(i: Tensor, j: Tensor, quality: Tensor) -> Tensor:
    """The pairs of the best one-to-one assignment, found in each connected set of pairs."""
    nodes = int(j.numpy().max(initial=0)) + 1
    graph = sparse.coo_array((np.ones(len(i)), (i.numpy(), j.numpy())), (nodes, nodes))
    component = sparse.csgraph.connected_components(graph, directed=False)[1][i.numpy()]
    order, chosen = component.argsort(), np.zeros(len(i), bool)
    for pairs in np.split(order, np.flatnonzero(np.diff(component[order])) + 1):
        row, column = (np.unique(k.numpy()[pairs], return_inverse=True)[1] for k in (i, j))
        table = np.zeros((row.max(initial=0) + 1, column.max(initial=0) + 1))
        table[row, column] = quality.numpy()[pairs]
        table[linear_sum_assignment(table, maximize=True)] = -1
        chosen[pairs] = table[row, column] < 0
    return torch.from_numpy(chosen)


def _losses(
    boxes: Tensor, sigmas: Tensor, size: Tensor, windows: Tensor, regions: Regions, objects: Tensor
) -> Tensor:
    """Of pairs of a detection and an object, for each pixel of the object."""
    columns, rows = (
        _Profiles(boxes[:, k::2], sigmas[:, k::2], size[:, k], windows[:, k::2]) for k in (0, 1)
    )
    pair, rectangle = _ranges(regions.starts[objects], regions.starts[objects + 1])
    gain = _foreground_gain(columns, rows, pair, regions.rectangles[rectangle])
    pixels = regions.pixels[objects]
    loss = -math.log(_TINY) - gain / pixels
    limit = (_MOST_LOSS - loss) * pixels
    return loss + _background_loss(columns, rows, regions.boxes[objects], limit) / pixels


class _Profiles:
    """Along one axis, the probability that both ends are in the image, with a pixel between them.

    `values` has the pixels of one window after another, and `owner` says whose they are.
    """

    def __init__(self, ends: Tensor, sigmas: Tensor, length: Tensor, windows: Tensor) -> None:
        self.first, self.stop = windows.T
        self.shift = (self.stop - self.first).cumsum(0) - self.stop
        self.owner, pixel = _ranges(self.first, self.stop)
        (low, high), (low_sigma, high_sigma), ndtr = ends.T, sigmas.T, torch.special.ndtr
        lost = ndtr(-low / low_sigma), ndtr((high - length) / high_sigma)
        low, high, low_sigma, high_sigma, before, beyond = (
            value.index_select(0, self.owner) for value in (low, high, low_sigma, high_sigma, *lost)
        )
        after_low = ndtr((pixel + 1 - low) / low_sigma) - before
        self.values = (after_low * (ndtr((high - pixel) / high_sigma) - beyond)).float()

    def index(self, owner: Tensor, pixel: Tensor) -> Tensor:
        """Where a pixel is in `values`, or else the nearest end of its owner's window."""
        return pixel.clamp(self.first[owner], self.stop[owner]) + self.shift[owner]

    def pieces(self, ends: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """Cut the windows at `ends`, and then into pieces of `_TILE` values, with zeros.

        Returns the pieces as columns, each window's first piece, and whether each is inside `ends`.
        """
        cuts = torch.column_stack([self.first, ends, self.stop])
        cuts = self.index(torch.arange(len(cuts))[:, None], cuts)
        start, stop = cuts[:, :-1].flatten(), cuts[:, 1:].flatten()
        counts = (stop - start + _TILE - 1) // _TILE
        part, number = _ranges(counts * 0, counts)
        at = start[part] + number * _TILE + torch.arange(_TILE)[:, None]
        pieces = pad(self.values, (0, _TILE)).take(at) * (at < stop[part])
        return pieces, pad(counts.cumsum(0), (1, 0))[::3], part % 3 == 1


def _foreground_gain(columns: _Profiles, rows: _Profiles, pair: Tensor, parts: Tensor) -> Tensor:
    """Every pixel starts at the loss of probability 0, and those that count win some back."""
    x1, y1, x2, y2 = parts.T
    run, at = _ranges(columns.index(pair, x1), columns.index(pair, x2))
    top, bottom = (rows.index(pair, y).take(run) for y in (y1, y2))
    pair, of_run = pair.take(run), columns.values.take(at).double().clamp(min=_TINY)
    # `rows` rises and then falls, so the pixels of a column that count form one interval. Steps of
    # 2 between the pairs let one search serve them all.
    needed = (_LEAST_PROBABILITY / of_run).clamp(max=1.5)
    rising = (rows.values.double() + 2 * rows.owner).cummax(0).values
    falling = (rows.values.double() - 2 * rows.owner).flip(0).cummax(0).values
    top = top.maximum(torch.searchsorted(rising, needed + 2 * pair))
    last = len(falling) - torch.searchsorted(falling, needed - 2 * pair)
    bottom = bottom.minimum(last).maximum(top)
    running = pad(rows.values.clamp(min=_TINY).log().double().cumsum(0), (1, 0))
    won = running.take(bottom) - running.take(top) + (bottom - top) * (of_run / _TINY).log()
    return pair.bincount(won, len(rows.first))


def _background_loss(columns: _Profiles, rows: _Profiles, boxes: Tensor, limit: Tensor) -> Tensor:
    """Over the pixels outside the objects' boxes, in tiles. Above `limit`, only a lower bound."""
    across, x_start, x_inside = columns.pieces(boxes[:, 0::2])
    down, y_start, y_inside = rows.pieces(boxes[:, 1::2])
    pair = torch.repeat_interleave(y_start.diff())
    y, x = _ranges(x_start[pair], x_start[pair + 1])
    pair, outside = pair.take(y), ~(x_inside.take(x) & y_inside.take(y))
    least = across.amin(0).take(x) * down.amin(0).take(y) * outside
    bound = pair.bincount(_pixel_loss(least).double(), len(boxes)) * _TILE**2
    tiles, sums = (outside & (bound < limit).take(pair)).nonzero()[:, 0], []
    for own_x, own_y in zip(x[tiles].split(1024), y[tiles].split(1024), strict=True):
        own = down.gather(1, own_y.expand(_TILE, -1)), across.gather(1, own_x.expand(_TILE, -1))
        sums.append(_pixel_loss(own[0][:, None] * own[1]).sum((0, 1)))
    return bound.maximum(pair[tiles].bincount(torch.cat(sums).double(), len(boxes)))


def _pixel_loss(probability: Tensor) -> Tensor:
    """In the background, and in place. NumPy's logarithm is three times as fast as torch's."""
    outside = torch.threshold_(probability, _LEAST_PROBABILITY, 0).neg_().add_(1).clamp_(min=_TINY)
    np.log(outside.numpy(), out=outside.numpy())
    return outside.neg_()


def _ranges(start: Tensor, stop: Tensor) -> tuple[Tensor, Tensor]:
    """The numbers from each `start` up to its `stop`, after the row that each belongs to."""
    row = torch.repeat_interleave(stop - start)
    return row, torch.arange(len(row)) + (stop - (stop - start).cumsum(0)).index_select(0, row)
