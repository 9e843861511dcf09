"""CLIP guidance (Nichol et al., 2022): a model without text conditioning follows the image-text similarity gradient."""

import torch

from endosynth.generators.conditioning.spec import ConditioningSpec
from endosynth.generators.conditioning.tensors import Conditions
from endosynth.generators.diffusion.embedding import create_embedding
from endosynth.generators.diffusion.generator import PixelDiffusion
from endosynth.generators.diffusion.model import Rngs, sample_uniform
from endosynth.generators.diffusion.settings import ClipGuidedSettings
from endosynth.generators.diffusion.stages import DenoiserWrapper
from endosynth.generators.nn.samplers import Denoiser
from endosynth.pretrained.image_text import ImageTextModel
from endosynth.training.augmentation import make_affine_matrices, warp_images

# Guidance applies only between these noise levels, where the image's content is determined.
_MIN_GUIDED_NOISE_LEVEL = 0.25
_MAX_GUIDED_NOISE_LEVEL = 30.0
_MAX_UPDATE_FRACTION = 0.2  # the largest RMS of an update at guidance 1, relative to the denoiser's expected error


class ClipGuided(PixelDiffusion):
    settings: ClipGuidedSettings
    embedding: ImageTextModel

    def __init__(self, settings: ClipGuidedSettings, conditioning: ConditioningSpec) -> None:
        embedding = create_embedding(settings.embedding)
        super().__init__(settings, conditioning, embedding=embedding, embedded_image_size=settings.base_resolution)

    def create_guidance_wrapper(self, conditions: Conditions, rngs: Rngs) -> DenoiserWrapper | None:
        """Shift each prediction of the clean image along the gradient of its similarity to the prompt.

        The embedding was trained on clean images, so it scores the prediction, and the gradient is backpropagated
        through the denoiser. By Tweedie's formula, a gradient g at the noisy image shifts the prediction by sigma² g.
        """
        guidance = self.get_guidance_scale(conditions)
        if not guidance:
            return None
        model = self.base.diffusion
        text_embeddings = self.embedding.project_texts(self.embedding.encode_texts(conditions.prompts))
        has_prompt = text_embeddings.new_tensor([[bool(prompt)] for prompt in conditions.prompts])
        text_embeddings = text_embeddings * has_prompt

        def add_guidance(denoise: Denoiser) -> Denoiser:
            def denoise_with_guidance(noisy: torch.Tensor, sigma: float) -> torch.Tensor:
                if not _MIN_GUIDED_NOISE_LEVEL < sigma / model.settings.noise_scale < _MAX_GUIDED_NOISE_LEVEL:
                    return denoise(noisy, sigma)
                with torch.enable_grad():
                    noisy = noisy.detach().requires_grad_()
                    denoised = denoise(noisy, sigma)
                    (gradient,) = torch.autograd.grad(self._compute_similarity(denoised, text_embeddings, rngs), noisy)
                update = gradient * sigma**2
                expected_error = model.preconditioning.get_output_scale(update.new_full((1, 1, 1, 1), sigma))
                max_rms = _MAX_UPDATE_FRACTION * expected_error.clamp_max(0.5)
                rms = update.square().mean((1, 2, 3), keepdim=True).sqrt()
                # Scale `update` down if its RMS exceeds `max_rms`.
                return denoised.detach() + guidance * update * max_rms / rms.maximum(max_rms)

            return denoise_with_guidance

        return add_guidance

    def _compute_similarity(self, images: torch.Tensor, text_embeddings: torch.Tensor, rngs: Rngs) -> torch.Tensor:
        """Return the sum of the image-text logits of `images` (n, 3, size, size) in -1..1."""
        # A random zoom and shift keep the gradient from converging on adversarial patterns.
        uniform = sample_uniform(rngs, 3)
        # Zooms range from 1.1 to 1.2, and shifts from -0.04 to 0.04 of half the image size.
        zooms = 1.1 + 0.1 * uniform[:, 0]
        shifts = 0.08 * uniform[:, 1:] - 0.04
        no_flips = torch.ones(len(images), 2)
        no_rotations = torch.zeros(len(images))
        matrices = make_affine_matrices(no_flips, no_rotations, zooms, shifts)
        features = self.embedding.encode_images(warp_images(images / 2 + 0.5, matrices))
        return self.embedding.logit_scale * (self.embedding.project_images(features) * text_embeddings).sum()
