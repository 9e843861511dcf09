"""Settings of the diffusion generators. This module does not import PyTorch."""

from typing import Annotated, Literal, Self

from pydantic import Field, NonNegativeFloat, NonNegativeInt, PositiveFloat, PositiveInt, model_validator

from endosynth.generators.spec import Capabilities, GeneratorSettings
from endosynth.schema import FrozenModel

FITTED_EMBEDDING = "fitted"  # a value of `embedding.model`: fit the embedding on the training images and prompts

type Fraction = Annotated[float, Field(ge=0, le=1)]
type ImageSize = Annotated[int, Field(ge=32, le=1024, multiple_of=32)]
type Width = Annotated[int, Field(gt=0, le=2048, multiple_of=16)]
type Widths = Annotated[tuple[Width, ...], Field(min_length=2, max_length=7)]


class EdmSettings(FrozenModel):
    """The constants of EDM (Karras et al., 2022, tables 1 and 5)."""

    sigma_min: PositiveFloat = Field(default=0.002, description="Lowest noise level when sampling.")
    sigma_max: PositiveFloat = Field(default=80, description="Highest noise level when sampling.")
    sigma_data: PositiveFloat = Field(default=0.5, description='Standard deviation of the data, for "edm" prediction.')
    rho: PositiveFloat = Field(default=7, description="Exponent of the sampling schedule.")
    p_mean: float = Field(default=-1.2, description="Mean of the log noise level in training.")
    p_std: PositiveFloat = Field(default=1.2, description="Standard deviation of the log noise level in training.")
    churn: NonNegativeFloat = Field(default=80, description="Sampler stochasticity (S_churn); 0 is deterministic.")
    churn_range: tuple[NonNegativeFloat, NonNegativeFloat] = Field(
        default=(0.05, 50), description="Noise levels between which churn applies (S_tmin, S_tmax)."
    )
    churn_noise: PositiveFloat = Field(default=1.003, description="Scale of the noise that churn adds (S_noise).")

    @model_validator(mode="after")
    def _validate_sigma_range(self) -> Self:
        if self.sigma_min >= self.sigma_max:
            raise ValueError("sigma_min must be below sigma_max")
        return self


class StageSettings(FrozenModel):
    """Training and sampling of one diffusion model."""

    steps: PositiveInt = Field(default=3000, description="Number of optimizer steps.")
    batch: PositiveInt = Field(default=16, description="Batch size, summed over all processes.")
    optimiser: Literal["muon", "adam"] = Field(default="muon", description="The optimizer.")
    learning_rate: PositiveFloat = Field(default=0.02, description="Peak learning rate.")
    condition_dropout: float = Field(
        default=0.0,
        ge=0,
        lt=1,
        description="Probability of dropping the condition; 0 disables classifier-free guidance.",
    )
    prediction: Literal["noise", "clean", "edm", "spectral"] = Field(
        default="spectral", description="Network target: the noise, the clean data, EDM's, or EDM's per frequency."
    )
    loss: Literal["l1", "l2"] = Field(default="l2", description="Norm of the denoising loss.")
    p2_gamma: NonNegativeFloat = Field(default=0.0, description="Exponent of P2 loss weighting; 0 disables it.")
    p2_k: PositiveFloat = Field(default=1.0, description="Offset of P2 loss weighting (Choi et al., 2022).")
    schedule: Literal["cosine", "edm"] = Field(
        default="cosine", description="Noise schedule: cosine with the DDPM sampler, or EDM's with its Heun sampler."
    )
    train_timesteps: int = Field(default=1000, ge=2, le=10_000, description="Timesteps of the cosine schedule.")
    edm: EdmSettings = Field(default=EdmSettings(), description='Constants of the "edm" schedule and prediction.')
    noise_scale: PositiveFloat = Field(
        default=1.0, description="Factor on every noise level, to suit the resolution (Hoogeboom et al., 2023)."
    )
    sampling_steps: int = Field(default=32, ge=2, description="Number of sampler steps.")
    sampler: Literal["schedule", "dpm-solver"] = Field(
        default="schedule",
        exclude_if=lambda value: value == "schedule",
        description="The schedule's own sampler, or stochastic DPM-Solver++(2M) on the noise levels of `edm`.",
    )
    checkpoint_tolerance: NonNegativeFloat = Field(
        default=0.0,
        exclude_if=lambda value: value == 0,
        description="The last checkpoint whose loss is within this fraction of the lowest loss is kept.",
    )
    autoguidance: NonNegativeFloat = Field(
        default=1.15, description='Guidance away from the linear denoiser of "spectral" prediction; 1 disables it.'
    )


class PixelStageSettings(StageSettings):
    """A diffusion model of pixels, with a U-Net."""

    widths: Widths = Field(default=(32, 48, 80), description="Channels of each U-Net level, in multiples of 16.")
    depth: PositiveInt = Field(default=1, description="Residual blocks per level, in the encoder and in the decoder.")
    attention_levels: NonNegativeInt = Field(default=1, description="Number of coarsest levels with self-attention.")
    patch_size: PositiveInt = Field(default=2, description="Pixel-unshuffle factor applied before the U-Net.")
    threshold_quantile: Fraction = Field(default=0.0, description="Quantile of dynamic thresholding; 0 clips to ±1.")
    flip_axis_count: int = Field(
        default=1, ge=0, le=3, description="How many training flips to use of: horizontal, vertical, transpose."
    )

    def validate_input_size(self, name: str, size: int) -> None:
        """Raise ValueError unless the U-Net can downsample an input of `size` px. `name` appears in the message."""
        total_stride = self.patch_size * 2 ** (len(self.widths) - 1)
        if size % total_stride:
            raise ValueError(
                f"with these widths and patch_size, {name} needs a multiple of {total_stride} px, not {size}"
            )


