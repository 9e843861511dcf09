"""Cholec80 and the datasets derived from its videos: CholecT45, CholecT50 and CholecSeg8k."""

import json
import re
from bisect import bisect_right
from collections import defaultdict
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace
from functools import cache, partial
from pathlib import Path
from typing import Any, Self

import numpy as np

from endosynth.data.dataset import IGNORE_INDEX
from endosynth.io.annotations import BACKGROUND, LabeledBox
from endosynth.io.file_tree import FileTree, read_text_lines, translate_parse_errors
from endosynth.io.images import read_image
from endosynth.io.names import normalize_name, split_camel_case
from endosynth.preparation.sources.records import SourceDataset, SourceRecord

# The test videos of each official CholecT45 fold. CholecT50 adds the last video of each.
_VIDEOS_BY_FOLD = {
    1: (79, 2, 51, 6, 25, 14, 66, 23, 50, 111),
    2: (80, 32, 5, 15, 40, 47, 26, 48, 70, 96),
    3: (31, 57, 36, 18, 52, 68, 10, 8, 73, 103),
    4: (42, 29, 60, 27, 65, 75, 22, 49, 12, 110),
    5: (78, 43, 62, 35, 74, 1, 56, 4, 13, 92),
}
# The datasets number and spell the phases differently, so phases are matched by normalized name.
_CANONICAL_PHASES = {
    "preparation": "preparation",
    "calottriangledissection": "calot triangle dissection",
    "carlottriangledissection": "calot triangle dissection",
    "clippingcutting": "clipping and cutting",
    "clippingandcutting": "clipping and cutting",
    "gallbladderdissection": "gallbladder dissection",
    "gallbladderpackaging": "gallbladder packaging",
    "cleaningcoagulation": "cleaning and coagulation",
    "cleaningandcoagulation": "cleaning and coagulation",
    "gallbladderretraction": "gallbladder extraction",
    "gallbladderextraction": "gallbladder extraction",
}
_CHOLECSEG8K_CLASS_BY_GRAY_VALUE = {
    50: BACKGROUND,
    11: "abdominal wall",
    21: "liver",
    13: "gastrointestinal tract",
    12: "fat",
    31: "grasper",
    23: "connective tissue",
    24: "blood",
    25: "cystic duct",
    32: "L-hook",
    22: "gallbladder",
    33: "hepatic vein",
    5: "liver ligament",
}
_PHASE_FILE_PATTERN = r"phase_annotations/video(\d+)-phase\.txt"
_CHOLEC80_FRAME_RATE = 25  # the extracted frames of Cholec80 and CholecT45 are one second apart

# Fields of a CholecT50 instance vector. A value of -1 means absent.
_TRIPLET_FIELD = 0
_INSTRUMENT_FIELD = 1
_BOX_FIELDS = slice(3, 7)
_PHASE_FIELD = 14


@dataclass(frozen=True)
class _Timeline:
    """A Cholec80 annotation file, which has one row per frame. Only rows that differ from the previous one are kept."""

    columns: list[str]
    start_frames: list[int]
    rows: list[list[str]]

    @classmethod
    def read(cls, path: Path) -> Self:
        with translate_parse_errors(path, "Cholec80 annotations"):
            header, *rows = (line.split() for line in read_text_lines(path))
            changes = [row for index, row in enumerate(rows) if index == 0 or row[1:] != rows[index - 1][1:]]
            if not changes or any(len(row) != len(header) for row in changes):
                raise ValueError("its rows do not match its header")
            return cls(
                columns=header[1:],
                start_frames=[int(row[0]) for row in changes],
                rows=[row[1:] for row in changes],
            )

    def get_row(self, frame_index: int) -> list[str]:
        """Return the last row at or before `frame_index`, which may be past the end of the file."""
        return self.rows[max(0, bisect_right(self.start_frames, frame_index) - 1)]

    def get_phase(self, frame_index: int) -> str:
        return _canonicalize_phase(self.get_row(frame_index)[0])


def read_cholec80(tree: FileTree) -> SourceDataset | None:
    """Read Cholec80 (Twinanda et al., 2017), with phases as labels and tools in the prompt.

    It has either `videos/video01.mp4` or, at one frame per second, `frames/video01/video01_000001.png`.
    """
    matches = tree.match_paths(r"videos/video(?P<video>\d+)\.mp4")
    matches = matches or tree.match_paths(r"frames/video(?P<video>\d+)/video\d+_(?P<frame>\d+)\.(?:png|jpe?g)")
    phase_files = _find_files_by_video(tree, _PHASE_FILE_PATTERN)
    if not matches or not phase_files:
        return None
    tool_files = _find_files_by_video(tree, r"tool_annotations/video(\d+)-tool\.txt")
    read_timeline = cache(_Timeline.read)
    source = SourceDataset("Cholec80", grouping="video")
    for file, match in matches:
        video_id = int(match["video"])
        record = SourceRecord.from_file(tree, file, group=_format_group_id(video_id))
        if video_id not in phase_files:
            source.problems.append(f"{record.name} has no file in phase_annotations. Add it, or remove the video.")
            continue
        tools = read_timeline(tool_files[video_id]) if video_id in tool_files else None
        annotate_frame = partial(_annotate_cholec80_frame, read_timeline(phase_files[video_id]), tools)
        if "frame" in match.groupdict():
            source.records.append(annotate_frame(record, _CHOLEC80_FRAME_RATE * (int(match["frame"]) - 1)))
        else:
            source.records.append(replace(record, annotate_frame=annotate_frame))
    return source


