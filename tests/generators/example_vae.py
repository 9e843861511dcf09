"""An external generator: a class-conditional variational autoencoder (VAE)."""

import torch
from pydantic import PositiveFloat, PositiveInt
from torch import nn
from torch.nn import functional as F

import endosynth
from endosynth.generators import Capabilities, Generator, GeneratorSettings, GeneratorSpec
from endosynth.generators.conditioning.masks import OUTSIDE_FOV
from endosynth.generators.nn.samplers import sample_noise
from endosynth.schema import FrozenModel
from endosynth.training.device import get_device, to_uint8
from endosynth.training.loop import TrainingTask


class VaeTrainingSettings(FrozenModel):
    steps: PositiveInt = 2000  # the planner sets this from the time budget
    batch: PositiveInt = 32  # the planner halves this until it fits into memory
    learning_rate: PositiveFloat = 1e-3


class VaeSettings(GeneratorSettings):
    size: PositiveInt = 64
    latent_dim: PositiveInt = 16
    training: VaeTrainingSettings = VaeTrainingSettings()


class Vae(Generator):
    def __init__(self, settings, conditioning):
        super().__init__(settings, conditioning)
        image_shape = (3, settings.size, settings.size)
        value_count = 3 * settings.size**2
        self.encoder = nn.Sequential(
            nn.Flatten(), nn.Linear(value_count, 128), nn.SiLU(), nn.Linear(128, 2 * settings.latent_dim)
        )
        self.decoder = nn.Sequential(
            nn.Linear(settings.latent_dim + conditioning.vector_width, 128),
            nn.SiLU(),
            nn.Linear(128, value_count),
            nn.Unflatten(1, image_shape),
        )

    def create_training_tasks(self, train_data):
        settings = self.settings.training
        device = get_device()

        def compute_losses(rng):  # one step; all randomness comes from `rng`, so that training resumes exactly
            indices = torch.randint(len(train_data), (settings.batch,), generator=rng)
            images = device.to_float_images(train_data.images[indices]) * 2 - 1
            condition_vectors = train_data.sample_condition_vectors(indices, rng).to(images.device)
            mean, log_variance = self.encoder(images).float().chunk(2, 1)
            noise = torch.randn(mean.shape, generator=rng).to(images.device)
            latents = mean + noise * (log_variance / 2).exp()
            reconstructions = self.decoder(torch.cat([latents, condition_vectors], 1))
            kl_divergence = (mean**2 + log_variance.exp() - log_variance - 1).mean() / 2
            yield "vae", F.mse_loss(reconstructions, images) + 0.5 * kl_divergence

        optimizer = torch.optim.Adam(self.parameters(), settings.learning_rate)
        # "training" is the field of VaeSettings that has this stage's `steps`. "vae" names the loss and its optimizers.
        return {"training": TrainingTask(self, {"vae": [optimizer]}, compute_losses)}

    def sample(self, conditions, rngs):
        latents = sample_noise(rngs, like=torch.empty(1, self.settings.latent_dim))
        inputs = torch.cat([latents, conditions.condition_vectors], 1).to(get_device().torch_device)
        fov_masks = (conditions.label_maps != OUTSIDE_FOV)[:, None]
        return to_uint8(self.decoder(inputs)).cpu() * fov_masks


endosynth.register_generator(
    GeneratorSpec(
        name="vae",
        summary="A class-conditional variational autoencoder",
        description="A variational autoencoder (Kingma and Welling, 2014) generated each image from its class.",
        citation="Kingma and Welling (2014)",
        settings_class=VaeSettings,
        generator_class=Vae,
        capabilities=Capabilities(controls=("labels",)),
        tiny_settings={"size": 32, "training": {"steps": 4}},
        # For `endosynth download`, list any pretrained models: pretrained_weights=[PretrainedWeights.from_timm(...)]
    )
)
