import pytest
import torch

from endosynth.generators.gan.feature_critic import FeatureCritic
from endosynth.training.rng import create_rng, seed_global_rng


@pytest.fixture
def real_images():
    return torch.rand(4, 3, 16, 16, generator=create_rng(0))


@pytest.fixture
def critic(real_images):
    with seed_global_rng(0):
        return FeatureCritic(real_images, condition_dim=1, weight=3)


def test_fork_scales_feature_gradient_relative_to_pixel_gradient(critic):
    images = torch.zeros(2, requires_grad=True)
    pixel_input, feature_input = critic.fork_images(images)
    (2 * pixel_input[0] - 1000 * feature_input[1]).backward()
    assert images.grad.tolist() == pytest.approx([2, -6])


def test_feature_critic_learns_to_reject_blurred_images(critic, real_images):
    real = critic.extract_features(real_images)
    fake = critic.extract_features(real_images.mean((2, 3), keepdim=True).expand_as(real_images))
    condition_vectors = torch.ones(len(real_images), 1)
    optimizer = torch.optim.Adam(critic.parameters(), 2e-3)
    for _ in range(10):
        critic.compute_critic_loss(real, fake, condition_vectors).backward()
        optimizer.step()
        optimizer.zero_grad()
    real_loss = critic.compute_generator_loss(real, condition_vectors)
    assert critic.compute_generator_loss(fake, condition_vectors) > 2 * real_loss


@pytest.mark.slow
@pytest.mark.parametrize("name", ["pggan", "dcgan"])
def test_feature_critic_weight_changes_trained_generator(name, write_toy_dataset, fit_generator):
    dataset = write_toy_dataset({"red": (200, 70, 70)})
    weights = []
    for weight in (0.1, 3):
        overrides = {"size": 16, "feature_critic_weight": weight, "training": {"steps": 2}}
        generator, _, histories = fit_generator(name, dataset, overrides, "tiny")
        assert "feature critic" in histories["training"].losses
        weights.append(torch.nn.utils.parameters_to_vector(map(torch.Tensor.contiguous, generator.parameters())))
    assert not torch.equal(*weights)
