"""A trained generator on disk (`model.json` and `weights.safetensors`), and initialization from one (`--from`)."""

import logging
from collections.abc import Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Self

import pandas as pd
import torch

from endosynth.data.dataset import Dataset, is_dataset
from endosynth.data.provenance import Lineage, list_credits
from endosynth.errors import InputError
from endosynth.generators.base import Generator
from endosynth.generators.conditioning.bank import ConditionBank
from endosynth.generators.conditioning.spec import ConditioningSpec
from endosynth.generators.registry import (
    AnyGeneratorSettings,
    build_generator,
    get_capabilities,
    get_generation_method,
)
from endosynth.generators.spec import Capabilities, GenerationMethod, GeneratorSettings
from endosynth.generators.starters import DEFAULT_STARTER, STARTERS, Starter, find_starter
from endosynth.io.atomic import hash_bytes
from endosynth.io.records import FORMAT_VERSION, read_record, write_record
from endosynth.io.run_directory import RunDirectory
from endosynth.io.tensors import add_prefix, load_tensors, save_tensors, select_prefix
from endosynth.migration.generators import migrate_model_card
from endosynth.schema import FrozenModel
from endosynth.training.checkpoints import History

logger = logging.getLogger(__name__)

CARD_FILE = "model.json"
WEIGHTS_FILE = "weights.safetensors"

_GENERATOR_PREFIX = "generator"
_CONDITION_BANK_PREFIX = "condition_bank"


class ModelCard(FrozenModel):
    """The content of `model.json`. In a bundled model, `data_directory`, `file_names` and `trained_on` are empty."""

    format_version: int = FORMAT_VERSION
    settings: AnyGeneratorSettings
    conditioning: ConditioningSpec
    seed: int
    phantom: bool
    grayscale: bool = False  # all training images were grayscale, so generated images are converted to grayscale
    history: dict[str, History]
    data_directory: str = "../data"  # of the training dataset, relative to the model directory
    # The next four fields have one entry for each training image.
    file_names: tuple[str, ...] = ()
    trained_on: tuple[str, ...]  # fingerprints
    labels: list[list[str]]
    prompts: list[list[str]]
    cutout_indices: tuple[int, ...] = ()  # of the training images that are cutouts of another one
    parent: str = ""  # the digest of the model that this one was fine-tuned from
    lineage: Lineage = ()  # the training data of each ancestor, then that of this model

    @classmethod
    def migrate_v1(cls, content: dict[str, Any]) -> dict[str, Any]:
        return migrate_model_card(content)

    def compute_digest(self, model_directory: Path) -> str:
        """Hash the weights file and the history, which covers weights that a generator stores in other files."""
        history = self.model_dump_json(include={"history"}).encode()
        return hash_bytes((model_directory / WEIGHTS_FILE).read_bytes() + history)

    def open_training_images(self, root: Path) -> Dataset:
        """Return the training images from the prepared dataset at `root`. A model stores no real pixels."""
        if not self.file_names or not is_dataset(root):
            raise self._create_missing_images_error(root)
        return self.select_training_images(Dataset.open(root))

    def select_training_images(self, dataset: Dataset) -> Dataset:
        """Return the training images from `dataset`, after checking their fingerprints."""
        indices = pd.Index(dataset.table["file_name"]).get_indexer(pd.Index(self.file_names))
        if self.file_names and (indices >= 0).all():
            training_images = dataset.select(indices)
            if tuple(training_images.get_fingerprints()) == self.trained_on:
                return training_images
        raise self._create_missing_images_error(dataset.root)

    def _create_missing_images_error(self, root: Path) -> InputError:
        return InputError(
            f"The generator {self.settings.name} needs its training images, but they are missing from {root} or have "
            "changed. Pass the prepared dataset that the model was trained on as --data."
        )


