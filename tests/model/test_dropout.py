import pytest
import torch

from yolov8_uq import InputError
from yolov8_uq.model.blocks import ConvBlock
from yolov8_uq.model.dropout import KINDS, Dropout, DropoutConfig, DropoutSettings
from yolov8_uq.seeding import seeded


def dropout_sites(model):
    return {n.removesuffix(".dropout") for n, m in model.named_modules() if isinstance(m, Dropout)}


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("p", [0.1, 0.5])
def test_every_position_is_dropped_at_rate_p_and_the_mean_is_kept(kind, p, device):
    with seeded(0, device):
        out = KINDS[kind](p)(torch.ones(100, 100, 7, 9, device=device))
    five_sigma = 5 * (p * (1 - p) / 100**2) ** 0.5
    assert ((out == 0).float().mean((0, 1)) - p).abs().max() < five_sigma
    assert out.unique().tolist() == pytest.approx([0, 1 / (1 - p)])


def test_the_rate_is_exact_to_four_digits():
    with seeded(0):
        kept = sum(
            KINDS["element"](0.3).keep((1, 1, 4000, 5000), torch.device("cpu")).count_nonzero()
            for _ in range(20)
        )
    assert kept / 4e8 == pytest.approx(0.7, abs=1e-4)


@pytest.mark.parametrize("sparse", [False, True])
@pytest.mark.parametrize("p", [0.001, 0.3, 0.999])
def test_elements_are_dropped_independently(p, sparse):
    dropout, shape = KINDS["element"](p), (8, 30, 100, 100)
    with seeded(0):
        if sparse:
            keep = dropout.keep_at(shape, torch.ones(8, 100, 100).nonzero(as_tuple=True))
        else:
            keep = dropout.keep(shape, torch.device("cpu")).permute(0, 2, 3, 1)
    z = (keep.reshape(8, 100, 100, 30).double() - (1 - p)) / (p * (1 - p)) ** 0.5
    for product in (z, *(z * z.roll(1, dim) for dim in range(4)), z * z.roll(4, 3)):
        assert product.mean().abs() < 4.5 / z.numel() ** 0.5


def test_channel_dropout_drops_whole_channels_and_dropblock_whole_squares():
    with seeded(0):
        channels = KINDS["channel"](0.5)(torch.ones(4, 8, 6, 6))
        dropped = (KINDS["block"](0.2)(torch.ones(4, 8, 30, 30)) == 0).float()
    assert torch.equal(channels, channels[:, :, :1, :1].expand_as(channels))
    # A union of 5x5 squares survives erosion followed by dilation.
    eroded = -torch.nn.functional.max_pool2d(-dropped, 5, 1, 2)
    opened = torch.nn.functional.max_pool2d(eroded, 5, 1, 2)
    assert torch.equal(opened[..., 4:-4, 4:-4], dropped[..., 4:-4, 4:-4])


def test_the_sites_are_the_thesis_s(model):
    keys = list(model.state_dict())
    model.set_dropout(DropoutConfig(("backbone",)))
    assert len(dropout_sites(model)) == sum(
        isinstance(m, ConvBlock) for m in model.backbone.modules()
    )
    model.set_dropout(DropoutConfig(("neck",)))
    assert dropout_sites(model) == {"neck.out8.merge", "neck.out16.merge", "neck.out32.merge"}
    model.set_dropout(DropoutConfig(("head",)))
    assert dropout_sites(model) == {
        f"head.{tower}.{level}.{layer}"
        for tower in ("boxes", "classes")
        for level in range(3)
        for layer in ("first", "second")
    }
    model.set_dropout(DropoutConfig(("backbone.pool", "neck.down8")))
    assert dropout_sites(model) == {"backbone.pool.enter", "backbone.pool.merge", "neck.down8"}
    assert list(model.state_dict()) == keys


def test_dropout_acts_in_training_mode_only(model):
    images = torch.rand(2, 3, 64, 64)
    plain = model(images).class_logits
    model.set_dropout(DropoutConfig())
    assert torch.equal(model(images).class_logits, plain)
    model.train()
    assert not torch.equal(model(images).class_logits, model(images).class_logits)


def test_settings_fill_in_from_the_model():
    own = DropoutConfig(("neck",), 0.1, "channel")
    assert DropoutSettings().over(own) == own
    assert DropoutSettings().over(None) is None
    assert DropoutSettings(p=0).over(own) is None
    assert DropoutSettings(site="head").over(own) == DropoutConfig(("head",), 0.1, "channel")


def test_mistakes_are_named(model):
    with pytest.raises(InputError, match=r"'backbone\.stride3'"):
        model.set_dropout(DropoutConfig(("backbone.stride3",)))
    with pytest.raises(InputError, match="between 0 and 1"):
        DropoutSettings(p=1)
    with pytest.raises(InputError, match="kind"):
        DropoutSettings(kind="gaussian")
