"""The condition vectors of a training set, stored so that a batch is sampled with tensor operations alone."""

import math
from typing import NamedTuple, Self

import torch

from endosynth.generators.conditioning.tensors import TrainingTensors, list_unique_prompts, stack_prompt_embeddings
from endosynth.pretrained.text_encoders import SENTENCE_WIDTH

# A multiple of every prompt count up to 22, so the remainder of a random value selects what `choose_prompt` would.
_PROMPT_CHOICE_RANGE = math.lcm(*range(1, 23))


class ConditionVectorTable(NamedTuple):
    class_vectors: torch.Tensor  # (n, 1 + class count)
    text_vectors: torch.Tensor  # (distinct prompt count, text width)
    prompt_ids: torch.Tensor  # rows of `text_vectors`: the prompts of image 0, then those of image 1, and so on
    prompt_starts: torch.Tensor  # (n): each image's first position in `prompt_ids`
    prompt_counts: torch.Tensor  # (n); an image without prompts has one empty prompt

    @classmethod
    def from_training_tensors(cls, data: TrainingTensors, device: torch.device) -> Self:
        conditioning = data.conditioning
        class_width = 1 + len(conditioning.classes)
        prompts_by_image = [prompts or [""] for prompts in data.prompts]
        prompts = list_unique_prompts(prompts_by_image)
        id_by_prompt = {prompt: index for index, prompt in enumerate(prompts)}
        embeddings = stack_prompt_embeddings(prompts, data.prompt_embeddings)
        no_embeddings = torch.zeros(1, SENTENCE_WIDTH).expand(len(data), -1)
        prompt_counts = torch.tensor([len(image_prompts) for image_prompts in prompts_by_image])
        tensors = (
            conditioning.encode_conditions(data.labels, no_embeddings)[:, :class_width].clone(),
            conditioning.encode_conditions([[]] * len(prompts), embeddings)[:, class_width:].clone(),
            torch.tensor([id_by_prompt[prompt] for image_prompts in prompts_by_image for prompt in image_prompts]),
            prompt_counts.cumsum(0) - prompt_counts,
            prompt_counts,
        )
        return cls(*(tensor.to(device) for tensor in tensors))

    def sample_vectors(self, indices: torch.Tensor, rng: torch.Generator) -> torch.Tensor:
        """Return the vectors of the images at `indices`, each with a random prompt. `rng` is on the table's device."""
        choices = torch.randint(_PROMPT_CHOICE_RANGE, (len(indices),), generator=rng, device=rng.device)
        prompt_ids = self.prompt_ids[self.prompt_starts[indices] + choices % self.prompt_counts[indices]]
        return torch.cat([self.class_vectors[indices], self.text_vectors[prompt_ids]], 1)
