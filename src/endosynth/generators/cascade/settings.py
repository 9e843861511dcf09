"""The settings and constants of `cascade`."""

from typing import Annotated, Any, Literal

from pydantic import Field, PositiveFloat, PositiveInt, field_validator

from endosynth.generators.spec import MAX_SAMPLING_STEPS, GeneratorSettings
from endosynth.schema import FrozenModel

SCENE_DOWNSCALE = 8  # image pixels per scene pixel, along each axis
APPEARANCE_WIDTH = 16  # the length of an appearance code
FINETUNING_LEARNING_RATE_SCALE = 0.4

# The frozen timm models that the renderer is trained against.
CNN_FEATURE_NETWORK = "efficientnet_b0.ra_in1k"
VIT_FEATURE_NETWORK = "vit_small_patch16_224.dino"  # DINO (Caron et al., 2021), not the audit's DINOv2
FEATURE_NETWORKS = (CNN_FEATURE_NETWORK, VIT_FEATURE_NETWORK)

# The channel counts of the three U-Net levels.
Widths = Annotated[tuple[Annotated[int, Field(gt=0, multiple_of=16)], ...], Field(min_length=3, max_length=3)]

# "small" uses the first half of DINO's blocks, and "deep" all of them. "large" also has larger crops, for a GPU.
DiscriminatorSize = Literal["small", "deep", "large"]


class SceneSettings(FrozenModel):
    steps: PositiveInt = 3000
    batch: PositiveInt = 16
    widths: Widths = (32, 64, 128)
    learning_rate: PositiveFloat = 0.02
    sampling_steps: Annotated[int, Field(ge=2)] = 4
    # The lowest and highest noise level of the sampler. The renderer replaces the detail that lower levels would add.
    sigma_range: tuple[PositiveFloat, PositiveFloat] = (0.26, 8.0)
    churn: Annotated[float, Field(ge=0, le=1)] = 0.0  # the sampler's stochasticity: 0 is the ODE, and 1 the SDE
    guidance: Annotated[float, Field(ge=0)] = 3.0  # the autoguidance scale; 1 disables it
    inpainting_steps: Annotated[int, Field(ge=2, le=MAX_SAMPLING_STEPS)] = 12

    @field_validator("sigma_range")
    @classmethod
    def _check_order(cls, sigma_range: tuple[float, float]) -> tuple[float, float]:
        if sigma_range[0] >= sigma_range[1]:
            raise ValueError("the lowest noise level must come first")
        return sigma_range


class RendererSettings(FrozenModel):
    steps: PositiveInt = 3000
    batch: PositiveInt = 4
    widths: Widths = (48, 80, 128)
    learning_rate: PositiveFloat = 0.008
    restoring_weight: Annotated[float, Field(ge=0)] = 1.0  # the weight of the reconstruction loss
    discriminator: DiscriminatorSize = "small"
    # The noise added to the scene when sampling, as a fraction of the maximum used in training.
    scene_noise: Annotated[float, Field(ge=0, le=1)] = 0.25


class CascadeSettings(GeneratorSettings):
    name: str = "cascade"
    size: Annotated[int, Field(ge=64, le=1024, multiple_of=4 * SCENE_DOWNSCALE)] = 256
    # The extra weight of masked or boxed regions in both stages' losses; 0 weights all pixels alike.
    lesion_weight: Annotated[float, Field(ge=0, le=100)] = 1.0
    scene: SceneSettings = SceneSettings()
    renderer: RendererSettings = RendererSettings()

    def get_finetuning_defaults(self) -> dict[str, Any]:
        """Omit `lesion_weight`, which is 0 in every model of format version 1, and the size of the discriminator.

        A learning rate above the default is not inherited either, because it suits only long schedules.
        """
        defaults = super().get_finetuning_defaults()
        del defaults["lesion_weight"]
        del defaults["renderer"]["discriminator"]
        for stage, stage_settings in (("scene", SceneSettings()), ("renderer", RendererSettings())):
            defaults[stage]["learning_rate"] = min(defaults[stage]["learning_rate"], stage_settings.learning_rate)
        return defaults
