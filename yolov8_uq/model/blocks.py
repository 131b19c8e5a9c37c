"""The layers that the backbone, neck and head are made of."""

from typing import TypeVar

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.nn.utils import fuse_conv_bn_eval

from yolov8_uq.model.dropout import Cells, Dropout
from yolov8_uq.tuning import tuning

M = TypeVar("M", bound=nn.Module)

# From this fraction of a map's cells, convolving all of it is faster than gathering their patches.
_DENSE_SHARE = 0.3


class ConvBlock(nn.Module):
    """Convolution, BatchNorm, SiLU, and a slot for dropout."""

    def __init__(
        self, inputs: int, outputs: int, kernel: int = 1, stride: int = 1, activation: bool = True
    ) -> None:
        super().__init__()
        self.conv = nn.Conv2d(inputs, outputs, kernel, stride, padding=kernel // 2, bias=False)
        self.norm: nn.Module = nn.BatchNorm2d(outputs, eps=1e-3, momentum=0.03)
        self.activation = nn.SiLU() if activation else nn.Identity()
        self.dropout: Dropout | None = None

    def forward(self, x: Tensor) -> Tensor:
        return self.drop(self.before_dropout(x))

    def drop(self, x: Tensor) -> Tensor:
        return x if self.dropout is None else self.dropout(x)

    def before_dropout(self, x: Tensor) -> Tensor:
        return self.activation(self.norm(self.conv(x)))

    def fold_norm(self) -> None:
        """Merge the BatchNorm statistics into the convolution, for inference."""
        if isinstance(self.norm, nn.BatchNorm2d | nn.SyncBatchNorm):
            self.conv = fuse_conv_bn_eval(self.conv, self.norm)
            self.norm = nn.Identity()
            # In training this would cost a copy, since the gradient needs the input.
            if isinstance(self.activation, nn.SiLU):
                self.activation.inplace = True

    def on_patches(self, patches: Tensor) -> Tensor:
        """`before_dropout` for squares of the input, [..., kernel^2 * F]. Needs `fold_norm`."""
        weight = self.conv.weight.permute(0, 2, 3, 1).flatten(1)
        return self.activation(linear(patches, weight, self.conv.bias))

    def forward_at(self, x: Tensor, cells: Cells, before_dropout: Tensor | None = None) -> Tensor:
        """The output at `cells` alone, as [N, F]. Needs stride 1 and `fold_norm`.

        `before_dropout` is that method's result for `x`, if the caller has it.
        """
        batch, _, height, width = x.shape
        if before_dropout is None and len(cells[0]) >= _DENSE_SHARE * batch * height * width:
            before_dropout = self.before_dropout(x)
        if before_dropout is None:
            rows = self.on_patches(patches(x, cells, self.conv.kernel_size[0]))
        else:
            rows = before_dropout.permute(0, 2, 3, 1)[cells]
        if self.dropout is None:
            return rows
        return self.dropout.forward_at(rows, (batch, rows.shape[1], height, width), cells)


def linear(rows: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    """`F.linear` for a number of rows that changes from call to call.

    In reduced precision a CPU compiles a kernel for each new number, which outlasts the product.
    """
    if tuning(rows.device).asynchronous:
        return F.linear(rows, weight, bias)
    bias = None if bias is None else bias.float()
    return F.linear(rows.float(), weight.float(), bias).to(rows.dtype)


def patches(x: Tensor, cells: Cells, kernel: int) -> Tensor:
    """[N, kernel * kernel * F] the square of `x` around each cell, with zeros beyond the border."""
    _, channels, height, width = x.shape
    offsets = torch.arange(-(kernel // 2), kernel // 2 + 1, device=x.device)
    image, row, column = (index[:, None, None] for index in cells)
    row, column = row + offsets[:, None], column + offsets
    outside = (row < 0) | (row >= height) | (column < 0) | (column >= width)
    flat = ((image * height + row) * width + column).masked_fill_(outside, 0)
    rows = x.permute(0, 2, 3, 1).flatten(0, 2).index_select(0, flat.flatten())
    if tuning(x.device).asynchronous:
        rows.masked_fill_(outside.view(-1, 1), 0)
    else:
        rows.index_fill_(0, outside.flatten().nonzero()[:, 0], 0)
    return rows.view(-1, kernel**2 * channels)


class Bottleneck(nn.Module):
    def __init__(self, channels: int, residual: bool) -> None:
        super().__init__()
        self.first = ConvBlock(channels, channels, 3)
        self.second = ConvBlock(channels, channels, 3)
        self.residual = residual

    def forward(self, x: Tensor) -> Tensor:
        y = self.second(self.first(x))
        return x + y if self.residual else y


class C2f(nn.Module):
    """Half the channels run through a chain of bottlenecks; every link reaches the output."""

    def __init__(self, inputs: int, outputs: int, depth: int, residual: bool) -> None:
        super().__init__()
        half = outputs // 2
        self.enter = ConvBlock(inputs, outputs)
        self.chain = nn.ModuleList(Bottleneck(half, residual) for _ in range(depth))
        self.merge = ConvBlock(outputs + depth * half, outputs)

    def forward(self, x: Tensor) -> Tensor:
        links = [self.enter(x)]
        x = links[0].chunk(2, dim=1)[1]
        for bottleneck in self.chain:
            links.append(x := bottleneck(x))
        return self.merge(torch.cat(links, dim=1))


class SPPF(nn.Module):
    """Spatial pyramid pooling: three 5x5 max pools in a row see 5, 9 and 13 cells."""

    def __init__(self, channels: int, activation: bool = True) -> None:
        super().__init__()
        self.enter = ConvBlock(channels, channels // 2, activation=activation)
        self.merge = ConvBlock(2 * channels, channels)

    def forward(self, x: Tensor) -> Tensor:
        pyramid = [self.enter(x)]
        for _ in range(3):
            pyramid.append(F.max_pool2d(pyramid[-1], 5, stride=1, padding=2))
        return self.merge(torch.cat(pyramid, dim=1))


def cast_convolutions(model: M, dtype: torch.dtype = torch.float32) -> M:
    """Give the convolutions `dtype` and the channels-last layout, which kernels run fastest on."""
    for module in model.modules():
        if isinstance(module, nn.Conv2d):
            module.to(dtype, memory_format=torch.channels_last)  # type: ignore[call-overload]
    return model
