"""Class names and IDs for the values or colors that occur in a set of masks."""

import re
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from endosynth.data.dataset import IGNORE_INDEX
from endosynth.errors import InputError
from endosynth.io.annotations import BACKGROUND, UNNAMED_CLASS, Color
from endosynth.io.names import HEALTHY_LABEL_PATTERN, deduplicate_names, normalize_name
from endosynth.preparation.sources.generic.class_lists import ClassList, is_background_name

JPEG_TOLERANCE = 32  # the largest change of a channel value that is attributed to compression


class NamedColors(NamedTuple):
    mask_classes: tuple[str, ...]  # by class ID, background first
    class_ids: dict[Color, int]


def name_mask_colors(
    colors: list[Color], stored_ids: list[int], class_list: ClassList, *, must_match: bool
) -> NamedColors:
    """Name the foreground `colors`. `stored_ids` has the ID of each color in the files, or 0 if there is none.

    Listed classes that no mask has are kept, so that the IDs do not change.
    """
    colors_are_gray_ids = all(color == (stored_id,) * 3 for color, stored_id in zip(colors, stored_ids, strict=True))
    if class_list.names_by_color and not colors_are_gray_ids:
        return _name_by_listed_colors(colors, class_list)
    names = _drop_background_names(class_list.names, stored_ids)
    ids_are_unique = len(set(stored_ids)) == len(stored_ids)
    ids_are_listed = all(0 < stored_id <= len(names) < IGNORE_INDEX for stored_id in stored_ids)
    if ids_are_unique and ids_are_listed:
        return NamedColors((BACKGROUND, *names), dict(zip(colors, stored_ids, strict=True)))
    if len(colors) == 1:
        return NamedColors((BACKGROUND, names[0] if len(names) == 1 else UNNAMED_CLASS), {colors[0]: 1})
    if class_list.file_name and must_match:
        mask_values = ", ".join(map(format_color, colors))
        example_line = f"{next(iter(names), 'polyp')} {_format_hex_color(colors[0])}"
        example_value = format_color(colors[0]).lstrip("#")
        raise InputError(
            f"{class_list.file_name} does not say which class each mask value ({mask_values}) is. "
            f"Add the color to each line, as in `{example_line}`, or pass --class-map {example_value}=NAME,..."
        )
    placeholders = [f"class_{format_color(color).lstrip('#')}" for color in colors]
    return NamedColors((BACKGROUND, *placeholders), {color: class_id for class_id, color in enumerate(colors, 1)})


def find_nearest_color(color: Color, candidates: Iterable[Color]) -> Color | None:
    """Return the candidate that differs least from `color`, if compression can explain the difference."""
    nearest = min(candidates, key=lambda candidate: compute_max_difference(color, candidate), default=None)
    return nearest if nearest and compute_max_difference(color, nearest) <= JPEG_TOLERANCE else None


def compute_max_difference(first: Color, second: Color) -> int:
    return max(abs(a - b) for a, b in zip(first, second, strict=True))


def format_color(color: Color) -> str:
    return str(color[0]) if len(set(color)) == 1 else _format_hex_color(color)


def _format_hex_color(color: Color) -> str:
    return "#{:02x}{:02x}{:02x}".format(*color)


def _name_by_listed_colors(colors: list[Color], class_list: ClassList) -> NamedColors:
    mask_classes = (BACKGROUND, *deduplicate_names(class_list.get_foreground_names()))
    if len(mask_classes) > IGNORE_INDEX:
        raise InputError(f"{class_list.file_name} has {len(mask_classes)} classes. Keep at most {IGNORE_INDEX}.")
    class_ids = {}
    for color in colors:
        listed_color = find_nearest_color(color, class_list.names_by_color)
        if listed_color is None:
            raise InputError(
                f"The masks have the color {_format_hex_color(color)}, which {class_list.file_name} does not list. "
                "Add a line for it."
            )
        name = class_list.names_by_color[listed_color]
        if normalize_name(name) == "ignore":
            class_ids[color] = IGNORE_INDEX
        elif is_background_name(name) or not name:
            class_ids[color] = 0
        else:
            class_ids[color] = mask_classes.index(name)
    return NamedColors(mask_classes, class_ids)


def _drop_background_names(names: Sequence[str], stored_ids: list[int]) -> list[str]:
    """Return the names from ID 1 on. A list may start at ID 1, at ID 0, or with `__ignore__` and `_background_`."""
    foreground_names = [name for name in names if not is_background_name(name)]
    if len(foreground_names) < len(names) or len(names) <= max(len(stored_ids), *stored_ids):
        return foreground_names
    if re.fullmatch(f"{HEALTHY_LABEL_PATTERN}|unlabell?ed|void|mucosa", normalize_name(names[0])):
        return foreground_names[1:]
    if all(stored_ids):
        raise InputError(
            f"The list of mask classes has {len(names)} names, but the largest ID in the masks is {max(stored_ids)}, "
            f"so {names[0]!r} could be ID 0 or 1. Make `background` the first line of the list, for ID 0."
        )
    return foreground_names
