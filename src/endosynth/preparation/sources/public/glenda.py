"""GLENDA (Leibetseder et al., 2020), versions 1.0 and 1.5."""

import re
from collections import defaultdict
from functools import partial

from endosynth.io.annotations import BACKGROUND
from endosynth.io.file_tree import FileTree
from endosynth.preparation.sources.generic.coco import read_coco
from endosynth.preparation.sources.generic.mask_encoding import merge_binary_masks
from endosynth.preparation.sources.records import SourceDataset, SourceRecord

_FRAME_ID = r"(?P<sequence>v_(?P<video>\d+)_s_[\d-]+)/f_(?P<frame>\d+)"
_FRAME_PATTERN = rf"(?:DS/)?(?P<label>pathology|no_pathology)/frames/{_FRAME_ID}(?P<annotated>_a)?\.jpg"
_MASK_PATTERN = rf"(?:DS/)?pathology/annotations/{_FRAME_ID}/(?P<class_name>.+)_a_\d+\.png"


def read_glenda(tree: FileTree) -> SourceDataset | None:
    return _read_version_1_5(tree) or _read_version_1_0(tree)


def _read_version_1_5(tree: FileTree) -> SourceDataset | None:
    """Read the COCO polygons, not the mask files, whose edges are blended. File names contain the case ID."""
    if not tree.match_paths(r"frames/c_\d+_v_.*"):
        return None
    source = read_coco(tree)
    if source is None:
        return None
    source.layout = "GLENDA 1.5"
    source.grouping = "case"
    for record in source.records:
        match = re.match(r"c_(?P<case>\d+)_(?:v_\(video_(?P<video>\d+))?", record.path.name)
        if match:
            record.group = f"glenda-case-{match['case']}"
            if match["video"]:  # the healthy frames have a video ID but no case ID
                record.linked_ids = (f"glenda-video-{match['video']}",)
    return source


def _read_version_1_0(tree: FileTree) -> SourceDataset | None:
    """Read the frames, which have one mask file per lesion."""
    frames = tree.match_paths(_FRAME_PATTERN)
    if not frames:
        return None
    lesions_by_frame = defaultdict(list)
    for file, match in tree.match_paths(_MASK_PATTERN):
        lesions_by_frame[match["sequence"], match["frame"]].append((match["class_name"], tree.root / file))
    mask_classes = (BACKGROUND, *sorted({name for lesions in lesions_by_frame.values() for name, _ in lesions}))
    source = SourceDataset("GLENDA 1.0", grouping="video", mask_classes=mask_classes if lesions_by_frame else ())
    # The healthy frames are a separate download. They get empty masks so that they can be merged with version 1.5.
    has_masks = bool(lesions_by_frame) or all(match["label"] == "no_pathology" for _, match in frames)
    for file, match in frames:
        label = match["label"]
        record = SourceRecord.from_file(tree, file, labels=(label,), group=f"glenda-video-{match['video']}")
        lesions = lesions_by_frame.get((match["sequence"], match["frame"]), []) if label == "pathology" else []
        if match["annotated"] and not lesions:
            source.problems.append(f"{record.name} has no mask in pathology/annotations. Add it.")
            continue
        # Unannotated frames of a pathology sequence do contain lesions, so an empty mask would be wrong.
        if has_masks and (lesions or label == "no_pathology"):
            lesion_files = [(mask_classes.index(name), path) for name, path in lesions]
            record.mask_reader = partial(merge_binary_masks, lesion_files)
        source.records.append(record)
    return source
