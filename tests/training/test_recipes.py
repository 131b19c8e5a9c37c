import copy
from dataclasses import replace

import numpy as np
import pytest
import torch
from scipy import stats

from tests.builders import assert_same_rows, blotches, lively_model
from tests.training.conftest import assert_identical
from yolov8_uq import TTA, InputError, Predictor, load_model, save_model
from yolov8_uq.data.augment import AugmentConfig
from yolov8_uq.data.formats import load_dataset
from yolov8_uq.data.loader import TrainingBatches
from yolov8_uq.data.scenes import CLASSES
from yolov8_uq.hardware import World
from yolov8_uq.model.uncertainty_heads import Distilled
from yolov8_uq.seeding import seeded
from yolov8_uq.training.initial import initial_model
from yolov8_uq.training.loop import train
from yolov8_uq.training.recipes.base import Run
from yolov8_uq.training.recipes.distill import DistillConfig, cross_entropy
from yolov8_uq.training.recipes.last_layers import (
    LastLayerEnsembleConfig,
    LastLayerVIConfig,
    MeanField,
    count_weights,
    draws_with,
    log_density,
    outputs_with,
)
from yolov8_uq.training.recipes.swag import Iterates, SwagConfig
from yolov8_uq.training.run_folder import RunFolder
from yolov8_uq.training.step import Objective
from yolov8_uq.uncertainty.measures import bernoulli_entropy
from yolov8_uq.uncertainty.methods import MethodConfig, build_sampler
from yolov8_uq.uncertainty.samplers.tta import TTAConfig

RUN = Run(
    epochs=4, objects=10, min_side_px=16, precision="float32", world=World(torch.device("cpu"))
)


@pytest.fixture(autouse=True)
def _seeded():
    with seeded(0):
        yield


def minimise(loss, parameters, steps, lr):
    optimizer = torch.optim.Adam(parameters)
    for step in range(steps):
        optimizer.param_groups[0]["lr"] = lr * (1 - step / steps)
        optimizer.zero_grad()
        loss().backward()
        optimizer.step()


def regression(prior_sigma):
    """Bayesian linear regression with unit noise: its NLL, posterior mean and precision."""
    x = torch.randn(30, 3) @ torch.tensor([[1.0, 0.6, 0], [0, 1, 0], [0, 0, 0.2]])
    y = x @ torch.tensor([0.5, -1, 0.3]) + torch.randn(30)
    precision = x.T @ x + torch.eye(3) / prior_sigma**2
    return lambda w: (w @ x.T - y).square().sum(-1) / 2, precision.inverse() @ x.T @ y, precision


def test_the_elbo_finds_the_mean_field_posterior_of_a_linear_regression():
    nll, mean, precision = regression(prior_sigma=0.5)
    q = MeanField(3, prior_sigma=0.5)
    minimise(lambda: nll(q.sample(500)).mean() + q.kl_divergence(), q.parameters(), 600, 0.01)
    torch.testing.assert_close(q.mean, mean, rtol=0, atol=0.01)
    torch.testing.assert_close(q.sigma, precision.diagonal().rsqrt(), rtol=0.02, atol=0)
    normal = torch.distributions.Normal
    expected = torch.distributions.kl_divergence(normal(q.mean, q.sigma), normal(0, 0.5)).sum()
    torch.testing.assert_close(q.kl_divergence(), expected)


def test_the_kl_divergence_is_annealed_and_shared_among_the_objects(model):
    recipe = LastLayerVIConfig(anneal_share=0.5).build(model, RUN)
    weights = [recipe.penalties(model, None, [], epoch)["kl"] for epoch in (0, 1, 2, 3.5)]
    expected = torch.tensor([0, 0.5, 1, 1]) * recipe.offset.kl_divergence() / RUN.objects
    torch.testing.assert_close(torch.stack(weights), expected)


def test_the_repulsive_force_is_the_thesis_s_kernel_gradient():
    particles = torch.randn(6, 9, dtype=torch.float64, requires_grad=True)
    (gradient,) = torch.autograd.grad(log_density(particles).sum(), particles)
    towards = particles - particles[:, None]
    bandwidth = torch.pdist(particles).square().median() / np.log(6)
    kernel = torch.exp(-towards.square().sum(-1, keepdim=True) / bandwidth)
    torch.testing.assert_close(gradient, (2 / bandwidth * towards * kernel).sum(1) / kernel.sum(1))


