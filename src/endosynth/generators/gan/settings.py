"""Settings of the GAN generators. This module does not import PyTorch."""

from typing import TYPE_CHECKING, Annotated, Literal

from pydantic import Field, NonNegativeFloat, PositiveFloat, PositiveInt, field_validator

from endosynth.errors import InputError
from endosynth.generators.spec import Capabilities, GeneratorSettings
from endosynth.schema import FrozenModel

if TYPE_CHECKING:
    from endosynth.data.dataset import Dataset

type FractionBelowOne = Annotated[float, Field(ge=0, lt=1)]
type Normalization = Literal["batch", "instance", "spectral"]


class GanTrainingSettings(FrozenModel):
    steps: PositiveInt = Field(default=2000, description="Training steps; each updates the critic and the generator.")
    batch: PositiveInt = Field(default=8, description="Batch size, summed over all processes.")
    learning_rate: PositiveFloat = Field(default=2e-4, description="The generator's learning rate.")
    critic_learning_rate: PositiveFloat = Field(default=2e-4, description="The critic's learning rate.")
    betas: tuple[FractionBelowOne, FractionBelowOne] = Field(default=(0.5, 0.999), description="Adam's betas.")
    objective: Literal["minimax", "least-squares", "wasserstein"] = Field(
        default="minimax", description="The GAN loss: non-saturating, LSGAN or WGAN-GP."
    )
    decay_fraction: FractionBelowOne = Field(
        default=0.5, description="Final fraction of the steps, over which the learning rates decay linearly."
    )
    ema_span: FractionBelowOne = Field(
        default=0.05, description="Span of the generator's EMA, as a fraction of the steps so far; 0 disables it."
    )
    horizontal_flip: bool = Field(default=True, description="Flip real images horizontally with probability 0.5.")
    max_shift: float = Field(
        default=0, ge=0, le=0.5, description="Largest random shift of the critic's inputs, as a fraction of the size."
    )


class LatentGanSettings(GeneratorSettings):
    """A GAN that generates images from latent vectors."""

    feature_critic_weight: NonNegativeFloat = Field(
        default=0.0,
        exclude_if=lambda value: value == 0,
        description="Gradient norm of a second critic, on frozen DINO features, relative to the first; 0 disables it.",
    )

    def describe_options(self) -> str:
        if not self.feature_critic_weight:
            return ""
        return "A second critic scored frozen DINO features (Sauer et al., 2021)."


class PgganSettings(LatentGanSettings):
    size: PositiveInt = Field(default=64, description="Image size in pixels: a power of two from 8 to 1024.")
    latent_dim: PositiveInt = Field(default=64, description="Dimension of the latent vector.")
    whiten_colors: bool = Field(default=True, description="Train in the whitened color space of the training images.")
    width: PositiveInt = Field(default=8, description="Channels at full size; they double at each coarser level.")
    max_width: PositiveInt = Field(default=64, description="Upper limit on the channels of a level.")
    phase_length_decay: float = Field(
        default=1.4,
        ge=0.25,
        le=4,
        description="Each level trains on the previous level's image count divided by this.",
    )
    batch_halvings: int = Field(
        default=0,
        ge=0,
        le=8,
        description="Times that the batch size halves from 4 px to `training.batch` at full size.",
    )
    training: GanTrainingSettings = Field(default=GanTrainingSettings(), description="Optimization settings.")

    @field_validator("size")
    @classmethod
    def _validate_size(cls, size: int) -> int:
        if size not in [2**exponent for exponent in range(3, 11)]:
            raise ValueError("must be a power of two from 8 to 1024")
        return size


