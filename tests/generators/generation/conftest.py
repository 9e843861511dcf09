import pytest

import endosynth
from endosynth.data.boxes import compute_mask_boxes, format_boxes
from endosynth.generators.conditioning.bank import ConditionBank
from endosynth.generators.conditioning.spec import ConditioningSpec
from endosynth.generators.conditioning.tensors import TrainingTensors
from endosynth.generators.registry import build_generator, get_capabilities, parse_generator_settings
from endosynth.generators.saved_model import Model, ModelCard


@pytest.fixture(scope="session")
def box_dataset(phantom, write_dataset, tmp_path_factory):
    """Phantom images of 96 × 64 px with boxes and no masks. The first one with a polyp is not annotated."""
    samples = []
    for index in range(len(phantom)):
        boxes = compute_mask_boxes(phantom.read_mask(index)[16:80], phantom.info.mask_classes)
        row = {"split": phantom.table["split"][index], "origin": "real", "label": "polyp" if boxes else "healthy"}
        samples.append((phantom.read_image(index)[16:80], None, row | {"boxes": format_boxes(boxes) if boxes else ""}))
    next(row for _, _, row in samples if row["boxes"] and row["split"] == "train")["boxes"] = ""
    return write_dataset(tmp_path_factory.mktemp("boxes"), phantom, samples, masks=False)


@pytest.fixture(scope="session")
def box_model(box_dataset, tmp_path_factory):
    """The result of training a tiny `cascade` model on `box_dataset`."""
    return endosynth.train(box_dataset.root, tmp_path_factory.mktemp("box_model"), generator="cascade:tiny")


@pytest.fixture(scope="session")
def mask_model(phantom, get_tiny_settings, tmp_path_factory):
    """The directory of a tiny untrained `cascade` model with the phantom's labels, prompts and masks."""
    frames = phantom.split("train")
    settings = parse_generator_settings(get_tiny_settings("cascade"))
    conditioning = ConditioningSpec.from_dataset(frames, get_capabilities(settings))
    data = TrainingTensors.from_dataset(frames, settings.size, conditioning)
    card = ModelCard(
        settings=settings,
        conditioning=conditioning,
        seed=0,
        phantom=True,
        history={},
        trained_on=(),
        labels=data.labels,
        prompts=data.prompts,
    )
    generator = build_generator(settings, conditioning, seed=0)
    directory = tmp_path_factory.mktemp("mask_model")
    return Model(card, generator, ConditionBank.from_training_tensors(data), directory).save().directory