def read_cholect45(tree: FileTree) -> SourceDataset | None:
    """Read CholecT45 (Nwoye et al., 2022): `data/VID01/000000.png`, `triplet/VID01.txt` and `dict/triplet.txt`.

    CholecT45 has no phase labels. They are read from Cholec80's `phase_annotations` if that is next to `data`.
    """
    label_files = _find_files_by_video(tree, r"triplet/VID(\d+)\.txt")
    frames_by_video = _find_frames_by_video(tree, "data")
    if not label_files or not frames_by_video:
        return None
    triplet_names = _read_cholect45_triplet_names(tree.root / "dict" / "triplet.txt")
    phase_files = _find_files_by_video(tree, _PHASE_FILE_PATTERN)
    source = SourceDataset("CholecT45", grouping="video")
    for video_id, frames in frames_by_video.items():
        if video_id not in label_files:
            source.problems.append(f"triplet/VID{video_id:02d}.txt is missing. Add it, or remove that video's frames.")
            continue
        phases = _Timeline.read(phase_files[video_id]) if video_id in phase_files else None
        with translate_parse_errors(label_files[video_id], "CholecT45 labels"):
            rows = [list(map(int, line.split(","))) for line in read_text_lines(label_files[video_id])]
            flags_by_frame = {row[0]: row[1:] for row in rows}
            for frame_index, record in frames:
                if frame_index not in flags_by_frame:
                    source.excluded.append((record.name, "not annotated"))
                    continue
                phase = phases.get_phase(_CHOLEC80_FRAME_RATE * frame_index) if phases else ""
                triplet_ids = [triplet_id for triplet_id, flag in enumerate(flags_by_frame[frame_index]) if flag]
                source.records.append(_annotate_triplets(record, video_id, triplet_ids, triplet_names, phase))
    return source


def read_cholect50(tree: FileTree) -> SourceDataset | None:
    """Read CholecT50 (Nwoye et al., 2022): `videos/VID01/000000.png` and `labels/VID01.json`."""
    label_files = _find_files_by_video(tree, r"labels/VID(\d+)\.json")
    frames_by_video = _find_frames_by_video(tree, "videos")
    if not label_files or not frames_by_video:
        return None
    source = SourceDataset("CholecT50", grouping="video")
    for video_id, frames in frames_by_video.items():
        if video_id not in label_files:
            source.problems.append(f"labels/VID{video_id:02d}.json is missing. Add it, or remove that video's frames.")
            continue
        with translate_parse_errors(label_files[video_id], "CholecT50 labels"):
            content = json.loads(label_files[video_id].read_bytes())
            triplet_names = _parse_cholect50_categories(content, "triplet")
            instrument_names = _parse_cholect50_categories(content, "instrument")
            phase_names = _parse_cholect50_categories(content, "phase")
            for frame_index, record in frames:
                instances = content["annotations"].get(str(frame_index))
                if instances is None:  # unlike an empty list, which means that the frame has no triplet
                    source.excluded.append((record.name, "not annotated"))
                    continue
                record.boxes = _parse_cholect50_boxes(instances, instrument_names)
                phase_ids = _get_present_values(instances, _PHASE_FIELD)
                phase = _canonicalize_phase(phase_names[phase_ids[0]]) if phase_ids else ""
                triplet_ids = _get_present_values(instances, _TRIPLET_FIELD)
                source.records.append(_annotate_triplets(record, video_id, triplet_ids, triplet_names, phase))
    return source


