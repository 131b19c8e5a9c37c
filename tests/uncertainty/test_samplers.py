import copy
from collections import Counter
from functools import partial
from itertools import product

import pytest
import torch

from tests.builders import assert_same_rows, blotches, lively_model
from yolov8_uq import TTA, Ensemble, InputError, MCDropout, Predictor, WeightDraws
from yolov8_uq.data.letterbox import network_input
from yolov8_uq.model.dropout import Dropout, DropoutConfig
from yolov8_uq.seeding import seeded
from yolov8_uq.uncertainty.samplers import SinglePass

IMAGES = network_input(torch.from_numpy(blotches())[None])


def assert_equals_plain_module(samples, model, output, min_score):
    passing = output.class_logits.sigmoid().amax(-1) > min_score
    assert 0 < passing.sum() < passing.numel()
    expected, ours = output[passing], samples[samples.scores > min_score]
    ours = ours[ours.sample.argsort(stable=True)]
    assert torch.equal(ours.sample, passing.nonzero()[:, 0])
    close = dict(rtol=2e-3, atol=2e-3)
    torch.testing.assert_close(ours.boxes, expected.boxes_px(), **close)
    torch.testing.assert_close(ours.class_probs, expected.class_logits.sigmoid(), **close)
    torch.testing.assert_close(ours.aleatoric_cov, model.aleatoric_cov_px(expected), **close)


@torch.no_grad()
def test_the_sparse_head_equals_the_dense_one(model):
    assert_equals_plain_module(SinglePass(model)(IMAGES, 0.1, [0]), model, model(IMAGES), 0.1)


@pytest.mark.parametrize(
    ("site", "kind"),
    [
        ("head", "element"),
        ("head", "channel"),
        ("head", "block"),
        ("neck", "element"),
        ("backbone", "element"),
        ("neck.out16.chain.0.second", "element"),
        ("head.boxes.1.second", "element"),
    ],
)
@torch.no_grad()
def test_mc_dropout_equals_the_plain_module_given_the_same_masks(model, site, kind):
    sampler, plain = (
        MCDropout(model, site, 0.1, samples=3, kind=kind, mode="full"),
        copy.deepcopy(model),
    )
    plain.set_dropout(sampler.spec.dropout)
    for network in (sampler.model, plain):
        for number, module in enumerate(m for m in network.modules() if isinstance(m, Dropout)):
            module.train().keep = _fixed(module.keep, number)
            module.keep_at = partial(Dropout.keep_at, module)
    output = plain(IMAGES.expand(3, -1, -1, -1))
    assert_equals_plain_module(sampler(IMAGES, 0.1, [0]), plain, output, 0.1)


def _fixed(keep, seed):
    def same_every_time(shape, device):
        with seeded(seed):
            return keep(shape, device)

    return same_every_time


@torch.no_grad()
def test_mc_dropout_equals_torch_s_dropout_in_distribution(model):
    count = 400
    ours = MCDropout(model, "head", 0.3, samples=count, mode="full")(IMAGES, 0, [0])
    ours = ours[ours.sample.argsort(stable=True)].boxes.view(count, -1)
    for tower in (*model.head.boxes, *model.head.classes):
        tower.first.dropout, tower.second.dropout = torch.nn.Dropout(0.3), torch.nn.Dropout(0.3)
    with seeded(0):
        features = [x.expand(count, -1, -1, -1) for x in model.features(IMAGES)]
        theirs = model.head(features).boxes_px().view(count, -1)
    z = (ours.mean(0) - theirs.mean(0)) / ((ours.var(0) + theirs.var(0)) / count).sqrt()
    assert z.square().mean() == pytest.approx(1, abs=0.25)
    assert (ours.std(0) / theirs.std(0)).log().mean().abs() < 0.02


