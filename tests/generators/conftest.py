import numpy as np
import pytest

from endosynth.data.dataset import Dataset, DatasetInfo, write_png
from endosynth.generators.base import ValidationCallbacks
from endosynth.generators.conditioning.spec import ConditioningSpec
from endosynth.generators.conditioning.tensors import TrainingTensors
from endosynth.generators.registry import GENERATOR_SPECS, build_generator, get_capabilities, parse_generator_settings
from endosynth.schema import deep_merge

NO_VALIDATION = ValidationCallbacks(preview=lambda sample, name: None, score=None)


@pytest.fixture(scope="session")
def write_toy_dataset(tmp_path_factory):
    """Write 24 images of 32 px, each in one of `colors` (label -> RGB) with a vertical brightness gradient.

    With `lesion_colors` (mask class -> RGB), each image has a square lesion. The `centre` column alternates.
    """

    def write_dataset(colors, lesion_colors=None):
        directory = tmp_path_factory.mktemp("toy")
        rng = np.random.default_rng(0)
        rows = []
        for index in range(24):
            label = list(colors)[index % len(colors)]
            name = f"{index}.png"
            brightness = np.linspace(1, 0.7, 32)[:, None, None] * rng.uniform(0.85, 1)
            image = brightness * colors[label] + rng.normal(0, 2, (32, 32, 3))
            row = {"file_name": f"images/{name}", "label": label, "group": name, "split": "train", "origin": "real"}
            if lesion_colors:
                top, left = rng.integers(2, 5, 2) * 4
                lesion_index = index // 2 % len(lesion_colors)
                mask = np.zeros((32, 32), np.uint8)
                mask[top : top + 8, left : left + 8] = 1 + lesion_index
                image[mask > 0] = list(lesion_colors.values())[lesion_index]
                write_png(directory / "masks" / name, mask)
                row["mask_file_name"] = f"masks/{name}"
            write_png(directory / "images" / name, image.clip(0, 255).astype(np.uint8))
            rows.append(row | {"source": name, "centre": "ab"[index % 2]})
        mask_classes = ("background", *lesion_colors) if lesion_colors else ()
        return Dataset.create(directory, DatasetInfo(classes=tuple(colors), mask_classes=mask_classes), rows)

    return write_dataset


@pytest.fixture(scope="session")
def fit_generator(tmp_path_factory):
    """Train a generator without validation, and return (generator, training tensors, history).

    `overrides` are applied to the `preset`, which is "default", "tiny" or "paper".
    """

    def fit_with_settings(name, dataset, overrides, preset="default", checkpoint_directory=None):
        preset_settings = getattr(GENERATOR_SPECS[name], f"{preset}_settings")
        settings = parse_generator_settings(deep_merge({"name": name, **preset_settings}, overrides))
        settings.validate_dataset(dataset)
        conditioning = ConditioningSpec.from_dataset(dataset, get_capabilities(settings))
        train_data = TrainingTensors.from_dataset(dataset, settings.size, conditioning)
        generator = build_generator(settings, conditioning, seed=0)
        checkpoint_directory = checkpoint_directory or tmp_path_factory.mktemp("checkpoints")
        history = generator.fit(train_data, train_data, checkpoint_directory, 0, NO_VALIDATION)
        return generator, train_data, history

    return fit_with_settings


@pytest.fixture(scope="session")
def compute_color_error():
    """Return the distance, in 0..255 levels, between the mean colors of corresponding images of two batches."""
    return lambda actual, expected: (actual.float() - expected.float())[..., 2:-2, 2:-2].mean((2, 3)).norm(dim=1)


@pytest.fixture(scope="session")
def no_validation():
    """Validation callbacks that do nothing."""
    return NO_VALIDATION
