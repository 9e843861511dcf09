"""Structural directory names, which give a split or say whether files are frames, masks or visualizations."""

import re
from dataclasses import dataclass
from functools import lru_cache
from pathlib import PurePosixPath
from typing import Literal

from endosynth.io.names import find_split_in_path, normalize_name, parse_split_name, split_camel_case

type DirectoryChain = tuple[str, ...]  # directory names, outermost first

FILE_FORMAT_NAMES = ("png", "tiff", "tif", "bmp", "jpeg", "jpg")  # lossless formats first

# These patterns match normalized names.
_IMAGE_DIRECTORY = re.compile(
    r"images?|imagest[rs]|imgs?|originals?|frames?|jpegimages|pictures|photos|videos|dicom|data|raw"
)
_MASK_DIRECTORY = re.compile(
    r"masks?|groundtruths?|gts?|annots?|annotations?|labels?|segs?|semseg|semantic|labelst[rs]|segmentations?(class(png)?)?"
)
_AUXILIARY_DIRECTORY = re.compile(
    r"segmentationobject(png)?|insseg|instances?(masks?|ids?)?|.*(overlay|visuali[sz]ation|thumbnail|preview)s?"
    r"|vis|viz|bboximages?.*|(edge|scribble|polygon)s?"
)
_SPLIT_QUALIFIER = re.compile(r"|set|dataset|20\d\d")
_SPLIT_PREFIX = re.compile(r"(?:obj)?(?P<split>train(?:ing)?|val(?:id(?:ation)?)?|test(?:ing)?)(?P<rest>.*)")
_SPLIT_SUFFIX = re.compile(r"(?P<rest>.*?)(?P<split>train|val|test)")

_IMAGE_WORDS = frozenset({"image", "images", "imgs", "frames"})
_MASK_WORDS = frozenset({"mask", "masks", "gt"})
_MASK_QUALIFIERS = frozenset({"no", "with", "without", "and"})  # `images_with_masks` is not a mask directory


@dataclass(frozen=True)
class DirectoryInfo:
    split: str
    content: Literal["frames", "masks", "auxiliary"]  # auxiliary: instance masks, overlays and other visualizations
    chain: DirectoryChain  # the other path components, which may be a class, a center or a group
    pairing_names: tuple[str, ...]  # the path components that an image has in common with its mask


@lru_cache(maxsize=4096)  # called several times for every file
def parse_directory(directory: PurePosixPath) -> DirectoryInfo:
    split = ""
    contains_masks = False
    is_auxiliary = False
    chain = []
    pairing_names = []
    for name in directory.parts:
        normalized = normalize_name(name)
        words = set(re.findall(r"[a-z]+", split_camel_case(name).lower()))
        named_split, rest = _extract_split(normalized)
        if normalized in FILE_FORMAT_NAMES:
            continue
        if _AUXILIARY_DIRECTORY.fullmatch(rest):
            is_auxiliary = True
            chain.append(name)
            pairing_names.append(name.casefold())
        elif _IMAGE_DIRECTORY.fullmatch(rest) or (named_split and _SPLIT_QUALIFIER.fullmatch(rest)):
            split = named_split or split
        elif _MASK_DIRECTORY.fullmatch(rest):
            contains_masks = True
            split = named_split or split
        elif (words & _MASK_WORDS or "groundtruth" in normalized) and not words & _MASK_QUALIFIERS:
            contains_masks = True
            split = find_split_in_path((name,)) or split
        elif words & _IMAGE_WORDS and not any(map(str.isdecimal, name)):
            chain.append(name)  # `polyp_images` may be a class, but must pair with `polyp_masks`
            split = find_split_in_path((name,)) or split
        else:
            chain.append(name)
            pairing_names.append(name.casefold())
    if is_auxiliary:
        return DirectoryInfo(split, "auxiliary", tuple(chain), tuple(pairing_names))
    return DirectoryInfo(split, "masks" if contains_masks else "frames", tuple(chain), tuple(pairing_names))


def get_format_rank(suffix: str) -> int:
    """Return the index of a file suffix or format name in `FILE_FORMAT_NAMES`. Other formats come last."""
    name = normalize_name(suffix)
    return FILE_FORMAT_NAMES.index(name) if name in FILE_FORMAT_NAMES else len(FILE_FORMAT_NAMES)


def _extract_split(normalized_name: str) -> tuple[str, str]:
    """Return the split that a name starts or ends with, or "", and the rest of the name."""
    match = _SPLIT_PREFIX.fullmatch(normalized_name) or _SPLIT_SUFFIX.fullmatch(normalized_name)
    if match is None:
        return "", normalized_name
    return parse_split_name(match["split"]), match["rest"]
