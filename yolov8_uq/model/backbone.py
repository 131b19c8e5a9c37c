"""The backbone: images to features at strides 8, 16 and 32."""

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
