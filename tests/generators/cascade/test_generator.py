"""Autoguidance in `cascade`, and its initialization from another model."""

import pytest
import torch

from endosynth.errors import InputError
from endosynth.generators.cascade.finetuning import copy_scene_colors
from endosynth.generators.conditioning.spec import ConditioningSpec
from endosynth.generators.conditioning.tensors import Conditions
from endosynth.generators.registry import build_generator, parse_generator_settings
from endosynth.pretrained.text_encoders import SENTENCE_WIDTH
from endosynth.training.rng import create_rng

ONE_CLASS = ConditioningSpec(classes=("polyp",), mask_classes=("background", "polyp"), text_conditioned=False)
TWO_CLASSES = ConditioningSpec(
    classes=("ulcer", "polyp"), mask_classes=("background", "ulcer", "polyp"), text_conditioned=False
)


@pytest.fixture
def build_cascade(get_tiny_settings):
    """Perturb the zero-initialized weights too, so that every input affects the output."""

    def build_perturbed(conditioning, seed=0, **overrides):
        settings = parse_generator_settings(get_tiny_settings("cascade") | overrides)
        generator = build_generator(settings, conditioning, seed)
        with torch.no_grad():
            for index, weight in enumerate(generator.parameters()):
                weight += 0.03 * torch.randn(weight.shape, generator=create_rng(seed, index))
        return generator

    return build_perturbed


def sample_image(generator, class_id, labels=("polyp",), guidance=None):
    size = generator.settings.size
    label_maps = torch.zeros(1, size, size, dtype=torch.uint8)
    label_maps[:, 16:40, 24:48] = class_id
    condition_vectors = generator.conditioning.encode_conditions([labels], torch.full((1, SENTENCE_WIDTH), 0.05))
    conditions = Conditions(label_maps, condition_vectors, [list(labels)], [""], guidance)
    return generator.sample(conditions, [create_rng(0)]).int()


def is_close(first, second):
    return (first - second).abs().max() <= 1


def test_guide_network_affects_only_guided_samples(build_cascade):
    generator = build_cascade(ONE_CLASS)
    unguided = sample_image(generator, 1, guidance=1)
    guided = sample_image(generator, 1)
    generator.scene.guide = build_cascade(ONE_CLASS, seed=1).scene.guide
    assert is_close(sample_image(generator, 1, guidance=1), unguided)
    assert not is_close(sample_image(generator, 1), guided)


def test_load_pretrained_reproduces_parent_with_added_classes_and_prompts(build_cascade):
    parent = build_cascade(ONE_CLASS)
    child = build_cascade(TWO_CLASSES.model_copy(update={"text_conditioned": True}), seed=1)
    child.load_pretrained(parent)
    assert is_close(sample_image(child, 2), sample_image(parent, 1))
    assert is_close(sample_image(child, 1, ("ulcer",)), sample_image(parent, 1))  # starts as the parent's lesion
    assert not is_close(sample_image(child, 0), sample_image(parent, 1))


def test_load_pretrained_matches_classes_by_name(build_cascade):
    parent = build_cascade(TWO_CLASSES)
    child = build_cascade(ONE_CLASS, seed=1)
    child.load_pretrained(parent)
    assert is_close(sample_image(child, 1), sample_image(parent, 2))
    assert not is_close(sample_image(child, 1), sample_image(parent, 1))


@pytest.mark.parametrize(
    ("classes", "mask_classes", "labels", "parent_label"),
    [
        ((), ("background", "lesion"), (), "polyp"),
        ((), (), (), "normal colon"),
        (("Non-Polyp", "Polyp"), (), ("Non-Polyp",), "normal colon"),
        (("adenoma", "healthy"), ("background", "adenoma"), ("adenoma",), "polyp"),
    ],
)
def test_load_pretrained_starts_from_class_and_prompts_of_parent(
    build_cascade, classes, mask_classes, labels, parent_label
):
    parent_classes = ("normal colon", "polyp", "z-line")
    parent = build_cascade(ONE_CLASS.model_copy(update={"classes": parent_classes, "text_conditioned": True}))
    parent.mean_prompt_embeddings = {name: torch.full((SENTENCE_WIDTH,), -0.05) for name in (None, *parent_classes)}
    parent.mean_prompt_embeddings[parent_label] *= -1  # the embedding that `sample_image` uses
    parent.renderer.trunk.context_mlp[0].weight.data *= 30  # so that the class has a visible effect
    child = build_cascade(ConditioningSpec(classes=classes, mask_classes=mask_classes, text_conditioned=False), seed=1)
    child.load_pretrained(parent)
    class_id = 1 if mask_classes else 0
    image = sample_image(child, class_id, labels)
    assert is_close(image, sample_image(parent, class_id, (parent_label,)))
    assert not is_close(image, sample_image(parent, class_id, ("z-line",)))


def test_copy_scene_colors_scales_each_channel(build_cascade):
    source = build_cascade(ONE_CLASS).scene
    target = build_cascade(ONE_CLASS).scene
    gains = torch.tensor([1.5, 1.0, 0.5]).view(3, 1, 1)
    source.mean = gains - 1
    target.whitening = torch.eye(3) + 0.2 * torch.rand(3, 3, generator=create_rng(0))
    latents = torch.randn(1, 3, 8, 8, generator=create_rng(1))
    expected = (target.decode(latents) + 1) * gains - 1
    copy_scene_colors(source, target)
    assert torch.allclose(target.decode(latents), expected, atol=1e-5)


def test_load_pretrained_accepts_different_size(build_cascade):
    parent = build_cascade(ONE_CLASS)
    child = build_cascade(ONE_CLASS, seed=1, size=96)
    child.load_pretrained(parent)
    assert torch.equal(child.renderer.head.weight, parent.renderer.head.weight)
    assert sample_image(child, 1).shape == (1, 3, 96, 96)


def test_load_pretrained_rejects_different_widths(build_cascade):
    child = build_cascade(ONE_CLASS, renderer={"widths": (16, 16, 32)})
    with pytest.raises(InputError, match="different widths"):
        child.load_pretrained(build_cascade(ONE_CLASS))


@pytest.mark.parametrize("noise", ["sequential", "counter"])
def test_sample_is_independent_of_batch(build_cascade, float32, noise):
    generator = build_cascade(ONE_CLASS, noise=noise)

    def sample_indices(indices):
        labels = [["polyp"]] * len(indices)
        label_maps = torch.zeros(len(indices), 64, 64, dtype=torch.uint8)
        conditions = Conditions(label_maps, torch.ones(len(indices), 2), labels, [""] * len(indices))
        return generator.sample(conditions, [create_rng(index) for index in indices]).int()

    batch = sample_indices(range(6))
    assert is_close(sample_indices([5])[0], batch[5])
    assert not is_close(batch[1], batch[5])
