"""Dropout modules. To add one, subclass `Dropout`, define `keep`, and list it in `KINDS`."""

import math
from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from yolov8_uq.errors import require
from yolov8_uq.process import attribute_set
from yolov8_uq.seeding import seeded
from yolov8_uq.settings import several
from yolov8_uq.tuning import tuning

Cells = tuple[Tensor, ...]
"""Places in a [B, F, H, W] map: N images, N rows and N columns."""

_GOLDEN = 0x9E3779B97F4A7C15


class Streams:
    """A random stream for each row of a batch, which follows from its entry of `seeds` alone.

    Torch's generators would need one call for each row. This hashes the seed and a counter.
    """

    def __init__(self, seeds: Tensor) -> None:
        self.seeds, self.used = seeds[:, None], 0

    def draw(self, shape: Sequence[int]) -> Tensor:
        """Uniform int16 of `shape`, [B, ...]."""
        count, first = math.prod(shape[1:]), self.used
        self.used += (count + 3) // 4
        counter = torch.arange(first, self.used, device=self.seeds.device)
        words = self.seeds.add(counter, alpha=_GOLDEN - 2**64)
        low, high = words.view(torch.int32).view(-1, 2).unbind(1)
        for _ in range(2):
            low ^= high
            words *= 0xD6E8FEB86659FD93 - 2**64
        low ^= high
        shorts = words.view(torch.int16)
        return (shorts[:, :count] if count % 4 else shorts).view(*shape)


class Dropout(nn.Module, ABC):
    """Zeroes each activation with probability `p` in training mode, and keeps the mean."""

    streams: Streams | None = None
    """Set while a GPU samples many images at once."""

    def __init__(self, p: float) -> None:
        super().__init__()
        self.p = p

    @abstractmethod
    def keep(self, shape: Sequence[int], device: torch.device) -> Tensor:
        """Draw which elements of a [B, F, H, W] map survive: booleans that broadcast to it."""

    def keep_at(self, shape: Sequence[int], cells: Cells) -> Tensor:
        """On a CPU, a draw of `keep` at `cells`, [N, F]. No cell's may depend on the others."""
        return self.keep(shape, cells[0].device).expand(*shape).permute(0, 2, 3, 1)[cells]

    def forward(self, x: Tensor) -> Tensor:
        return self._drop(x, self.keep(x.shape, x.device)) if self.training else x

    def forward_at(self, rows: Tensor, shape: Sequence[int], cells: Cells) -> Tensor:
        """`forward` for a map of `shape` of which only `rows` [N, F], at `cells`, are known."""
        return self._drop(rows, self.keep_at(shape, cells)) if self.training else rows

    def uses_streams(self) -> bool:
        """Whether `keep` draws from `streams` alone. If not, each image needs its own passes."""
        streams = Streams(torch.zeros(1, dtype=torch.long, device="cpu"))
        with seeded(0), attribute_set(self, "streams", streams):
            before = torch.get_rng_state()
            self.keep((1, 64, 20, 20), streams.seeds.device)
            return streams.used > 0 and torch.equal(before, torch.get_rng_state())

    def _drop(self, x: Tensor, keep: Tensor) -> Tensor:
        if tuning(x.device).asynchronous:  # Triton could not view a boolean as a byte.
            return (x * keep).mul_(1 / (1 - self.p))
        # The CPU converts bytes to floats with vector instructions, and booleans without.
        factor = keep.view(torch.uint8).to(x.dtype)
        return torch.addcmul(x.new_zeros(()), factor, x, value=1 / (1 - self.p))

    def extra_repr(self) -> str:
        return f"p={self.p}"


class ElementDropout(Dropout):
    """Drops single activations, as the thesis does."""

    def keep(self, shape: Sequence[int], device: torch.device) -> Tensor:
        return _survivors(shape, self.p, device, self.streams)

    def keep_at(self, shape: Sequence[int], cells: Cells) -> Tensor:
        # A generator that can jump to any place in its stream draws only what is needed.
        batch, channels, height, width = shape
        words = (channels + 3) // 4
        cell = np.ravel_multi_index([index.numpy() for index in cells], (batch, height, width))
        bits = _split_mix((cell * words + _seed())[:, None] + np.arange(words))
        # Sixteen bits for each element hold p to 1e-5.
        return torch.from_numpy(bits.view(np.uint16)[:, :channels] >= round(self.p * 2**16))