@pytest.mark.parametrize(
    ("site", "once", "per_sample"),
    [
        ("head", ["neck.out32.merge", "head.classes.0.first"], ["head.classes.0.second"]),
        ("neck", ["backbone.pool.merge", "neck.out8.merge"], ["neck.down8"]),
        ("backbone", ["backbone.stem"], ["backbone.stride4.down"]),
        ("neck.out32.chain", ["neck.out32.enter", "head.classes.1.second"], ["neck.out32.merge"]),
    ],
)
def test_what_precedes_dropout_runs_once(model, site, once, per_sample):
    sampler, images_seen = MCDropout(model, site, 0.3, samples=10, mode="full"), Counter()
    for name in once + per_sample:
        conv = sampler.model.get_submodule(name).conv
        conv.register_forward_hook(
            lambda _, __, out, name=name: images_seen.update({name: len(out)})
        )
    sampler(IMAGES, 0.1, [0])
    assert images_seen == dict.fromkeys(once, 1) | dict.fromkeys(per_sample, 10)


def test_a_sample_does_not_depend_on_the_threshold(model):
    sampler = MCDropout(model, "head", 0.3, samples=4, mode="full")
    few, many = sampler(IMAGES, 0.6, [0]), sampler(IMAGES, 0.001, [0])
    assert 0 < len(few) < len(many) / 4
    assert_same_rows(few[few.scores > 0.6], many[many.scores > 0.6], rtol=1e-3, atol=1e-3)


@pytest.mark.parametrize("drawn", [".out.", "head.boxes.1.first.norm.running_mean", "neck.", ""])
def test_weight_draws_equal_an_ensemble_of_the_drawn_models(model, drawn):
    members = [copy.deepcopy(model) for _ in range(3)]
    names = [n for n, t in model.state_dict().items() if drawn in n and t.is_floating_point()]
    with seeded(0):
        for state, name in product([member.state_dict() for member in members], names):
            state[name].mul_(1 + 0.01 * torch.randn_like(state[name]))
    model.draws = {name: torch.stack([m.state_dict()[name] for m in members]) for name in names}
    sampler, stem_runs = WeightDraws(model), []
    for member in {member.backbone.stem.conv for member in sampler.members}:
        member.register_forward_hook(lambda *_: stem_runs.append(1))
    expected = Ensemble(members)(IMAGES, 0.1, [0])
    assert_same_rows(sampler(IMAGES, 0.1, [0]), expected, rtol=1e-3, atol=1e-3)
    assert len(stem_runs) == (1 if drawn else 3)
    with pytest.raises(InputError, match="3 draws"):
        WeightDraws(model, samples=4)


def test_mc_dropout_defaults_to_the_training_dropout_and_leaves_the_model_alone():
    dropout = DropoutConfig(("neck",), 0.1, "channel")
    model = lively_model(dropout=dropout).train()
    before = model.fingerprint()
    assert MCDropout(model).spec.dropout == dropout
    (found,) = Predictor(MCDropout(model, site="head").eval())([blotches()])
    assert (found.epistemic_box > 0).any()
    assert (model.fingerprint(), model.spec.dropout, model.training) == (before, dropout, True)


def test_mc_dropout_needs_dropout(model):
    with pytest.raises(InputError, match="no dropout"):
        MCDropout(model)


def test_identical_members_warn_and_give_exactly_the_single_model(model):
    images = [blotches(seed=seed) for seed in range(3)]
    with pytest.warns(UserWarning, match="identical"):
        ensemble = Ensemble([model] * 3)
    for fused, alone in zip(Predictor(ensemble)(images), Predictor(model)(images), strict=True):
        assert len(alone) > 3
        assert_same_rows(fused, alone)
        assert not fused.epistemic_box.any()
        assert not fused.epistemic_class.any()


def test_an_ensemble_numbers_the_samples_of_its_members(model):
    ensemble = Ensemble(
        [MCDropout(model, "head", 0.1, samples=3, mode="full"), lively_model(1, aleatoric=None)]
    )
    assert ensemble(IMAGES, 0.1, [0]).sample.unique().tolist() == [0, 1, 2, 3]
    assert ensemble.aleatoric_source == "dfl+head"


def test_members_must_share_their_classes(model):
    with pytest.raises(InputError, match="member 1 has other classes"):
        Ensemble([model, lively_model(classes=("c", "b", "a"))])


