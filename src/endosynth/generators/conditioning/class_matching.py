"""Matching the class names of a dataset to those of a parent model."""

from endosynth.generators.conditioning.spec import ConditioningSpec
from endosynth.io.annotations import UNNAMED_CLASS
from endosynth.io.names import is_negative_label, normalize_name


def get_lesion_class(conditioning: ConditioningSpec) -> str | None:
    """Return the only foreground mask class, or None if there are none or several."""
    return conditioning.mask_classes[1] if len(conditioning.mask_classes) == 2 else None


def get_normal_class(conditioning: ConditioningSpec) -> str | None:
    """Return the first class whose name means that there is no finding, such as "normal colon"."""
    return next(filter(is_negative_label, conditioning.classes), None)


def find_parent_class(name: str, parent: ConditioningSpec) -> str | None:
    """Return the class or mask class of `parent` that means the same as `name`, or None.

    Case, punctuation and a plural are ignored. A negative label, such as "Non-Polyp", matches the normal class, and a
    triplet, such as "hook,dissect,liver", matches its instrument.
    """
    if name in parent.classes:
        return name
    lesion_class = get_lesion_class(parent)
    name_by_stem = {_get_stem(other): other for other in (*parent.mask_classes[1:], *parent.classes)}
    stem = _get_stem(name)
    if stem in name_by_stem:
        return name_by_stem[stem]
    if name.count(",") == 2:
        return name_by_stem.get(_get_stem(name.partition(",")[0]))
    if is_negative_label(name):
        landmark = name_by_stem.get(stem.removeprefix("normal"))  # as in "normal-pylorus"
        return landmark if landmark not in (None, lesion_class) else get_normal_class(parent)
    return lesion_class if name == UNNAMED_CLASS else None


def find_parent_channel(name: str, parent: ConditioningSpec) -> int | None:
    """Return the label channel of `parent` for the mask or box class `name`, ignoring case, punctuation or a plural."""
    if name in parent.label_map_classes:
        return parent.label_map_classes.index(name)
    channel_by_stem = {_get_stem(other): channel for channel, other in enumerate(parent.label_map_classes) if channel}
    return channel_by_stem.get(_get_stem(name))


def _get_stem(name: str) -> str:
    return normalize_name(name).removesuffix("s")
