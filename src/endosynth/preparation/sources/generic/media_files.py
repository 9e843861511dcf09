"""Classification of media files as frames, masks, or files that only repeat a frame, and pairing of masks."""

import re
from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path, PurePosixPath

import cv2
import numpy as np

from endosynth.io.dicom import is_dicom
from endosynth.io.file_tree import IMAGE_SUFFIXES, VIDEO_SUFFIXES, FileTree
from endosynth.io.images import InvalidFileError, read_image
from endosynth.preparation.sources.generic.path_roles import get_format_rank, parse_directory
from endosynth.preparation.sources.records import SourceDataset, SourceRecord

_MASK_AFFIX = re.compile(r"[ _.-](mask|gt|seg|segmentation|label)$|^(mask|gt)([ _.-]|(?=\d))")
_IMAGE_AFFIX = re.compile(r"[ _.-](image|img)$|^(image|img)([ _.-]|(?=\d))")
_AUXILIARY_SUFFIX = re.compile(r"[ _.-](overlay|vi[sz]|inst(ances?)?([ _.-]?(mask|ids?))?|thumb(nail)?|preview)$")
_THUMBNAIL_SIZE = (32, 32)
_MAX_REENCODING_ERROR = 3  # mean absolute difference of thumbnails, in gray levels

type PairingKey = tuple[str, ...]  # equal for an image and its mask


@dataclass
class MediaFiles:
    frames: list[PurePosixPath] = field(default_factory=list)  # images, videos and DICOM files
    masks: dict[PairingKey, list[PurePosixPath]] = field(default_factory=lambda: defaultdict(list))
    skipped: dict[PurePosixPath, str] = field(default_factory=dict)  # with the reason


def classify_media_files(tree: FileTree, *, skip_auxiliary: bool = True) -> MediaFiles:
    """A mask is in a mask directory, or has a name like `7_mask.png` next to an image like `7.jpg`."""
    plain_images = [file for file in tree.images if not _has_mask_affix(file)]
    image_keys = {(file.parent, _strip_affixes(file)) for file in plain_images}
    frame_stems = {
        _strip_affixes(file)
        for file in plain_images
        if parse_directory(file.parent).content == "frames" and not _AUXILIARY_SUFFIX.search(file.stem.casefold())
    }
    copies = _find_reencoded_copies(tree)
    files = MediaFiles()
    for file in tree.files:
        if file.suffix.lower() not in IMAGE_SUFFIXES:
            if file.suffix.lower() in VIDEO_SUFFIXES or is_dicom(tree.root / file):
                files.frames.append(file)
            continue
        content = parse_directory(file.parent).content
        is_auxiliary = content == "auxiliary" or _AUXILIARY_SUFFIX.search(file.stem.casefold())
        if file in copies:
            files.skipped[file] = "copy in another file format"
        elif skip_auxiliary and is_auxiliary and _strip_affixes(file) in frame_stems:
            files.skipped[file] = "instance mask or visualization"
        elif content == "masks" or (_has_mask_affix(file) and (file.parent, _strip_affixes(file)) in image_keys):
            files.masks[get_pairing_key(file)].append(file)
        else:
            files.frames.append(file)
    return files


def pair_masks(
    tree: FileTree,
    source: SourceDataset,
    records: Mapping[PurePosixPath, SourceRecord],
    mask_files: Mapping[PairingKey, list[PurePosixPath]],
) -> None:
    """Set the `mask_path` of each record that has exactly one mask, and report ambiguous names."""
    paired_images: dict[PairingKey, PurePosixPath] = {}
    for file, record in records.items():
        key = get_pairing_key(file)
        if key not in mask_files:
            continue
        if len(mask_files[key]) == 1 and key not in paired_images:
            paired_images[key] = file
            record.mask_path = tree.root / mask_files[key][0]
            continue
        conflicting_files = dict.fromkeys([paired_images.get(key, file), file, *mask_files[key]])
        names = ", ".join(map(tree.get_display_name, conflicting_files))
        source.problems.append(f"{names} share a name, so image and mask cannot be paired. Rename or remove one.")


def get_pairing_key(file: PurePosixPath) -> PairingKey:
    directory = parse_directory(file.parent)
    return directory.split, *directory.pairing_names, _strip_affixes(file)


def _has_mask_affix(file: PurePosixPath) -> bool:
    return bool(_MASK_AFFIX.search(file.stem.casefold()))


def _strip_affixes(file: PurePosixPath) -> str:
    """Return the same stem for `7`, `image_7`, `7_mask`, `mask7` and `7_overlay`."""
    stem = _AUXILIARY_SUFFIX.sub("", file.stem.casefold())
    return _IMAGE_AFFIX.sub("", _MASK_AFFIX.sub("", stem))


def _find_reencoded_copies(tree: FileTree) -> set[PurePosixPath]:
    """Return the images that have the name and the content of an image in a preferred file format."""
    files_by_key = defaultdict(list)
    for file in tree.images:
        files_by_key[parse_directory(file.parent), file.stem.casefold()].append(file)
    copies = set()
    for files in files_by_key.values():
        preferred_file, *other_files = sorted(files, key=lambda file: get_format_rank(file.suffix))
        for file in other_files:
            if file.suffix != preferred_file.suffix and _has_same_content(tree.root / preferred_file, tree.root / file):
                copies.add(file)
    return copies


def _has_same_content(first_path: Path, second_path: Path) -> bool:
    try:
        first, second = (
            cv2.resize(read_image(path, path.name), _THUMBNAIL_SIZE, interpolation=cv2.INTER_AREA)
            for path in (first_path, second_path)
        )
    except InvalidFileError:  # it is reported when the frame is converted
        return False
    return bool(np.mean(cv2.absdiff(first, second)) < _MAX_REENCODING_ERROR)