class SpotFinder(SinglePass):
    """Sees the bright pixels as one box, with a left edge that is the least certain."""

    def forward(self, images, min_score, seeds):
        found = super().forward(images, 0, seeds)[:1]
        y, x = (images[0, 0] > 0.5).nonzero().T
        found.boxes[0] = torch.stack([x.min(), y.min(), x.max() + 1, y.max() + 1])
        found.aleatoric_cov[0] = torch.diag(torch.tensor([16.0, 4, 4, 4]))
        return found


def test_tta_maps_every_view_back_to_the_image(model):
    images = torch.zeros(1, 3, 64, 96)
    images[..., 8:40, 12:32] = 1
    samples = TTA(SpotFinder(model), flip=True, scales=(0.5, 1, 1.25))(images, 0.1, [0])
    assert samples.sample.tolist() == list(range(6))
    torch.testing.assert_close(samples.boxes, torch.tensor([[12.0, 8, 32, 40]]).expand(6, 4))
    halved, halved_and_mirrored = samples.aleatoric_cov[:2].diagonal(dim1=1, dim2=2).tolist()
    assert (halved, halved_and_mirrored) == ([64, 16, 16, 16], [16, 16, 64, 16])


def test_synchronised_batchnorm_is_folded_too(model):
    expected = SinglePass(model)(IMAGES, 0.1, [0])
    torch.nn.SyncBatchNorm.convert_sync_batchnorm(model)
    assert_same_rows(SinglePass(model)(IMAGES, 0.1, [0]), expected)


def test_members_must_share_their_image_size(model):
    with pytest.raises(InputError, match="image size 256 and the first member at 96"):
        Ensemble([model, lively_model(image_size=256)])


@pytest.mark.parametrize("site", ["head", "head.boxes.0.second", "neck"])
def test_dropout_added_after_training_changes_only_the_epistemic_uncertainty(model, site):
    images = [blotches(seed=seed) for seed in range(2)]
    sampler = TTA(MCDropout(model, site, 0.3, samples=5), flip=False, scales=[1])
    assert (sampler.count, sampler.draws, sampler.has_epistemic) == (1, 5, True)
    for found, plain in zip(Predictor(sampler)(images), Predictor(model)(images), strict=True):
        for name in ("boxes", "scores", "labels", "class_probs", "aleatoric_cov"):
            assert torch.equal(getattr(found, name), getattr(plain, name))
        torch.testing.assert_close(
            found.aleatoric_class + found.epistemic_class, plain.aleatoric_class
        )
        assert (found.epistemic_box > 0).any() if "." in site else (found.epistemic_box > 0).all()
    strict, lenient = (Predictor(sampler, confidence=c)(images[0])[0] for c in (0.5, 0.1))
    torch.testing.assert_close(strict.epistemic_cov, lenient.epistemic_cov[: len(strict)])


@pytest.mark.parametrize(
    ("site", "kind"), [("head", "element"), ("head", "channel"), ("neck", "element")]
)
@torch.no_grad()
def test_the_spread_is_that_of_whole_passes_at_the_same_anchors(model, site, kind):
    sampler = MCDropout(model, site, 0.1, samples=400, kind=kind)
    ours = sampler(IMAGES, 0, [0])  # Every anchor, those on the border too.
    model.set_dropout(sampler.spec.dropout)
    for module in model.modules():
        module.training = isinstance(module, Dropout)
    with seeded(0):
        middle = [x.expand(400, -1, -1, -1) for x in model.backbone(IMAGES)]
        theirs = model.head(model.neck(*middle)).boxes_px().std(0)
    ratio = (ours.epistemic_cov.diagonal(dim1=1, dim2=2).sqrt() / theirs).log()
    assert ratio.mean().abs() < 0.04
    assert ratio.std() < 0.15


def test_a_model_is_sampled_in_full_only_with_the_dropout_that_it_was_trained_with():
    model = lively_model(dropout=DropoutConfig(("head", "neck"), 0.1))
    settings = (
        {},
        dict(site=("neck", "head")),
        dict(p=0.3),
        dict(p=0.3, mode="full"),
        dict(mode="spread"),
    )
    assert [MCDropout(model, **own).count for own in settings] == [20, 20, 1, 20, 1]