class ChannelDropout(Dropout):
    """Drops whole channels (Tompson et al. 2015)."""

    def keep(self, shape: Sequence[int], device: torch.device) -> Tensor:
        return _survivors((*shape[:2], 1, 1), self.p, device, self.streams)


class DropBlock(Dropout):
    """Drops squares within a channel (Ghiasi et al. 2018)."""

    block = 5

    def keep(self, shape: Sequence[int], device: torch.device) -> Tensor:
        # Squares may hang over the border, so that every element lies under block^2 possible
        # squares and is dropped with probability exactly p.
        batch, channels, height, width = shape
        corners = (batch, height + self.block - 1, width + self.block - 1, channels)
        rate = 1 - (1 - self.p) ** (1 / self.block**2)
        own = self.streams
        draws = own.draw(corners) / 2**16 + 0.5 if own else torch.rand(corners, device=device)
        return F.max_pool2d(draws.permute(0, 3, 1, 2), self.block, stride=1) < 1 - rate


KINDS: dict[str, type[Dropout]] = {
    "element": ElementDropout,
    "channel": ChannelDropout,
    "block": DropBlock,
}


@dataclass(frozen=True)
class DropoutConfig:
    """The dropout that a model has."""

    site: tuple[str, ...] = ("head",)
    p: float = 0.3
    kind: str = "element"

    def __post_init__(self) -> None:
        require(self.site, "dropout needs at least one site")
        require(0 < self.p < 1, f"the dropout rate p must lie between 0 and 1, not {self.p}")
        require(self.kind in KINDS, f"dropout kind must be one of {list(KINDS)}: {self.kind!r}")


@dataclass(frozen=True)
class DropoutSettings:
    """Dropout settings. Those left out are the model's own, or else head, 0.3 and element."""

    site: tuple[str, ...] | str | None = None
    """Any of backbone, neck and head, or names of modules such as backbone.stride32."""
    p: float | None = None
    """The fraction of activations to drop; 0 takes a model's dropout away."""
    kind: str | None = None
    """What is dropped at once: element, channel or block."""

    def __post_init__(self) -> None:
        if self.site is not None:
            object.__setattr__(self, "site", several(self.site))
        self.over(None)

    @property
    def given(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if value is not None}

    def over(self, own: DropoutConfig | None) -> DropoutConfig | None:
        """The dropout that results for a model that has `own`."""
        if self.p == 0:
            return None
        return replace(own or DropoutConfig(), **self.given) if self.given else own


def _survivors(shape: Sequence[int], p: float, device: torch.device, own: Streams | None) -> Tensor:
    """Booleans [B, F, H, W], laid out channels last, each false with probability `p`."""
    batch, channels, height, width = shape
    layout = (batch, height, width, channels)
    if own:
        return (own.draw(layout) >= int(p * 2**16) - 2**15).permute(0, 3, 1, 2)
    if tuning(device).asynchronous:
        return (torch.rand(layout, device=device) >= p).permute(0, 3, 1, 2)
    # A byte for each element drops the whole 256ths of p. A sparse second draw drops the rest.
    count, stream = batch * channels * height * width, np.random.SFC64(_seed())
    bytes_below, rng = int(p * 256), np.random.Generator(stream)
    keep = stream.random_raw((count + 7) // 8).view(np.uint8)[:count] >= bytes_below
    # Each element is hit a Poisson number of times, independently, and survives only none.
    hits = rng.poisson(count * math.log((1 - bytes_below / 256) / (1 - p)))
    keep[rng.integers(count, size=hits)] = False
    return torch.from_numpy(keep).view(layout).permute(0, 3, 1, 2)


def _seed() -> int:
    """Torch's CPU generator would take longer than the convolutions, so it only seeds fast ones."""
    return int(torch.randint(2**62, (), device="cpu"))


def _split_mix(place: np.ndarray) -> np.ndarray:
    """The outputs of SplitMix64 (Steele et al. 2014) at the given places in its stream."""
    bits = place.view(np.uint64) * _GOLDEN
    for shift, factor in ((30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB)):
        bits ^= bits >> shift
        bits *= factor
    return bits ^ (bits >> 31)