def test_repelled_particles_settle_where_their_kernel_density_is_the_posterior():
    mean, sigma, particles = 3.0, 0.5, torch.randn(200, 1, requires_grad=True)

    def loss():
        return (((particles[:, 0] - mean) / sigma).square() / 2 + log_density(particles)).sum()

    minimise(loss, [particles], 600, 0.05)
    kernel_variance = torch.pdist(particles).square().median() / np.log(200) / 2
    assert particles.mean().item() == pytest.approx(mean, abs=0.01)
    assert (particles.var() + kernel_variance).item() == pytest.approx(sigma**2, rel=0.05)


@torch.no_grad()
def test_what_the_last_layers_learned_is_what_is_stored(model):
    images, offsets = torch.rand(2, 3, 64, 64), torch.randn(2, count_weights(model)) / 10
    draws = draws_with(model, offsets)
    for index, output in enumerate(outputs_with(model, images, offsets)):
        member = copy.deepcopy(model)
        member.load_state_dict({name: drawn[index] for name, drawn in draws.items()}, strict=False)
        assert_same_rows(output, member(images), rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("rank", [4, 20])
def test_swag_has_the_moments_of_its_iterates(rank):
    vectors = 100 + torch.randn(9, 3) @ torch.tensor([[1.0, 1, 0], [0, 1, -2], [0, 0, 0.5]])
    iterates = Iterates(3, rank)
    for vector in vectors:
        iterates.add(vector)
    deviations = (vectors - vectors.cumsum(0) / torch.arange(1, 10)[:, None])[-rank:]
    low_rank = deviations.T @ deviations / (len(deviations) - 1)
    expected = (vectors.var(0, correction=0).diag() + low_rank) / 2
    draws = torch.stack([iterates.sample() for _ in range(20_000)])
    torch.testing.assert_close(draws.mean(0), vectors.mean(0), rtol=0, atol=0.05)
    torch.testing.assert_close(draws.T.cov(), expected, rtol=0.04, atol=0.04)


def test_each_swag_draw_has_its_own_batchnorm_statistics(model):
    recipe, images = (
        SwagConfig(skip_epochs=0, samples=2).build(model, RUN),
        torch.rand(4, 3, 64, 64),
    )
    for epoch in (1, 2, 3):
        recipe.after_epoch(lively_model(epoch), epoch)
    draws = recipe.draws(model, model.train(), lambda: iter(images.split(2)))
    kernels, means = draws["backbone.stem.conv.weight"], draws["backbone.stem.norm.running_mean"]
    assert not torch.allclose(*means)
    for kernel, mean in zip(kernels, means, strict=True):
        torch.testing.assert_close(mean, torch.conv2d(images, kernel, None, 2, 1).mean((0, 2, 3)))


def test_the_distillation_loss_is_the_mean_gaussian_nll_of_the_samples():
    samples, cholesky = torch.randn(7, 4) + 1, torch.randn(1, 4, 4).tril(-1) + torch.rand(4).diag()
    covariance = torch.linalg.inv((cholesky @ cholesky.mT).double())
    expected = -stats.multivariate_normal(cov=covariance[0]).logpdf(samples).mean()
    loss = cross_entropy(cholesky, samples.mean(0)[None], samples.T.cov(correction=0)[None])
    assert loss.item() == pytest.approx(expected, rel=1e-4)
    predicted = Distilled(None, cholesky, None).covariance_grid()
    torch.testing.assert_close(predicted, covariance.float(), rtol=1e-3, atol=1e-4)


def test_the_epistemic_head_learns_a_known_gaussian():
    model = lively_model(epistemic=True)
    with torch.no_grad():
        anchors = model(torch.rand(1, 3, 64, 64)).map(lambda values: values[0, :20])
    mean, factor = torch.tensor([0.3, 0, -0.2, 0.1]), torch.eye(4) / 2 + torch.randn(4, 4) / 6
    covariance = (factor @ factor.T).expand(20, 4, 4)

    def loss():
        student = model.epistemic(anchors)
        return cross_entropy(student.cholesky, mean - student.shift_grid, covariance).mean()

    minimise(loss, model.epistemic.parameters(), 500, 0.01)
    student = model.epistemic(anchors)
    torch.testing.assert_close(student.shift_grid, mean.expand(20, 4), rtol=0, atol=0.03)
    torch.testing.assert_close(student.covariance_grid(), covariance, rtol=0.1, atol=0.02)


def test_a_distilled_model_splits_the_entropy_and_adds_to_the_spread_between_views():
    model = lively_model(epistemic=True)
    (found,) = Predictor(model)(blotches())
    assert (found.epistemic_box > 0).all()
    entropy = bernoulli_entropy(found.class_probs)
    torch.testing.assert_close(found.aleatoric_class + found.epistemic_class, entropy)
    torch.testing.assert_close(found.epistemic_class, entropy * torch.tensor(-2.0).sigmoid())
    (viewed,) = Predictor(TTA(model, scales=[1]))(blotches())
    assert len(viewed)
    assert (torch.linalg.eigvalsh(viewed.epistemic_cov) > 0).all()


@pytest.fixture
def recipes(config, tmp_path):
    save_model(lively_model(classes=CLASSES), start := tmp_path / "start.pt")
    tuning = replace(config, weights=start, freeze="detector")
    teacher = MethodConfig(weights=start, tta=TTAConfig(flip=True, scales=(1, 1.03)))
    return {
        "ensemble": replace(tuning, last_layer_ensemble=LastLayerEnsembleConfig(3, 0.01, 0.1)),
        "vi": replace(tuning, freeze="nothing", last_layer_vi=LastLayerVIConfig(samples=3)),
        "swag": replace(tuning, freeze="trunk", swag=SwagConfig(skip_epochs=0, samples=3)),
        "distill": replace(tuning, distill=DistillConfig(teacher)),
    }


@pytest.mark.parametrize("name", ["ensemble", "vi", "swag", "distill"])
def test_a_recipe_trains_resumes_and_predicts(recipes, name, device, tmp_path, monkeypatch):
    config = replace(recipes[name], device=str(device))
    (file,) = train(config)
    model = load_model(file)
    assert model.epistemic.out.weight.any() if name == "distill" else model.draws
    if config.freeze == "detector":
        assert_identical(model.head.state_dict(), load_model(config.weights).head.state_dict())

    save_model(model, small := tmp_path / "small.pt")
    predictor = Predictor(
        build_sampler(MethodConfig(weights=small)), confidence=0.05, device=device
    )
    (found,) = predictor(blotches())
    assert predictor.sampler.count == (1 if name == "distill" else 3)
    assert (found.epistemic_box > 0).any()
    assert (found.epistemic_class > 0).any()

    def save_and_stop(*arguments, save=RunFolder.save):
        save(*arguments)
        raise KeyboardInterrupt

    again = replace(config, out=tmp_path / "again")
    monkeypatch.setattr(RunFolder, "save", save_and_stop)
    with pytest.raises(KeyboardInterrupt):
        train(again)
    monkeypatch.undo()
    resumed = load_model(train(again)[0])
    if device.type == "cpu":
        assert_identical((resumed.state_dict(), resumed.draws), (model.state_dict(), model.draws))


@pytest.mark.parametrize("name", ["ensemble", "vi", "swag", "distill"])
def test_no_tensor_of_a_step_is_made_on_the_default_device(recipes, name):
    data = load_dataset(recipes[name].data, "train")
    model, batch = (
        initial_model(recipes[name], data),
        TrainingBatches(data, AugmentConfig(), 64, 2, 1, 0)[0, 0],
    )
    objective = Objective(model, recipes[name].recipe(model, RUN), recipes[name], RUN.world)
    with torch.device("meta"):
        terms = objective(*batch, epoch=1)
    assert torch.stack(list(terms.values())).isfinite().all()


def test_heads_on_a_learning_detector_are_centred_on_it(recipes):
    model = load_model(train(replace(recipes["ensemble"], freeze="trunk"))[0])
    for name, drawn in model.draws.items():
        torch.testing.assert_close(drawn.mean(0), model.state_dict()[name])


@pytest.mark.parametrize("name", ["ensemble", "distill"])
def test_fitting_the_aleatoric_head_again_keeps_what_a_recipe_left(recipes, name, config, tmp_path):
    train(recipes[name])
    again = replace(config, weights=recipes[name].out, freeze="detector", out=tmp_path / "again")
    before, after = (
        Predictor(build_sampler(MethodConfig(weights=file)), confidence=0.05)(blotches())[0]
        for file in (recipes[name].out, *train(again))
    )
    assert before.epistemic_cov.any()
    assert_identical((before.boxes, before.epistemic_cov), (after.boxes, after.epistemic_cov))
    with pytest.raises(InputError, match="recipe was 'Recipe'"):
        train(replace(recipes[name], weights=again.weights, out=again.out))


def test_mistakes_stop_before_anything_is_written(recipes):
    alone = DistillConfig(MethodConfig(weights=recipes["swag"].weights))
    for name, change, message in [
        ("vi", {"swag": SwagConfig()}, "one recipe"),
        ("ensemble", {"members": 2}, "detect the same"),
        ("swag", {"epochs": 1}, "two epochs"),
        ("swag", {"freeze": "detector"}, "weights that move"),
        ("distill", {"distill": alone}, "several samples"),
    ]:
        with pytest.raises(InputError, match=message):
            train(replace(recipes[name], **change))
        assert not recipes[name].out.exists()
