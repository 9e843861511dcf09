"""Static descriptions of generators. Neither this module nor any `specs.py` imports PyTorch."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from pkgutil import resolve_name
from typing import TYPE_CHECKING, Any, Literal, Self

from pydantic import Field, PositiveInt, model_validator

from endosynth.schema import FrozenModel

if TYPE_CHECKING:
    from endosynth.data.dataset import Dataset
    from endosynth.generators.base import Generator

MAX_SAMPLING_STEPS = 4000
MAX_BATCH_SIZE = 4096

# Upper bounds on the settings of any generator, by field name. They are far above every published configuration.
_SETTING_LIMITS = {"size": 4096, "steps": 10**8, "sampling_steps": MAX_SAMPLING_STEPS, "batch": 2**16}

RequiredInput = Literal["prompts", "masks", "two classes or centres"]
Control = Literal["labels", "prompts", "masks", "guidance", "steps"]
Origin = Literal["synthetic", "edited", "pseudosynthetic"]
GenerationMethod = Literal["sample", "inpaint", "transform"]  # the methods of `Generator` that produce images


class Capabilities(FrozenModel):
    """What a generator requires of the training data and what it can produce."""

    required_inputs: tuple[RequiredInput, ...] = ()
    controls: tuple[Control, ...] = ()  # the options of `generate` that it supports
    single_label: bool = False  # trains only on images with exactly one label
    generates_masks: bool = False  # provided that the training data has masks
    generates_boxes: bool = False  # provided that the training data has boxes and no masks
    methods: tuple[GenerationMethod, ...] = ("sample",)  # the first is the default
    origin: Origin = "synthetic"  # of images from the default method; inpainted images are always "edited"


class GeneratorSettings(FrozenModel):
    """Base class of a generator's settings.

    Each training stage is a field whose value is a `FrozenModel` with a `steps` field, which the planner sets from the
    time budget. No value may be None, because the settings are stored as TOML.
    """

    name: str
    size: PositiveInt  # of the long side of an image, in pixels
    start_from: str = ""  # the model to fine-tune: a directory or a key of `STARTERS`
    # The number of unlabeled frames that get a model-labeled mask, at most. The confident ones are trained on.
    max_unlabelled: int = Field(0, ge=0, exclude_if=lambda value: value == 0)
    # "sequential" samples each image's noise on the CPU. "counter" computes it on the device, which is faster on a GPU.
    noise: Literal["sequential", "counter"] = Field("sequential", exclude_if=lambda value: value == "sequential")
    # Each training batch is split into this many parts, whose gradients are accumulated, to save memory.
    micro_batches: int = Field(1, ge=1, le=1024, exclude_if=lambda value: value == 1)

    @model_validator(mode="after")
    def _check_limits(self) -> Self:
        _check_setting_limits(self.model_dump())
        return self

    def get_stage_steps(self) -> dict[str, int]:
        """Return the number of training steps by stage name."""
        return {
            name: value["steps"]
            for name, value in self.model_dump().items()
            if isinstance(value, dict) and "steps" in value
        }

    def get_finetuning_defaults(self) -> dict[str, Any]:
        """Return the default settings of a model fine-tuned from this one. Step counts are omitted, to be replanned."""
        values = self.model_dump(exclude={"start_from", "max_unlabelled"})
        for stage in self.get_stage_steps():
            del values[stage]["steps"]
        return values

    def adjust_capabilities(self, defaults: Capabilities) -> Capabilities:
        """Override this if a setting changes the spec's capabilities, as an inpainting checkpoint does."""
        return defaults

    def describe_options(self) -> str:
        """Override this to add a sentence to the spec's `description`, if a setting changes the method."""
        return ""

    def validate_dataset(self, train_dataset: "Dataset") -> None:
        """Override this to raise InputError, before training, if these settings cannot be used with the dataset."""


def _check_setting_limits(values: Mapping[str, Any], prefix: str = "") -> None:
    for key, value in values.items():
        if isinstance(value, Mapping):
            _check_setting_limits(value, f"{prefix}{key}.")
        elif key in _SETTING_LIMITS and isinstance(value, int) and value > _SETTING_LIMITS[key]:
            raise ValueError(f"{prefix}{key} is {value}, and must be at most {_SETTING_LIMITS[key]}.")


@dataclass(frozen=True)
class PretrainedWeights:
    """A pretrained model that a generator needs. `download` fetches it by calling `loader(*arguments)`."""

    name: str
    loader: str | Callable[..., object]  # a function, or "module:function" to defer its import
    arguments: tuple[object, ...] = ()

    @classmethod
    def from_timm(cls, model_name: str) -> Self:
        return cls(f"timm/{model_name}", "endosynth.pretrained.hub:load_timm_model", (model_name,))

    def load(self) -> object:
        loader = resolve_name(self.loader) if isinstance(self.loader, str) else self.loader
        return loader(*self.arguments)


@dataclass(frozen=True, kw_only=True)
class GeneratorSpec:
    """A registry entry. The `*_settings` mappings are partial settings, nested like `settings_class`."""

    name: str
    summary: str  # a few words, for `endosynth generators`
    description: str  # one or two sentences, for the methods section of the report
    citation: str  # for example "Karras et al. (2018)"
    settings_class: type[GeneratorSettings]
    generator_class: "str | type[Generator]"  # the class, or "module:Class" to defer its import
    capabilities: Capabilities = field(default_factory=Capabilities)
    # The planner picks the size nearest to that of the images, up to the default size. If empty, the default size.
    sizes: tuple[int, ...] = ()
    default_settings: Mapping[str, Any] = field(default_factory=dict)  # override the class's defaults; sized for a CPU
    # Each of the following three overrides `default_settings`.
    gpu_settings: Mapping[str, Any] = field(default_factory=dict)  # used when a GPU is available
    paper_settings: Mapping[str, Any] = field(default_factory=dict)  # the published settings, if any
    tiny_settings: Mapping[str, Any] = field(default_factory=dict)  # a few steps, for a smoke test
    # A fixed list, or a function of the settings.
    pretrained_weights: Sequence[PretrainedWeights] | Callable[[Any], Iterable[PretrainedWeights]] = ()

    @property
    def presets(self) -> dict[str, Mapping[str, Any]]:
        """The settings that can be selected by name, as in `--generator imagen:paper`."""
        if self.paper_settings:
            return {"paper": self.paper_settings, "tiny": self.tiny_settings}
        return {"tiny": self.tiny_settings}
