"""Imagen (Saharia et al., 2022): both stages are conditioned on T5 tokens, by cross-attention and by their mean."""

import torch

from endosynth.generators.conditioning.spec import ConditioningSpec
from endosynth.generators.conditioning.tensors import Conditions, choose_random, list_unique_prompts
from endosynth.generators.diffusion.generator import PixelDiffusion, PrecomputedData
from endosynth.generators.diffusion.model import Rngs
from endosynth.generators.diffusion.networks import EMBEDDING_SCALE, Conditioning, EmbeddingNormalizer
from endosynth.generators.diffusion.settings import ImagenSettings
from endosynth.generators.diffusion.stages import ConditioningFn
from endosynth.generators.nn.unet import Tokens
from endosynth.pretrained.text_encoders import encode_t5, get_t5_width
from endosynth.training.rng import create_rng

_CALIBRATION_PROMPT_COUNT = 128
_MAX_CACHED_PROMPTS = 4096


class Imagen(PixelDiffusion):
    settings: ImagenSettings

    def __init__(self, settings: ImagenSettings, conditioning: ConditioningSpec) -> None:
        text_width = get_t5_width(settings.text_encoder)
        super().__init__(settings, conditioning, extra_vector_width=text_width, token_width=text_width)
        self.text_normalizer = EmbeddingNormalizer(text_width)

    def create_conditioning_fn(self, data: PrecomputedData) -> ConditioningFn:
        # This fills the cache of encoded prompts, so that training steps do not wait for the text encoder.
        for prompt in list_unique_prompts([prompts or [""] for prompts in data.tensors.prompts])[:_MAX_CACHED_PROMPTS]:
            self._encode_prompts([prompt])

        def get_conditioning(indices: list[int], rngs: Rngs) -> Conditioning:
            labels = [data.tensors.labels[index] for index in indices]
            prompts = [
                choose_random(data.tensors.prompts[index] or [""], rng)
                for index, rng in zip(indices, rngs, strict=True)
            ]
            return self._create_conditioning(labels, prompts)

        return get_conditioning

    def create_sampling_conditioning(self, conditions: Conditions, rngs: Rngs) -> Conditioning:
        return self._create_conditioning(conditions.labels, conditions.prompts)

    def calibrate(self, train: PrecomputedData) -> None:
        rng = create_rng("usual prompt")
        indices = torch.randint(len(train.tensors), (_CALIBRATION_PROMPT_COUNT,), generator=rng)
        prompts = train.tensors.sample_conditions(indices, rng).prompts
        self.text_normalizer.calibrate(_pool_tokens(self._encode_prompts(prompts)))
        super().calibrate(train)

    def _create_conditioning(self, labels: list[list[str]], prompts: list[str]) -> Conditioning:
        tokens = self._encode_prompts(prompts)
        text_vectors = self.text_normalizer(_pool_tokens(tokens)) * EMBEDDING_SCALE
        return Conditioning(torch.cat([self.encode_classes(labels), text_vectors], 1), tokens)

    def _encode_prompts(self, prompts: list[str]) -> Tokens:
        return Tokens(*encode_t5(self.settings.text_encoder, prompts))


def _pool_tokens(tokens: Tokens) -> torch.Tensor:
    """Return each prompt's mean token embedding. Padding tokens are zero."""
    return tokens.embeddings.sum(1) / tokens.mask.sum(1, keepdim=True)