@dataclass(frozen=True)
class Model:
    """A trained generator with everything that is needed to generate a dataset from it."""

    card: ModelCard
    generator: Generator
    condition_bank: ConditionBank
    directory: Path  # where it was loaded from, or will be saved
    fixed_label: str | None = None  # set by `restrict_to_label`

    @property
    def capabilities(self) -> Capabilities:
        return get_capabilities(self.card.settings)

    def get_generation_method(self, mode: str) -> GenerationMethod:
        return get_generation_method(self.card.settings, mode)

    @property
    def classes(self) -> tuple[str, ...]:
        """The classes of the datasets that this model generates."""
        return () if self.fixed_label else self.card.conditioning.classes

    def restrict_to_label(self, label: str) -> Self:
        """Return a model that samples conditions only from the training images whose only label is `label`.

        Its images carry no label, so they can be added to data with any class names.
        """
        indices = [index for index, labels in enumerate(self.condition_bank.labels) if labels == [label]]
        if not indices:
            raise ValueError(f"No training image of {self.directory} has the label {label!r} alone.")
        return replace(self, condition_bank=self.condition_bank.select(indices), fixed_label=label)

    def save(self, *, float16: bool = False) -> Self:
        """Write the model to its directory and return it. The card is written last and marks it as complete.

        With `float16`, trained parameters are stored in half precision. Buffers, such as variances, keep their range.
        """
        weights = self.generator.export_weights(self.directory)
        if float16:
            parameter_names = dict(self.generator.named_parameters()).keys()
            weights |= {name: weights[name].half() for name in weights.keys() & parameter_names}
        tensors = add_prefix(_GENERATOR_PREFIX, weights)
        tensors |= add_prefix(_CONDITION_BANK_PREFIX, self.condition_bank.export_tensors())
        save_tensors(self.directory / WEIGHTS_FILE, tensors)
        write_record(self.directory / CARD_FILE, self.card)
        return self

    @classmethod
    def load(cls, directory: Path) -> Self:
        """Load a model onto the device, in evaluation mode. Weights stored as float16 are converted to float32."""
        card = read_record(directory / CARD_FILE, ModelCard)
        tensors = {
            name: tensor.float() if tensor.dtype == torch.float16 else tensor
            for name, tensor in load_tensors(directory / WEIGHTS_FILE).items()
        }
        generator = build_generator(card.settings, card.conditioning, card.seed)
        try:
            generator.restore_weights(directory, select_prefix(_GENERATOR_PREFIX, tensors))
            condition_bank = ConditionBank.from_saved_tensors(
                select_prefix(_CONDITION_BANK_PREFIX, tensors),
                conditioning=card.conditioning,
                labels=card.labels,
                prompts=card.prompts,
                cutout_indices=card.cutout_indices,
            )
        except torch.OutOfMemoryError:  # a subclass of RuntimeError, but not caused by the files
            raise
        except (RuntimeError, LookupError, ValueError):
            raise InputError(
                f"{directory / WEIGHTS_FILE} does not match {CARD_FILE}. Restore both files, or train the model again."
            ) from None
        return cls(card, generator.eval(), condition_bank, directory)


def load_model(model: str | Path | None) -> Model:
    """Load `model` for generation: anything that `resolve_model_directory` accepts, or None for the default starter."""
    if model is None:
        starter: Starter | None = STARTERS[DEFAULT_STARTER]
        directory = STARTERS[DEFAULT_STARTER].directory
    else:
        starter = find_starter(model)
        directory = resolve_model_directory(model)
    loaded_model = Model.load(directory)
    if starter and starter.label:
        return loaded_model.restrict_to_label(starter.label)
    return loaded_model


def format_credit(credit: str) -> str:
    return f"The model was trained on: {credit}"


def log_credits(card: ModelCard) -> None:
    """Show the source and terms of the model's training data."""
    if credits := list_credits(card.lineage):
        logger.info("\n".join(map(format_credit, credits)))


def resolve_model_directory(model: str | Path) -> Path:
    """Return the model directory for a model directory, a run directory or the name of a bundled model."""
    path = Path(model)
    run = RunDirectory(path)
    if starter := find_starter(model):
        if (path / CARD_FILE).exists() or run.model.is_dir():
            raise InputError(
                f"`{model}` names both the bundled model and the directory {path.resolve()}. "
                f"Write ./{model} for the directory, or rename it."
            )
        return starter.directory
    run.check_single_generator()
    return run.model if run.model.is_dir() else path


def read_model_card(model: str | Path) -> ModelCard:
    """Read the card of `model`, which is anything that `resolve_model_directory` accepts."""
    return read_record(resolve_model_directory(model) / CARD_FILE, ModelCard)


def resolve_parent_settings(values: Mapping[str, Any]) -> dict[str, Any]:
    """Return partial generator settings with `start_from` made absolute and `name` set to that model's generator."""
    parent = values.get("start_from")
    if not parent or not isinstance(parent, str):
        return dict(values)
    parent_name = read_model_card(parent).settings.name
    if values.get("name", parent_name) != parent_name:
        raise InputError(
            f"{parent} is a {parent_name} model, so {values['name']} cannot start from it. "
            "Remove --generator or --from."
        )
    start_from = parent if parent in STARTERS else str(resolve_model_directory(parent).resolve())
    return {**values, "name": parent_name, "start_from": start_from}


def create_initial_generator(settings: GeneratorSettings, conditioning: ConditioningSpec, seed: int) -> Generator:
    """Return a generator to train: randomly initialized, or with the weights of `settings.start_from`."""
    generator = build_generator(settings, conditioning, seed)
    if settings.start_from:
        parent = Model.load(resolve_model_directory(settings.start_from))
        parent.generator.mean_prompt_embeddings = parent.condition_bank.average_prompt_embeddings()
        try:
            generator.load_pretrained(parent.generator)
        except InputError as error:
            raise InputError(
                f"{settings.name} cannot start from {settings.start_from}. {error} Remove --from to train from scratch."
            ) from None
    return generator
