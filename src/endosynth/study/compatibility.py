"""Checks that a generator suits the data and the study. They all run before any training."""

from endosynth.data.boxes import has_box_annotation
from endosynth.data.dataset import Dataset, Split
from endosynth.downstream.comparison.compare import resolve_architectures
from endosynth.errors import InputError
from endosynth.generators.conditioning.prompts import get_training_prompts
from endosynth.generators.conditioning.spec import ConditioningSpec, should_learn_boxes
from endosynth.generators.generation.inpainting import check_movable_lesion
from endosynth.generators.generation.request import BALANCED_MIX, REAL_MIX, parse_mix
from endosynth.generators.registry import get_capabilities, get_generation_method
from endosynth.generators.saved_model import create_initial_generator
from endosynth.generators.spec import GeneratorSettings
from endosynth.study.planning.plan import Plan

_CHOOSE_ANOTHER = "Choose another generator from `endosynth generators`"


def select_usable_frames(
    settings: GeneratorSettings, real: Dataset, split: Split, *, use_boxes: bool = True
) -> Dataset:
    """Return the images of `split` that the generator can be trained on.

    A generator that produces masks or boxes skips unannotated images, because it would learn objects as background.
    """
    frames = real.split(split)
    capabilities = get_capabilities(settings)
    if real.info.classes and capabilities.single_label:
        frames = frames.select(frames.get_label_matrix().sum(1) == 1)
    if real.info.mask_classes and capabilities.generates_masks:
        frames = frames.select(frames.has_mask())
    if use_boxes and should_learn_boxes(real.split("train"), capabilities):
        frames = frames.select(has_box_annotation(frames))
    if not len(frames):
        requirement = "exactly one label" if capabilities.single_label else "a mask or boxes"
        raise InputError(
            f"{settings.name} trains on frames with {requirement}, and the {split} split of {real.root} has none."
        )
    return frames


def check_required_inputs(settings: GeneratorSettings, train_split: Dataset) -> None:
    """Check that the training data has the masks, prompts, classes or centers that the generator needs."""
    required_inputs = get_capabilities(settings).required_inputs
    if "masks" in required_inputs and not train_split.info.mask_classes:
        raise InputError(
            f"The generator {settings.name} needs masks, and {train_split.root} has none. "
            f"{_CHOOSE_ANOTHER}, or create masks with `endosynth annotate`."
        )
    if "prompts" in required_inputs and not any(get_training_prompts(train_split)):
        raise InputError(
            f"The generator {settings.name} needs prompts, or labels or masks to derive them from, and "
            f"{train_split.root} has none. {_CHOOSE_ANOTHER}, or add them to the data."
        )
    settings.validate_dataset(train_split)  # the required classes or centers depend on the settings


def check_trainable(plan: Plan, real: Dataset) -> None:
    settings = plan.generator
    train_split = select_usable_frames(settings, real, "train")
    check_required_inputs(settings, train_split)
    if settings.start_from:
        conditioning = ConditioningSpec.from_dataset(train_split, get_capabilities(settings))
        create_initial_generator(settings, conditioning, plan.seed)  # raises if the parent's weights do not fit
    if get_generation_method(settings, plan.images.mode) == "inpaint":
        check_movable_lesion(train_split, settings.size)


def check_generator_suits_study(plan: Plan, real: Dataset) -> None:
    """Check that the generator can produce the requested class mix, and the labels that the comparison trains on."""
    has_custom_mix = plan.images.mix not in (BALANCED_MIX, REAL_MIX)
    if has_custom_mix:
        parse_mix(plan.images.mix, real.info.classes)
    needs_labels = has_custom_mix or bool(_get_downstream_tasks(plan, real) - {"segmentation", "detection"})
    if needs_labels and "labels" not in get_capabilities(plan.generator).controls:
        raise InputError(
            f"The generator {plan.generator.name} produces images without labels, but this study needs the classes "
            f"of {real.root}. {_CHOOSE_ANOTHER} that is conditioned on labels."
        )
    if "detection" in _get_downstream_tasks(plan, real) and not real.info.mask_classes:
        _check_generator_learns_boxes(plan.generator, real)


def needs_annotation(plan: Plan, real: Dataset) -> bool:
    """Return whether the comparison trains on masks, or on their boxes, although the generator produces no masks."""
    needs_masks = bool(real.info.mask_classes and _get_downstream_tasks(plan, real) & {"segmentation", "detection"})
    return needs_masks and not get_capabilities(plan.generator).generates_masks


def _check_generator_learns_boxes(settings: GeneratorSettings, real: Dataset) -> None:
    if not should_learn_boxes(real.split("train"), get_capabilities(settings)):
        raise InputError(
            f"This is a detection study, but {settings.name} would generate no boxes from {real.root}. Use the "
            "generator cascade on data where most frames have boxes, or pass --task classification."
        )


def _get_downstream_tasks(plan: Plan, real: Dataset) -> set[str]:
    if not real.task:
        return set()
    return {architecture.target.task for architecture in resolve_architectures(real, plan.compare).values()}
