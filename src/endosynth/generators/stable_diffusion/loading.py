"""Loading a Stable Diffusion 1 or 2 checkpoint as a diffusers pipeline."""

import string
from typing import Any

from diffusers import (
    AutoencoderKL,
    DDPMScheduler,
    DPMSolverMultistepScheduler,
    StableDiffusionInpaintPipeline,
    StableDiffusionPipeline,
    UNet2DConditionModel,
)
from diffusers.utils import logging as diffusers_logging
from transformers import CLIPTextConfig, CLIPTextModel, CLIPTokenizer
from transformers.utils import logging as transformers_logging

from endosynth.errors import InputError
from endosynth.generators.stable_diffusion.settings import MINIATURE_BASE
from endosynth.pretrained.hub import guard_model_loading
from endosynth.training.device import get_device
from endosynth.training.rng import seed_global_rng

# The safety checker misclassifies mucosa as skin and replaces the image with a black one.
_NO_SAFETY_CHECKER = {"safety_checker": None, "feature_extractor": None, "requires_safety_checker": False}


def load_pipeline(base: str, inpainting: bool, variant: str = "") -> Any:
    """Return the frozen float32 pipeline of `base` on the device. Only safetensors files are loaded."""
    diffusers_logging.disable_progress_bar()
    transformers_logging.disable_progress_bar()
    pipeline_class = StableDiffusionInpaintPipeline if inpainting else StableDiffusionPipeline
    if base == MINIATURE_BASE:
        pipeline = pipeline_class(**create_miniature_components(inpainting), **_NO_SAFETY_CHECKER)
    else:
        with guard_model_loading(base):
            pipeline = pipeline_class.from_pretrained(
                base, use_safetensors=True, variant=variant or None, **_NO_SAFETY_CHECKER
            )
    _validate_pipeline(pipeline, base, inpainting)
    pipeline.scheduler = DPMSolverMultistepScheduler.from_config(pipeline.scheduler.config)
    pipeline.set_progress_bar_config(disable=True)
    for component in (pipeline.unet, pipeline.vae, pipeline.text_encoder):
        component.float().eval().requires_grad_(False)
    return pipeline.to(get_device().torch_device)


def _validate_pipeline(pipeline: Any, base: str, inpainting: bool) -> None:
    unet_config = pipeline.unet.config
    prediction_type = pipeline.scheduler.config.prediction_type
    if unet_config.addition_embed_type or prediction_type not in ("epsilon", "v_prediction"):
        raise InputError(f"{base} is not a Stable Diffusion 1 or 2 checkpoint. Set generator.base to one that is.")
    # An inpainting U-Net takes the noisy latents, the mask and the latents of the masked image.
    is_inpainting_checkpoint = unet_config.in_channels == 2 * unet_config.out_channels + 1
    if inpainting and not is_inpainting_checkpoint:
        raise InputError(
            f"{base} is not an inpainting checkpoint. Set generator.inpainting = false, or change generator.base."
        )
    if is_inpainting_checkpoint and not inpainting:
        raise InputError(
            f"{base} is an inpainting checkpoint. Set generator.inpainting = true, or change generator.base."
        )


def create_miniature_components(inpainting: bool) -> dict[str, Any]:
    """Return randomly initialized pipeline components that are small enough for a smoke test of a whole study."""
    characters = [*string.ascii_lowercase, *string.digits, ","]
    word_endings = [f"{character}</w>" for character in characters]
    tokens = ["<|startoftext|>", "<|unknown|>", *characters, *word_endings, "<|endoftext|>"]
    vocabulary = {token: token_id for token_id, token in enumerate(tokens)}
    text_config = CLIPTextConfig(
        vocab_size=len(tokens),
        bos_token_id=0,
        eos_token_id=len(tokens) - 1,
        hidden_size=32,
        intermediate_size=32,
        num_hidden_layers=1,
        num_attention_heads=2,
        max_position_embeddings=48,
    )
    with seed_global_rng(MINIATURE_BASE):
        return {
            "tokenizer": CLIPTokenizer(vocabulary, [], unk_token="<|unknown|>", model_max_length=48),
            "text_encoder": CLIPTextModel(text_config),
            "vae": AutoencoderKL(
                down_block_types=("DownEncoderBlock2D",) * 3,
                up_block_types=("UpDecoderBlock2D",) * 3,
                block_out_channels=(8, 8, 8),
                norm_num_groups=1,
                mid_block_add_attention=False,
                scaling_factor=1.0,
            ),
            "unet": UNet2DConditionModel(
                sample_size=64,
                in_channels=9 if inpainting else 4,  # inpainting adds the mask (1) and the masked latents (4)
                down_block_types=("CrossAttnDownBlock2D",),
                up_block_types=("UpBlock2D",),
                mid_block_type=None,
                block_out_channels=(32,),
                layers_per_block=1,
                norm_num_groups=1,
                cross_attention_dim=32,
                attention_head_dim=2,
            ),
            "scheduler": DDPMScheduler(
                beta_start=0.00085, beta_end=0.012, beta_schedule="scaled_linear", clip_sample=False, steps_offset=1
            ),
        }
