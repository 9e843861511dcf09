"""The generators that fine-tune a Stable Diffusion checkpoint."""

from collections.abc import Iterator

from endosynth.generators.spec import Capabilities, GeneratorSpec, PretrainedWeights
from endosynth.generators.stable_diffusion.settings import MINIATURE_BASE, DreamboothSettings, StableDiffusionSettings

_PACKAGE = "endosynth.generators.stable_diffusion"
_TEXT_TO_IMAGE = Capabilities(required_inputs=("prompts",), controls=("labels", "prompts", "guidance", "steps"))
_SIZES = (256, 384, 512)
_GPU_SETTINGS = {"size": 512, "training": {"batch": 4}}
_TINY_SETTINGS = {
    "size": 32,
    "base": MINIATURE_BASE,
    "sampling_steps": 2,
    "training": {"steps": 4, "batch": 2, "learning_rate": 1e-3},
}
# The colonoscopy text-to-image study reports a single learning rate and step count for both kinds of fine-tuning.
_PAPER_SETTINGS = {
    "size": 512,
    "guidance": 7.5,
    "sampling_steps": 50,
    "training": {
        "steps": 1000,
        "batch": 4,
        "learning_rate": 1e-4,
        "timestep_distribution": "logit-normal",
        "prompt_dropout": 0,
        "gradient_checkpointing": True,
        "precision": "bfloat16",
        "optimiser": "adamw-8bit",
    },
}


def _list_base_weights(settings: StableDiffusionSettings) -> Iterator[PretrainedWeights]:
    if settings.base != MINIATURE_BASE:
        arguments = (settings.base, settings.inpainting, settings.variant)
        yield PretrainedWeights(settings.base, f"{_PACKAGE}.loading:load_pipeline", arguments)


SPECS = (
    GeneratorSpec(
        name="stable-diffusion",
        summary="Stable Diffusion with its whole U-Net fine-tuned; needs a GPU",
        description="The U-Net of a pretrained latent diffusion model (Stable Diffusion; Rombach et al., 2022) was "
        "fine-tuned on the training frames and their prompts.",
        citation="Rombach et al. (2022)",
        capabilities=_TEXT_TO_IMAGE,
        settings_class=StableDiffusionSettings,
        generator_class=f"{_PACKAGE}.finetuning:StableDiffusion",
        sizes=_SIZES,
        gpu_settings=_GPU_SETTINGS,
        paper_settings=_PAPER_SETTINGS,
        tiny_settings=_TINY_SETTINGS,
        pretrained_weights=_list_base_weights,
    ),
    GeneratorSpec(
        name="dreambooth-lora",
        summary="Stable Diffusion with a LoRA adapter; inpaints lesions with an inpainting checkpoint; needs a GPU",
        description="A pretrained latent diffusion model (Stable Diffusion; Rombach et al., 2022) was adapted by "
        "DreamBooth (Ruiz et al., 2023) with low-rank adapters (Hu et al., 2022) on its attention layers.",
        citation="Ruiz et al. (2023)",
        capabilities=_TEXT_TO_IMAGE,
        settings_class=DreamboothSettings,
        generator_class=f"{_PACKAGE}.dreambooth:DreamboothLora",
        sizes=_SIZES,
        default_settings={"training": {"learning_rate": 1e-4, "timestep_distribution": "logit-normal"}},
        gpu_settings=_GPU_SETTINGS,
        paper_settings={**_PAPER_SETTINGS, "rank": 4},
        tiny_settings={**_TINY_SETTINGS, "prior": {"image_count": 2}},
        pretrained_weights=_list_base_weights,
    ),
)