class UpsamplerSettings(PixelStageSettings):
    """A super-resolution model. Its input noise levels are times in the cosine schedule, from 0 to 1."""

    batch: PositiveInt = Field(default=8, description="Batch size, summed over all processes.")
    widths: Widths = Field(default=(48, 64), description="Channels of each U-Net level, in multiples of 16.")
    attention_levels: NonNegativeInt = Field(default=0, description="Number of coarsest levels with self-attention.")
    patch_size: PositiveInt = Field(default=4, description="Pixel-unshuffle factor applied before the U-Net.")
    noise_scale: PositiveFloat = Field(default=0.1, description="Factor on every diffusion noise level.")
    autoguidance: NonNegativeFloat = Field(
        default=1.0, description='Guidance away from the linear denoiser of "spectral" prediction; 1 disables it.'
    )
    sampling_steps: int = Field(default=12, ge=2, description="Number of sampler steps.")
    crop_size: PositiveInt = Field(default=64, description="Size in pixels of the random crops used in training.")
    max_noise_level: Fraction = Field(
        default=0.03, description="Highest noise level added to the low-resolution input in training."
    )
    sampling_noise_level: Fraction = Field(
        default=0.003, description="Noise level added to the low-resolution input when sampling."
    )

    @model_validator(mode="after")
    def _validate_noise_levels(self) -> Self:
        if self.sampling_noise_level > self.max_noise_level:
            raise ValueError("sampling_noise_level must not be above max_noise_level")
        return self


class PriorSettings(StageSettings):
    """The DALL-E 2 prior: a diffusion model of image embeddings, with a transformer."""

    batch: PositiveInt = Field(default=64, description="Batch size, summed over all processes.")
    optimiser: Literal["adam"] = Field(default="adam", description="The optimizer.")
    learning_rate: PositiveFloat = Field(default=0.002, description="Peak learning rate.")
    prediction: Literal["noise", "clean", "edm"] = Field(
        default="clean", description="Network target: the noise, the clean embedding, or EDM's."
    )
    width: Width = Field(default=64, description="Hidden dimension of the transformer, a multiple of 16.")
    depth: PositiveInt = Field(default=2, description="Number of transformer layers.")
    candidate_count: PositiveInt = Field(
        default=2, description="Embeddings sampled per image; the one most similar to the prompt is used."
    )


class EmbeddingSettings(FrozenModel):
    """The joint image-text embedding."""

    model: str = Field(
        default="laion/CLIP-ViT-B-32-laion2B-s34B-b79K",
        description='A CLIP model ID or directory, or "fitted" to fit an embedding on the training data.',
    )
    steps: PositiveInt = Field(default=300, description="Optimizer steps of a fitted embedding.")
    size: ImageSize = Field(default=64, description="Input size in pixels of a fitted embedding's image encoder.")
    width: PositiveInt = Field(default=32, description="Dimension of a fitted embedding.")


class DiffusionSettings(GeneratorSettings):
    """A generator with a single diffusion model of pixels."""

    size: ImageSize = Field(default=128, description="Image size in pixels, a multiple of 32.")
    base: PixelStageSettings = Field(default=PixelStageSettings(), description="The base diffusion model.")
    classes: bool = Field(
        default=True, description="Condition on class labels directly; if false, labels are added to the prompt."
    )
    guidance: NonNegativeFloat = Field(default=1.5, description="Classifier-free or CLIP guidance scale.")

    @property
    def base_resolution(self) -> int:
        """The size in pixels of the base model's output."""
        return self.size

    def adjust_capabilities(self, defaults: Capabilities) -> Capabilities:
        if self.classes or "prompts" in defaults.controls:
            return defaults
        controls = tuple(control for control in defaults.controls if control != "labels")
        return defaults.model_copy(update={"controls": controls})

    @model_validator(mode="after")
    def _validate_base_size(self) -> Self:
        self.base.validate_input_size("base", self.base_resolution)
        return self


class CascadedDiffusionSettings(DiffusionSettings):
    """A generator with a low-resolution base model and an upsampler."""

    size: ImageSize = Field(default=256, description="Image size in pixels, a multiple of 32.")
    base_size: NonNegativeInt = Field(
        default=0, description="The base model's size; 0 selects size / 4, but at least min(32, size / 2)."
    )
    upsampler: UpsamplerSettings = Field(default=UpsamplerSettings(), description="The super-resolution model.")

    @property
    def base_resolution(self) -> int:
        return self.base_size or max(self.size // 4, min(32, self.size // 2))

    @model_validator(mode="after")
    def _validate_upsampler_size(self) -> Self:
        if self.base_resolution >= self.size:
            raise ValueError("base_size must be below size")
        self.upsampler.validate_input_size("upsampler", self.size)
        self.upsampler.validate_input_size("upsampler.crop_size", min(self.size, self.upsampler.crop_size))
        return self


class ImagenSettings(CascadedDiffusionSettings):
    text_encoder: str = Field(default="google-t5/t5-small", description="A T5 model ID or directory.")


class ClipGuidedSettings(CascadedDiffusionSettings):
    embedding: EmbeddingSettings = Field(default=EmbeddingSettings(), description="The joint image-text embedding.")


class Dalle2Settings(CascadedDiffusionSettings):
    embedding: EmbeddingSettings = Field(default=EmbeddingSettings(), description="The joint image-text embedding.")
    prior: PriorSettings = Field(default=PriorSettings(), description="The diffusion prior over image embeddings.")
    embedding_noise: NonNegativeFloat = Field(
        default=0.0,
        exclude_if=lambda value: value == 0,
        description="Norm of the noise added to the decoder's unit image embedding, in training and in sampling.",
    )
