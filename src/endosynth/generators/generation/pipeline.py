"""`load_generator`: generating images in memory."""

__lazy_modules__ = ["huggingface_hub"]

import re
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import batched
from pathlib import Path
from typing import Any

import huggingface_hub
import torch

from endosynth.arguments import check_arguments
from endosynth.device_selection import use_device
from endosynth.errors import InputError
from endosynth.generators.conditioning.mask_files import MaskInput
from endosynth.generators.generation.request import (
    BALANCED_MIX,
    GenerationRequest,
    resolve_batch_size,
)
from endosynth.generators.generation.sampler import GeneratedSample, ImageSampler
from endosynth.generators.saved_model import CARD_FILE, load_model, log_credits
from endosynth.generators.starters import find_starter
from endosynth.io.annotations import LabeledBox
from endosynth.pretrained.hub import guard_model_loading

_HUB_ID = re.compile(r"(?P<repository>\w[\w.-]*/\w[\w.-]*)(@(?P<revision>.+))?")


@dataclass(frozen=True)
class Samples:
    """Generated images and their annotations, on the CPU."""

    images: torch.Tensor  # uint8 (n, 3, size, size)
    masks: torch.Tensor | None  # uint8 (n, size, size) of indices into `mask_classes`; None if the model has no masks
    labels: list[list[str]]  # the class names of each image
    boxes: list[list[LabeledBox]] | None  # in fractions of the image; None if the model has neither masks nor boxes
    prompts: list[str]  # "" for no prompt

    def __len__(self) -> int:
        return len(self.images)


class ImageGenerator:
    """A trained model that generates images in memory. It is pickled as a reference to the model's files."""

    def __init__(self, source: str | Path | None, device: str | None = None) -> None:
        self.source = source
        self.device = device
        with use_device(device):
            self.model = load_model(source)

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self.source, self.device)

    @property
    def size(self) -> int:
        """The long side of the images that the model was trained on, in pixels."""
        return self.model.card.settings.size

    @property
    def classes(self) -> tuple[str, ...]:
        return self.model.classes

    @property
    def mask_classes(self) -> tuple[str, ...]:
        """The class names by mask value, background first. Empty if the model generates no masks."""
        return self.model.card.conditioning.mask_classes

    @property
    def box_classes(self) -> tuple[str, ...]:
        return self.model.card.conditioning.label_map_classes[1:]

    @check_arguments
    def sample(
        self,
        n: int = 1,
        *,
        label: str | None = None,
        prompt: str | Sequence[str] | None = None,
        masks: MaskInput | None = None,
        mix: str = BALANCED_MIX,
        lesion_area: str | Sequence[float] | None = None,
        size: int | None = None,
        guidance: float | None = None,
        steps: int | None = None,
        batch: int | None = None,
        seed: int = 0,
    ) -> Samples:
        """Return the images that `generate` writes with the same arguments, as squares.

        Args:
            n: The number of images.
            label: The class of every image.
            prompt: A text prompt, or a list of them, used in rotation.
            masks: Masks to condition on, used in rotation: an array or tensor (h, w) or (count, h, w) of class indices,
                a mask file, or a directory of them.
            mix: The class proportions: "balanced", "real", or weights such as "polyp=3,healthy=1".
            lesion_area: The minimum and maximum area of each mask, as fractions of the field of view.
            size: Each image is resized to fit a square of this size, and padded with black.
                By default the model's size.
            guidance: The guidance scale. By default the model's setting.
            steps: The number of sampler steps. By default the model's setting.
            batch: The number of images generated at once, by default chosen for the device. It affects only rounding.
            seed: The random seed.
        """
        with use_device(self.device):
            batch_size = resolve_batch_size(batch, self.size)
        options = {
            "count": n,
            "label": label,
            "mix": mix,
            "lesion_area": lesion_area,
            "size": size,
            "guidance": guidance,
            "steps": steps,
            "seed": seed,
        }
        sampler = self.create_sampler(options, prompt=prompt, masks=masks)
        size = sampler.request.size or self.size
        samples = Samples(
            images=torch.empty(n, 3, size, size, dtype=torch.uint8),
            masks=torch.empty(n, size, size, dtype=torch.uint8) if self.mask_classes else None,
            labels=[],
            boxes=[] if self.box_classes else None,
            prompts=[],
        )
        for indices in batched(range(n), batch_size):
            for index, sample in zip(indices, self.sample_indices(sampler, indices), strict=True):
                samples.images[index] = torch.from_numpy(sample.image).permute(2, 0, 1)
                samples.labels.append(list(sample.labels))
                samples.prompts.append(sample.prompt)
                if samples.masks is not None:
                    samples.masks[index] = torch.from_numpy(sample.mask)
                if samples.boxes is not None:
                    samples.boxes.append(sample.boxes or [])
        return samples

    def create_sampler(
        self, options: dict[str, Any], *, prompt: str | Sequence[str] | None, masks: MaskInput | None
    ) -> ImageSampler:
        """Validate `options`, the fields of a `GenerationRequest`, and return a sampler of square images."""
        size = self.size if options["size"] is None else options["size"]
        request = GenerationRequest.validate_input(options | {"size": size}, "The request")
        prompts = [prompt] if isinstance(prompt, str) else prompt
        with use_device(self.device):
            return ImageSampler.create(self.model, request, prompts=prompts, masks=masks)

    def sample_indices(self, sampler: ImageSampler, indices: Sequence[int]) -> list[GeneratedSample]:
        """Generate the images at `indices` as one batch."""
        with use_device(self.device):
            samples = sampler.generate_batch(list(dict.fromkeys(indices)))
        return [samples[index] for index in indices]


@check_arguments
def load_generator(model: str | Path | None = None, *, device: str | torch.device | None = None) -> ImageGenerator:
    """Load a trained model, to generate images in memory.

    Args:
        model: A bundled model's name, a model or run directory, the result of `train` or `run`, or a Hugging Face Hub
            ID, "owner/name" or "owner/name@revision". The default is "starter", which generates polyps with masks.
        device: A PyTorch device, such as "cpu" or "cuda:1". By default a GPU if there is one.
    """
    if not isinstance(device, str | torch.device | None):
        raise InputError("The argument `device` must be a string or a torch.device.")
    source = None if model is None else _resolve_source(model)
    device_name = None if device is None else str(device)
    generator = ImageGenerator(source, device_name)
    log_credits(generator.model.card)
    return generator


def _resolve_source(model: str | Path) -> str | Path:
    """Return a bundled model's name, or an absolute path, which stays valid if the working directory changes."""
    if find_starter(model):
        return model
    hub_id = _HUB_ID.fullmatch(model) if isinstance(model, str) else None
    # A mistyped path inside an existing directory is not sent to the Hub.
    if hub_id and not Path(Path(model).parts[0]).exists():
        return _download_model(hub_id["repository"], hub_id["revision"])
    return Path(model).absolute()


def _download_model(repository: str, revision: str | None) -> Path:
    with guard_model_loading(repository):
        # The card comes first, so that a repository of another kind fails before its weights are downloaded.
        huggingface_hub.hf_hub_download(repository, CARD_FILE, revision=revision)
        return Path(huggingface_hub.snapshot_download(repository, revision=revision))
