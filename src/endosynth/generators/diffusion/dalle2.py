"""DALL-E 2 (Ramesh et al., 2022): a prior samples an image embedding from the prompt, and a decoder samples the image.

The decoder is the pair of pixel stages. It is conditioned on the real image's embedding in training, and on the prior's
output when sampling.
"""

import torch
from torch.nn import functional as F

from endosynth.generators.conditioning.spec import ConditioningSpec
from endosynth.generators.conditioning.tensors import Conditions, choose_random
from endosynth.generators.diffusion.embedding import create_embedding
from endosynth.generators.diffusion.generator import PixelDiffusion, PrecomputedData, TrainingStage
from endosynth.generators.diffusion.model import BatchSampler, DiffusionModel, Rngs, TrainingBatch
from endosynth.generators.diffusion.networks import EMBEDDING_SCALE, Conditioning, EmbeddingNormalizer, PriorNetwork
from endosynth.generators.diffusion.preconditioning import ScalarPreconditioning
from endosynth.generators.diffusion.settings import Dalle2Settings
from endosynth.generators.diffusion.stages import ConditioningFn
from endosynth.generators.nn.samplers import sample_noise
from endosynth.pretrained.image_text import ImageTextModel
from endosynth.training.device import get_device, move_tensor

_NO_PROMPT_INDEX = -1  # the row of zeros appended to the text embeddings


class Dalle2(PixelDiffusion):
    settings: Dalle2Settings
    embedding: ImageTextModel

    def __init__(self, settings: Dalle2Settings, conditioning: ConditioningSpec) -> None:
        embedding = create_embedding(settings.embedding)
        width = embedding.width
        super().__init__(
            settings, conditioning, extra_vector_width=width, embedding=embedding, embedded_image_size=settings.size
        )
        network = PriorNetwork(width, self.class_vector_width + width, settings.prior)
        self.prior = DiffusionModel(network, ScalarPreconditioning(settings.prior), settings.prior)
        self.image_normalizer = EmbeddingNormalizer(width)
        self.text_normalizer = EmbeddingNormalizer(width)

    def create_conditioning_fn(self, data: PrecomputedData) -> ConditioningFn:
        image_embeddings = self.image_normalizer(self._embed_images(data))

        def get_conditioning(indices: list[int], rngs: Rngs) -> Conditioning:
            labels = [data.tensors.labels[index] for index in indices]
            return self._create_decoder_conditioning(labels, _select_rows(image_embeddings, indices), rngs)

        return get_conditioning

    def create_sampling_conditioning(self, conditions: Conditions, rngs: Rngs) -> Conditioning:
        return self._create_decoder_conditioning(conditions.labels, self._sample_prior(conditions, rngs), rngs)

    @torch.no_grad()
    def calibrate(self, train: PrecomputedData) -> None:
        get_device().move_module(self.embedding)
        self.image_normalizer.calibrate(self._embed_images(train))
        self.text_normalizer.calibrate(self._embed_prompts(train))
        super().calibrate(train)

    @torch.no_grad()
    def create_training_stages(self, data: PrecomputedData) -> dict[str, TrainingStage]:
        prior_stage = TrainingStage(self.prior, self._create_prior_batch_sampler(data))
        return {"prior": prior_stage, **super().create_training_stages(data)}

    def _create_prior_batch_sampler(self, data: PrecomputedData) -> BatchSampler:
        assert data.paired_features is not None
        prompt_indices = data.paired_features.prompt_indices
        # Scale the unit vectors to unit variance per dimension, which the noise schedule assumes.
        targets = self.image_normalizer(self._embed_images(data)) * self.embedding.width**0.5
        text_embeddings = F.pad(self.text_normalizer(self._embed_prompts(data)), (0, 0, 0, 1))

        def sample_batch(rngs: Rngs) -> TrainingBatch:
            indices = [choose_random(range(len(targets)), rng) for rng in rngs]
            text_indices = [
                choose_random(prompt_indices[index] or [_NO_PROMPT_INDEX], rng)
                for index, rng in zip(indices, rngs, strict=True)
            ]
            labels = [data.tensors.labels[index] for index in indices]
            conditioning = self._create_conditioning(labels, _select_rows(text_embeddings, text_indices))
            return TrainingBatch(_select_rows(targets, indices), conditioning, loss_weights=targets.new_ones(()))

        return sample_batch

    @torch.no_grad()
    def _sample_prior(self, conditions: Conditions, rngs: Rngs) -> torch.Tensor:
        """Return unit image embeddings (n, width): of each prompt's candidates, the one most similar to the prompt."""
        text_embeddings = self.embedding.project_texts(self.embedding.encode_texts(conditions.prompts))
        has_prompt = torch.tensor([[bool(prompt)] for prompt in conditions.prompts], device=text_embeddings.device)
        conditioning = self._create_conditioning(conditions.labels, self.text_normalizer(text_embeddings) * has_prompt)
        denoise = self.prior.create_denoiser(conditioning, self.get_guidance_scale(conditions))
        offset = torch.zeros_like(text_embeddings)
        samples = [
            self.prior.sample(denoise, offset, rngs, conditions.steps)
            for _ in range(self.settings.prior.candidate_count)
        ]
        candidates = F.normalize(torch.stack(samples, 1), dim=2)
        similarities = (candidates * (text_embeddings * has_prompt)[:, None]).sum(2)
        return candidates[torch.arange(len(candidates)), similarities.argmax(1)]

    def _create_decoder_conditioning(
        self, labels: list[list[str]], embeddings: torch.Tensor, rngs: Rngs
    ) -> Conditioning:
        """Noise keeps the decoder from relying on exact training embeddings, which the prior does not reproduce."""
        if self.settings.embedding_noise:
            noise = sample_noise(rngs, embeddings) * self.settings.embedding_noise * self.embedding.width**-0.5
            embeddings = F.normalize(embeddings + noise, dim=1)
        return self._create_conditioning(labels, embeddings)

    def _create_conditioning(self, labels: list[list[str]], embeddings: torch.Tensor) -> Conditioning:
        """`embeddings` are normalized text embeddings for the prior, or normalized image embeddings for the decoder."""
        return Conditioning(torch.cat([self.encode_classes(labels), embeddings * EMBEDDING_SCALE], 1))

    def _embed_images(self, data: PrecomputedData) -> torch.Tensor:
        assert data.paired_features is not None
        return self.embedding.project_images(data.paired_features.images)

    def _embed_prompts(self, data: PrecomputedData) -> torch.Tensor:
        """Return one embedding per distinct prompt, or a single row of zeros if `data` has no prompts."""
        assert data.paired_features is not None
        if len(data.paired_features.texts) == 0:
            return torch.zeros(1, self.embedding.width, device=get_device().torch_device)
        return self.embedding.project_texts(data.paired_features.texts)


def _select_rows(tensor: torch.Tensor, indices: list[int]) -> torch.Tensor:
    return tensor[move_tensor(torch.tensor(indices), tensor.device)]