class DcganSettings(LatentGanSettings):
    size: int = Field(default=64, ge=16, le=1024, description="Image size in pixels: 4 to 7 times a power of two.")
    latent_dim: PositiveInt = Field(default=100, description="Dimension of the latent vector.")
    whiten_colors: bool = Field(default=True, description="Train in the whitened color space of the training images.")
    width: PositiveInt = Field(default=16, description="Generator channels at half size; doubled per coarser level.")
    max_width: PositiveInt = Field(default=512, description="Upper limit on the channels of a level.")
    transposed_convolutions: bool = Field(
        default=False, description="Upsample with transposed convolutions instead of bilinear interpolation."
    )
    critic_width: PositiveInt = Field(default=16, description="Channels of the critic's first layer.")
    critic_norm: Normalization = Field(default="spectral", description="Normalization in the critic.")
    training: GanTrainingSettings = Field(default=GanTrainingSettings(), description="Optimization settings.")

    @field_validator("size")
    @classmethod
    def _validate_size(cls, size: int) -> int:
        if size % 2 ** count_doublings(size):
            raise ValueError("must be 4, 5, 6 or 7 times a power of two, such as 64, 96, 128 or 224")
        return size


class CycleganSettings(GeneratorSettings):
    size: int = Field(default=128, ge=32, le=1024, multiple_of=4, description="Image size in pixels.")
    column: str = Field(default="label", description="The metadata column whose values define the two domains.")
    between: tuple[()] | tuple[str, str] = Field(
        default=(), description="The two values of `column` to translate between; required if it has more than two."
    )
    carry_masks: bool = Field(default=True, description="Copy each source image's mask to its translation.")
    width: PositiveInt = Field(default=16, description="Channels of the translator's first layer.")
    residual_blocks: PositiveInt = Field(default=2, description="Number of residual blocks in the translator.")
    predict_residual: bool = Field(default=True, description="Predict a change to the input instead of a new image.")
    critic_width: PositiveInt = Field(default=16, description="Channels of the critic's first layer.")
    critic_norm: Normalization = Field(default="spectral", description="Normalization in the critic.")
    cycle_weight: NonNegativeFloat = Field(default=10, description="Weight of the cycle-consistency loss.")
    identity_weight: NonNegativeFloat = Field(default=0, description="Weight of the identity loss; 0 disables it.")
    image_pool_size: int = Field(
        default=50, ge=0, le=1000, description="Number of earlier translations kept for replay to each critic."
    )
    training: GanTrainingSettings = Field(default=GanTrainingSettings(), description="Optimization settings.")

    def adjust_capabilities(self, defaults: Capabilities) -> Capabilities:
        return defaults.model_copy(update={"generates_masks": self.carry_masks})

    def validate_dataset(self, train_dataset: "Dataset") -> None:
        domains = self.find_domains(train_dataset)
        if self.column != "label" or not self.carry_masks or not train_dataset.info.mask_classes:
            return
        foreground_ids = range(1, len(train_dataset.info.mask_classes))
        for name, indices in domains.items():
            masks = map(train_dataset.read_mask, indices)
            if not any(class_id in mask for mask in masks for class_id in foreground_ids):
                raise InputError(
                    f"The masks of {name!r} in {train_dataset.root} are all empty, so a mask copied to or from that "
                    "class would be wrong. Set generator.carry_masks = false, or translate between two centers."
                )

    def find_domains(self, dataset: "Dataset") -> dict[str, list[int]]:
        """Return the row indices of each of the two domains, sorted by name. Images in both domains are excluded."""
        if self.column not in dataset.table:
            raise InputError(
                f'{dataset.root} has no column {self.column!r}. Set generator.column to "label" or "centre".'
            )
        values_by_row = dataset.get_values(self.column)
        available_names = sorted({value for values in values_by_row for value in values})
        names = set(self.between or available_names)
        domains = {
            name: [index for index, values in enumerate(values_by_row) if names.intersection(values) == {name}]
            for name in sorted(names)
        }
        if len(domains) != 2 or not all(domains.values()):
            raise InputError(
                f"cyclegan translates between two values of the column {self.column!r}, but the training frames of "
                f"{dataset.root} have: {', '.join(available_names[:12]) or 'none'}. Name two in generator.between, "
                'or set generator.column to another column, such as "centre".'
            )
        return domains


def count_doublings(size: int) -> int:
    """Return how many times an initial feature map of 4 to 7 px is doubled to reach `size`."""
    return size.bit_length() - 3
