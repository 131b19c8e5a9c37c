"""The PAN neck: meaning flows from coarse to fine, then detail flows back."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from yolov8_uq.model.blocks import C2f, ConvBlock
from yolov8_uq.model.spec import Scale


class Neck(nn.Module):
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
