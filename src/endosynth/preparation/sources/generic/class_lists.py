"""Files that list class names, optionally with an ID or a mask color for each, such as `classes.txt`."""

import re
from dataclasses import dataclass, field

from endosynth.io.annotations import BACKGROUND, Color, parse_color
from endosynth.io.file_tree import FileTree, read_file_start, read_text_lines
from endosynth.io.names import collapse_whitespace, normalize_name

_CLASS_LIST_PATTERN = (
    r"(labels/)?((labels|classes|class_?(list|names)|label_?(map|colors))\.txt|class_dict\.csv|[^/]+\.names)"
)
_COLOR = re.compile(r"#[0-9a-f]{6}\b|(?<!\w)\d{1,3}[,;\s]+\d{1,3}[,;\s]+\d{1,3}(?![,;\s]*\d)", re.IGNORECASE)
_NUMBERED_NAME = re.compile(r"(\d+)[\s,;:=.]+(.+)")
_TABLE_HEADER = re.compile(r".*(rgb|redgreenblue)|pixelvalueclass")
_PUNCTUATION = " ,;:=()[]\"'"


@dataclass(frozen=True)
class ClassList:
    names: tuple[str, ...] = ()  # in the order of the class IDs; may include the background
    names_by_color: dict[Color, str] = field(default_factory=dict)
    file_name: str = ""  # empty unless the names come from a file

    def get_foreground_names(self) -> tuple[str, ...]:
        return tuple(name for name in self.names if not is_background_name(name))


def is_background_name(name: str) -> bool:
    """Also matches `__ignore__`, which precedes `_background_` in labelme's class lists."""
    return normalize_name(name) in {BACKGROUND, "bg", "ignore"}


def read_class_list(tree: FileTree) -> ClassList:
    """Read lines of the form `name`, `3 name`, `name 255,0,0`, `#ff0000 name` or CVAT's `name:255,0,0::`."""
    files = [file for file, _ in tree.match_paths(_CLASS_LIST_PATTERN)]
    for file, _ in tree.match_paths(r"([^/]+/)?_classes\.csv"):  # Roboflow's export of masks
        if normalize_name(read_file_start(tree.root / file)).startswith("pixelvalueclass"):
            files.append(file)
    if not files:
        return ClassList()
    names = []
    names_by_color = {}
    for line in read_text_lines(tree.root / files[-1]):
        unquoted_line = line.replace('"', "")
        color_match = _COLOR.search(unquoted_line)
        color = parse_color(color_match[0]) if color_match else None
        if color_match and color:
            name = collapse_whitespace(unquoted_line.replace(color_match[0], " ")).strip(_PUNCTUATION)
            names_by_color[color] = name
            names.append(name)
        elif not line.startswith("#") and not _TABLE_HEADER.fullmatch(normalize_name(line)):
            names.append(collapse_whitespace(line).removesuffix(":::"))
    if names_by_color:  # lines without a color are titles or comments
        names = [name for name in names if name in names_by_color.values()]
    names_without_ids = _remove_class_ids(names)
    names_by_color = {color: names_without_ids[name] for color, name in names_by_color.items()}
    ordered_names = tuple(names_without_ids[name] for name in sorted(names, key=list(names_without_ids).index))
    return ClassList(ordered_names, names_by_color, tree.get_display_name(files[-1]))


def _remove_class_ids(lines: list[str]) -> dict[str, str]:
    """Map each line to its class name, in the order of the IDs if all lines start with consecutive IDs."""
    matches = {int(match[1]): match for line in lines if (match := _NUMBERED_NAME.fullmatch(line))}
    if not lines or sorted(matches) not in (list(range(len(lines))), list(range(1, len(lines) + 1))):
        return {line: line for line in lines}
    return {match[0]: match[2] for _, match in sorted(matches.items())}