def read_cholecseg8k(tree: FileTree) -> SourceDataset | None:
    """Read CholecSeg8k (Hong et al., 2020): `video01/video01_00080/frame_80_endo.png` and its watershed mask."""
    matches = tree.match_paths(r"(?:.*/)?frame_\d+_endo(?P<mask_suffix>_\w*mask)?\.png")
    if not matches or len(matches) < len(tree.images):
        return None
    mask_classes = tuple(_CHOLECSEG8K_CLASS_BY_GRAY_VALUE.values())
    source = SourceDataset("CholecSeg8k", grouping="video", mask_classes=mask_classes, prompts_from_masks=True)
    for file, match in matches:
        if match["mask_suffix"]:
            continue
        record = SourceRecord.from_file(tree, file)
        mask_file = file.with_name(f"{file.stem}_watershed_mask.png")
        if not (tree.root / mask_file).is_file():
            source.problems.append(f"{record.name} has no mask. Add {mask_file.name}.")
            continue
        record.mask_reader = partial(_read_cholecseg8k_mask, tree.root / mask_file, tree.get_display_name(mask_file))
        video_match = re.search(r"video(\d+)", record.name)
        if video_match:
            record.group = _format_group_id(int(video_match[1]))
        source.records.append(record)
    return source


def _format_group_id(video_id: int) -> str:
    """All Cholec datasets use the same group IDs, so that a video stays in one split when they are merged."""
    return f"cholec-{video_id}"


def _canonicalize_phase(name: str) -> str:
    return _CANONICAL_PHASES.get(normalize_name(name), name)


def _find_files_by_video(tree: FileTree, pattern: str) -> dict[int, Path]:
    return {int(match[1]): tree.root / file for file, match in tree.match_paths(pattern)}


def _find_frames_by_video(tree: FileTree, directory_name: str) -> dict[int, list[tuple[int, SourceRecord]]]:
    """Return the (frame index, record) pairs of each video."""
    frames_by_video = defaultdict(list)
    for file, match in tree.match_paths(rf"{directory_name}/VID(\d+)/(\d+)\.(?:png|jpe?g)"):
        frames_by_video[int(match[1])].append((int(match[2]), SourceRecord.from_file(tree, file)))
    return frames_by_video


def _annotate_cholec80_frame(
    phases: _Timeline, tools: _Timeline | None, record: SourceRecord, frame_index: int
) -> SourceRecord:
    phase = phases.get_phase(frame_index)
    tool_names = []
    if tools:
        flags = zip(tools.columns, tools.get_row(frame_index), strict=True)
        tool_names = [split_camel_case(name).lower() for name, flag in flags if flag == "1"]
    prompt = _format_prompt(" and ".join(tool_names), phase)
    return replace(record, labels=(phase,), texts=(prompt,), columns={"phase": phase})


def _annotate_triplets(
    record: SourceRecord, video_id: int, triplet_ids: Iterable[int], triplet_names: Mapping[int, str], phase: str
) -> SourceRecord:
    """Use the triplets as labels, and build a prompt such as `hook dissect cystic duct in preparation`."""
    labels = tuple(triplet_names[triplet_id] for triplet_id in sorted(set(triplet_ids)))
    actions = [" ".join(word for word in label.split(",") if not word.startswith("null")) for label in labels]
    prompt = _format_prompt(" and ".join(actions).replace("_", " "), phase)
    return replace(
        record,
        labels=labels,
        texts=(prompt,) if prompt else (),
        group=_format_group_id(video_id),
        fold=next((fold for fold, video_ids in _VIDEOS_BY_FOLD.items() if video_id in video_ids), None),
        columns={"phase": phase} if phase else {},
    )


def _format_prompt(activity: str, phase: str) -> str:
    return " in ".join(part for part in (activity, phase) if part)


def _read_cholect45_triplet_names(path: Path) -> dict[int, str]:
    with translate_parse_errors(path, "the CholecT45 triplet list"):
        entries = [line.split(":") for line in read_text_lines(path)]
        return {int(triplet_id): name for triplet_id, name in entries}


def _parse_cholect50_categories(content: dict[str, Any], category_type: str) -> dict[int, str]:
    return {int(category_id): str(name) for category_id, name in content["categories"][category_type].items()}


def _parse_cholect50_boxes(instances: list[list[Any]], instrument_names: Mapping[int, str]) -> tuple[LabeledBox, ...]:
    boxes = []
    for instance in instances:
        left, top, width, height = instance[_BOX_FIELDS]
        instrument_id = instance[_INSTRUMENT_FIELD]
        if instrument_id >= 0 and width > 0:
            boxes.append(LabeledBox(instrument_names[instrument_id], left, top, left + width, top + height))
    return tuple(boxes)


def _get_present_values(instances: list[list[Any]], field_index: int) -> list[int]:
    return [instance[field_index] for instance in instances if instance[field_index] >= 0]


def _read_cholecseg8k_mask(path: Path, name: str, _shape: tuple[int, int]) -> np.ndarray:
    lookup_table = np.full(256, IGNORE_INDEX, np.uint8)
    lookup_table[list(_CHOLECSEG8K_CLASS_BY_GRAY_VALUE)] = range(len(_CHOLECSEG8K_CLASS_BY_GRAY_VALUE))
    return lookup_table[read_image(path, name)[..., 0]]
