"""The backbone and the neck: from images to features at strides 8, 16 and 32."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from yolov8_uq.model.blocks import SPPF, C2f, ConvBlock
from yolov8_uq.model.spec import Scale


class Stage(nn.Module):
    """Halves the resolution, then refines."""

    def __init__(self, inputs: int, outputs: int, depth: int) -> None:
        super().__init__()
        self.down = ConvBlock(inputs, outputs, 3, stride=2)
        self.refine = C2f(outputs, outputs, depth, residual=True)

    def forward(self, x: Tensor) -> Tensor:
        return self.refine(self.down(x))


class Backbone(nn.Module):
    def __init__(self, scale: Scale, sppf_activation: bool = True) -> None:
        super().__init__()
        (w2, w4, w8, w16, w32), depth = scale
        self.stem = ConvBlock(3, w2, 3, stride=2)
        self.stride4 = Stage(w2, w4, depth)
        self.stride8 = Stage(w4, w8, 2 * depth)
        self.stride16 = Stage(w8, w16, 2 * depth)
        self.stride32 = Stage(w16, w32, depth)
        self.pool = SPPF(w32, sppf_activation)

    def forward(self, images: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        fine = self.stride8(self.stride4(self.stem(images)))
        middle = self.stride16(fine)
        return fine, middle, self.pool(self.stride32(middle))


class Neck(nn.Module):
    """A path aggregation network: from coarse features to fine ones, and then back."""

    def __init__(self, scale: Scale) -> None:
        super().__init__()
        (_, _, w8, w16, w32), depth = scale
        self.lateral16 = C2f(w32 + w16, w16, depth, residual=False)
        self.out8 = C2f(w16 + w8, w8, depth, residual=False)
        self.down8 = ConvBlock(w8, w8, 3, stride=2)
        self.out16 = C2f(w8 + w16, w16, depth, residual=False)
        self.down16 = ConvBlock(w16, w16, 3, stride=2)
        self.out32 = C2f(w16 + w32, w32, depth, residual=False)

    def forward(self, fine: Tensor, middle: Tensor, coarse: Tensor) -> tuple[Tensor, ...]:
        middle = self.lateral16(torch.cat([F.interpolate(coarse, scale_factor=2), middle], dim=1))
        fine = self.out8(torch.cat([F.interpolate(middle, scale_factor=2), fine], dim=1))
        middle = self.out16(torch.cat([self.down8(fine), middle], dim=1))
        coarse = self.out32(torch.cat([self.down16(middle), coarse], dim=1))
        return fine, middle, coarse
