"""YOLOv8: backbone, neck and head, with an optional aleatoric head and optional dropout."""

import copy
import hashlib
from dataclasses import replace
from typing import Self

from torch import Tensor, nn

from yolov8_uq.errors import require
from yolov8_uq.model.blocks import ConvBlock, cast_convolutions
from yolov8_uq.model.dropout import KINDS, DropoutConfig
from yolov8_uq.model.head import Head, HeadOutput
from yolov8_uq.model.spec import SCALES, ModelSpec
from yolov8_uq.model.trunk import Backbone, Neck
from yolov8_uq.model.uncertainty_heads import AleatoricHead, EpistemicHead
from yolov8_uq.ops.boxes import edge_covariance

# A site means every convolution block in the module of that name, except that the thesis's
# "neck" means only the neck's three outputs.
_SITES = {"neck": ("neck.out8.merge", "neck.out16.merge", "neck.out32.merge")}


class Detector(nn.Module):
    def __init__(self, spec: ModelSpec) -> None:
        super().__init__()
        self.spec = spec
        scale = SCALES[spec.size]
        self.backbone = Backbone(scale, spec.sppf_activation)
        self.neck = Neck(scale)
        self.head = Head(scale.widths[2:], len(spec.classes), spec.class_width)
        # Built last, so that a seed gives the same detector with and without it.
        self.aleatoric = (
            AleatoricHead(self.head.box_width, spec.aleatoric) if spec.aleatoric else None
        )
        self.epistemic = EpistemicHead(self.head.box_width) if spec.epistemic else None
        self.draws: dict[str, Tensor] = {}
        """T other values [T, ...] for some of the state dict, which `WeightDraws` samples."""
        self.set_dropout(spec.dropout)

    def forward(self, images: Tensor) -> HeadOutput:
        """Predict at every anchor of `images`: [B, 3, H, W], from 0 to 1, sides divisible by 32."""
        return self.head(self.features(images))

    def features(self, images: Tensor) -> tuple[Tensor, ...]:
        fine, middle, coarse = self.backbone(images)
        return self.neck(fine, middle, coarse)

    def box_fields(self, output: HeadOutput) -> dict[str, Tensor]:
        """The `boxes` of N anchors, and the optional fields of `Samples` that this model has."""
        fields = {
            "boxes": output.boxes_px(),
            "class_probs": output.class_logits.float().sigmoid(),
            "aleatoric_cov": self.aleatoric_cov_px(output),
            "dfl_variance": output.dfl_variance_grid() * output.strides.square(),
        }
        if self.epistemic is None:
            return fields
        distilled = self.epistemic(output)
        return fields | {
            "boxes": fields["boxes"] + distilled.shift_grid * output.strides,
            "epistemic_cov": distilled.covariance_grid() * output.strides[..., None].square(),
            "epistemic_share": distilled.epistemic_share,
        }

    def aleatoric_cov_px(self, output: HeadOutput) -> Tensor:
        """The edges' covariance [N, 4, 4] from the aleatoric head, or else from the DFL bins."""
        if self.aleatoric is None:
            return edge_covariance(output.dfl_variance_grid() * output.strides.square(), "edges")
        variance_px = self.aleatoric(output).exp() * output.strides.square()
        return edge_covariance(variance_px, self.aleatoric.coordinates)

    def set_dropout(self, dropout: DropoutConfig | None) -> None:
        """Put dropout at the given sites and nowhere else. The weights keep their names."""
        blocks = {name: m for name, m in self.named_modules() if isinstance(m, ConvBlock)}
        chosen = _blocks_at(dropout.site, list(blocks)) if dropout else set()
        for name, block in blocks.items():
            block.dropout = None
            if dropout and name in chosen:
                block.dropout = KINDS[dropout.kind](dropout.p).train(block.training)
        self.spec = replace(self.spec, dropout=dropout)

    def fingerprint(self) -> str:
        """A short name for the weights."""
        return weights_digest(self)

    def without_draws(self) -> Self:
        """A deep copy of all else."""
        return copy.deepcopy(self, memo={id(self.draws): {}})

    def for_inference(self) -> Self:
        """A frozen copy with BatchNorm folded away and weights laid out channels last."""
        model = self.without_draws().eval()
        for module in list(model.modules()):
            if isinstance(module, ConvBlock):
                module.fold_norm()
        return cast_convolutions(model).requires_grad_(False)


class Exportable(nn.Module):
    """A detector for `torch.export` and ONNX: images in, and plain tensors before NMS out."""

    def __init__(self, model: Detector) -> None:
        super().__init__()
        self.model = model.for_inference()
        self.eval()

    def forward(self, images: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """Boxes [B, A, 4], class probabilities [B, A, C] and aleatoric covariances [B, A, 4, 4]."""
        output = self.model(images)
        fields = self.model.box_fields(output.map(lambda values: values.flatten(0, 1)))
        fields = {name: v.unflatten(0, output.strides.shape[:2]) for name, v in fields.items()}
        return fields["boxes"], fields["class_probs"], fields["aleatoric_cov"]


def weights_digest(module: nn.Module) -> str:
    digest = hashlib.sha256()
    for tensor in module.state_dict().values():
        digest.update(tensor.cpu().float().numpy().tobytes())
    return digest.hexdigest()[:16]


def _blocks_at(sites: tuple[str, ...], blocks: list[str]) -> set[str]:
    chosen = set()
    for site in sites:
        prefixes = tuple(f"{module}." for module in _SITES.get(site, (site,)))
        inside = {name for name in blocks if f"{name}.".startswith(prefixes)}
        require(
            inside,
            f"dropout site {site!r} holds no convolution block: use backbone, neck, head or a "
            "name from model.named_modules(), such as backbone.stride32",
        )
        chosen |= inside
    return chosen
