"""Stable Diffusion's weights are too large for tests, so these fixtures save a miniature in the same format."""

import pytest
import torch
from diffusers import DDPMScheduler, StableDiffusionInpaintPipeline, StableDiffusionPipeline
from torch.nn import functional as F

from endosynth.generators.stable_diffusion.loading import create_miniature_components
from endosynth.training.rng import seed_global_rng


@pytest.fixture(scope="session")
def trained_vae():
    """The miniature's VAE, trained on blocks of color."""
    with seed_global_rng(0):
        vae = create_miniature_components(inpainting=False)["vae"]
        # Start near the identity; with the default initialization, such a narrow network learns one constant color.
        for name, layer in vae.named_modules():
            if isinstance(layer, torch.nn.Conv2d):
                weight = torch.randn_like(layer.weight) * 0.2 * layer.weight[0].numel() ** -0.5
                if "resnets" not in name:
                    weight += torch.nn.init.dirac_(torch.empty_like(weight))
                layer.weight.data = weight
                layer.bias.data.zero_()
        vae.quant_conv.bias.data[4:] = -12  # the posterior's log-variance
        optimizer = torch.optim.Adam(vae.parameters(), 5e-3, foreach=True)
        for step in range(150):
            optimizer.param_groups[0]["lr"] = 5e-3 * (1 - step / 150)
            images = F.interpolate(torch.rand(8, 3, 1, 1) + torch.rand(8, 3, 2, 2) - 1, 8)
            latents = vae.encode(images).latent_dist.mean
            optimizer.zero_grad()
            (vae.decode(latents).sample - images).square().mean().backward()
            optimizer.step()
    vae.register_to_config(scaling_factor=0.3 / latents.std().item())
    return vae


@pytest.fixture(scope="session")
def write_checkpoint(trained_vae, tmp_path_factory):
    """Return a function that saves a miniature checkpoint. It is an inpainting one if `name` contains "inpainting"."""

    def write(name, prediction_type="v_prediction", **component_overrides):
        inpainting = "inpainting" in name
        components = create_miniature_components(inpainting)
        components |= {
            "vae": trained_vae,
            "scheduler": DDPMScheduler.from_config(components["scheduler"].config, prediction_type=prediction_type),
            "safety_checker": None,
            "feature_extractor": None,
            "requires_safety_checker": False,
            **component_overrides,
        }
        pipeline_class = StableDiffusionInpaintPipeline if inpainting else StableDiffusionPipeline
        directory = tmp_path_factory.mktemp("base") / name
        pipeline_class(**components).save_pretrained(directory)
        return directory

    return write
