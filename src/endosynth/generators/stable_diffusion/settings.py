"""Settings for fine-tuning and sampling a Stable Diffusion checkpoint. This module does not import PyTorch."""

from importlib.util import find_spec
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal

from pydantic import Field, NonNegativeFloat, PositiveFloat, PositiveInt, model_validator

from endosynth.errors import InputError
from endosynth.generators.spec import Capabilities, GeneratorSettings
from endosynth.schema import FrozenModel

if TYPE_CHECKING:
    from endosynth.data.dataset import Dataset

MINIATURE_BASE = "untrained-miniature"  # a value of `base`: a small, randomly initialized model that needs no download
MAX_SAMPLING_STEPS = 999  # limited by the number of timesteps that a checkpoint was trained with

type TimestepDistribution = Literal["uniform", "logit-normal"]

_INPAINTING_CAPABILITIES = Capabilities(
    required_inputs=("masks",),
    controls=("labels", "guidance", "steps"),
    generates_masks=True,
    methods=("inpaint",),
    origin="edited",
)


class FinetuningSettings(FrozenModel):
    steps: PositiveInt = Field(default=1000, description="Number of optimizer steps.")
    batch: PositiveInt = Field(default=1, description="Batch size, summed over all processes.")
    learning_rate: PositiveFloat = Field(default=1e-5, description="Peak learning rate.")
    timestep_distribution: TimestepDistribution = Field(
        default="uniform", description="Distribution of the training timesteps."
    )
    prompt_dropout: float = Field(
        default=0.1, ge=0, lt=1, description="Probability of training on an empty prompt, for classifier-free guidance."
    )
    gradient_checkpointing: bool = Field(default=True, description="Recompute U-Net activations to save memory.")
    precision: Literal["auto", "bfloat16", "float32"] = Field(
        default="auto", description='Training precision; "auto" uses bfloat16 if the hardware supports it.'
    )
    optimiser: Literal["adamw", "adamw-8bit"] = Field(
        default="adamw", description='The optimizer; "adamw-8bit" requires bitsandbytes.'
    )


class PriorPreservationSettings(FrozenModel):
    """Prior preservation (Ruiz et al., 2023): also train on class images sampled from the base checkpoint."""

    prompt: str = Field(default="endoscopic image", description="The class prompt.")
    image_count: int = Field(default=100, ge=1, le=10_000, description="Number of class images to sample.")
    weight: NonNegativeFloat = Field(default=1.0, description="Weight of the prior-preservation loss; 0 disables it.")


class StableDiffusionSettings(GeneratorSettings):
    size: int = Field(default=256, ge=16, le=1024, multiple_of=8, description="Image size in pixels.")
    base: str = Field(
        default="stable-diffusion-v1-5/stable-diffusion-v1-5",
        min_length=1,
        description="The checkpoint to fine-tune: a Hugging Face model ID or a directory.",
    )
    variant: Literal["", "fp16"] = Field(
        default="", description='Set to "fp16" if `base` has safetensors files only in half precision.'
    )
    inpainting: bool = Field(
        default=False,
        description='Whether `base` is an inpainting checkpoint. Defaults to true if its name contains "inpaint".',
    )
    subject: str = Field(default="endoscopic image", description="Text prepended to every prompt.")
    guidance: NonNegativeFloat = Field(default=5.0, description="Classifier-free guidance scale.")
    sampling_steps: int = Field(default=20, ge=1, le=MAX_SAMPLING_STEPS, description="Number of DPM-Solver++ steps.")
    training: FinetuningSettings = Field(default=FinetuningSettings(), description="Optimization settings.")

    @model_validator(mode="before")
    @classmethod
    def _infer_inpainting(cls, values: Any) -> Any:
        if not isinstance(values, dict):
            return values
        base_name = Path(str(values.get("base", ""))).name
        return {"inpainting": "inpaint" in base_name.lower(), **values}

    def adjust_capabilities(self, defaults: Capabilities) -> Capabilities:
        return _INPAINTING_CAPABILITIES if self.inpainting else defaults

    def validate_dataset(self, train_dataset: "Dataset") -> None:
        if self.training.optimiser == "adamw-8bit" and find_spec("bitsandbytes") is None:
            raise InputError(
                "8-bit Adam requires bitsandbytes. Run `pip install bitsandbytes`, "
                'or set generator.training.optimiser = "adamw".'
            )


class DreamboothSettings(StableDiffusionSettings):
    subject: str = Field(
        default="sks endoscopic image", description="Text prepended to every prompt: a rare token and the class noun."
    )
    rank: int = Field(default=8, ge=1, le=256, description="Rank of the LoRA adapters.")
    prior: PriorPreservationSettings = Field(
        default=PriorPreservationSettings(), description="Prior-preservation settings."
    )
