"""Groups from file names: IDs such as the `v01` of `v01_002075.jpg`, or the matches of --group-pattern."""

import re
from collections import Counter
from collections.abc import Sequence

from endosynth.io.file_tree import IMAGE_SUFFIXES, VIDEO_SUFFIXES
from endosynth.io.names import decode_file_name
from endosynth.preparation.sources.records import Grouping, SourceDataset, SourceRecord, get_weakest_grouping

_GROUPING_BY_WORD: dict[str, Grouping] = {
    **dict.fromkeys(("patient", "subject"), "patient"),
    **dict.fromkeys(("case", "procedure", "exam"), "case"),
    **dict.fromkeys(("video", "vid", "sequence", "seq"), "video"),
}
_NAMED_ID = re.compile(rf"(?<![a-z])({'|'.join(_GROUPING_BY_WORD)})[\W_]*\d+", re.IGNORECASE)
_PREFIX_AND_FRAME_NUMBER = re.compile(r"(?P<prefix>.*?\d.*?)[ _-]+(?:(?:frame|img|f)[ _-]?)?\d+", re.IGNORECASE)
_UUID = re.compile(r"[0-9a-f]{8}(-[0-9a-f]{4}){3}-[0-9a-f]{12}", re.IGNORECASE)
_HASH_OR_UUID = re.compile(r"[0-9a-f-]{12,}", re.IGNORECASE)
_NON_VIDEO_PREFIX = re.compile(
    r"(batch|cam(era)?|cent(er|re)|site|class|grade|type|fold|part|set|seed)[\W_]*\d+|c\d_.*", re.IGNORECASE
)
_NNUNET_CHANNEL_SUFFIX = "_0000"
_ROBOFLOW_STEM = re.compile(r"(?P<original>.+?)(_[a-z]{3,4})?\.rf\.[0-9a-z]+", re.IGNORECASE)


def assign_file_name_groups(source: SourceDataset) -> None:
    """Group the records without a group by an ID that several file names share.

    A prefix that is not an ID only merges groups, whereas an overlooked ID would put one video in several splits.
    """
    records = [
        record
        for record in source.records
        if not record.group and record.path.suffix.lower() in IMAGE_SUFFIXES | VIDEO_SUFFIXES
    ]
    stems = [_link_augmented_copies(record) for record in records]
    if all(stem.endswith(_NNUNET_CHANNEL_SUFFIX) for stem in stems):
        stems = [stem.removesuffix(_NNUNET_CHANNEL_SUFFIX) for stem in stems]
    grouping, ids = _find_named_ids(stems)
    if not _has_repeated_id(ids):
        grouping = "video"
        ids = _find_video_prefixes(stems, records)
    if not _has_repeated_id(ids):
        return
    has_other_groups = any(record.group for record in source.records)
    source.grouping = get_weakest_grouping([grouping, source.grouping]) if has_other_groups else grouping
    for record, group_id in zip(records, ids, strict=True):
        record.group = group_id
    example = next(record for record in records if record.group)
    source.notes.append(
        f"File names give the {grouping}, such as {example.group} in {example.name}. To change this, pass "
        "--group-pattern REGEX or --group-pattern none."
    )


def apply_group_pattern(source: SourceDataset, pattern: str) -> None:
    """Set each record's group to the first capture group of `pattern` in its path, or to the whole match."""
    regex = re.compile(pattern)
    matched_records = []
    for record in source.records:
        match = regex.search(record.name)
        group_id = match[min(1, regex.groups)] if match else ""
        if group_id:
            record.group = group_id
            matched_records.append(record)
        else:
            source.problems.append(f"{record.name} does not match --group-pattern {pattern}. Correct the pattern.")
    source.records = matched_records
    source.grouping = "case"


def _link_augmented_copies(record: SourceRecord) -> str:
    """Link Roboflow's augmented copies of one image, and return the stem of the original file."""
    stem = decode_file_name(record.path.stem)
    match = _ROBOFLOW_STEM.fullmatch(stem)
    if match is None:
        return stem
    record.linked_ids += (f"roboflow {match['original']}",)
    return match["original"]


def _find_named_ids(stems: Sequence[str]) -> tuple[Grouping, list[str]]:
    """Return the coarsest ID such as `patient7` in each stem, or "", and the weakest grouping among them."""
    words = list(_GROUPING_BY_WORD)
    matches = [
        min(_NAMED_ID.finditer(stem), key=lambda match: words.index(match[1].lower()), default=None) for stem in stems
    ]
    grouping = get_weakest_grouping(_GROUPING_BY_WORD[match[1].lower()] for match in matches if match)
    return grouping, [match[0] if match else "" for match in matches]


def _find_video_prefixes(stems: Sequence[str], records: Sequence[SourceRecord]) -> list[str]:
    """Return the VIDEO of each stem of the form VIDEO_FRAME, or ""."""
    matches = [None if _UUID.fullmatch(stem) else _PREFIX_AND_FRAME_NUMBER.fullmatch(stem) for stem in stems]
    prefixes = [
        match["prefix"] if match and not _NON_VIDEO_PREFIX.fullmatch(match["prefix"]) else "" for match in matches
    ]
    distinct_prefixes = set(prefixes) - {""}
    label_sets = {record.labels for record in records}
    pairs = {(prefix, record.labels) for prefix, record in zip(prefixes, records, strict=True)}
    is_class_name = len(pairs) == len(label_sets) == len(distinct_prefixes)
    if len(distinct_prefixes) > 1 and not is_class_name:
        return prefixes
    return [prefix if _HASH_OR_UUID.fullmatch(prefix) else "" for prefix in prefixes]


def _has_repeated_id(ids: Sequence[str]) -> bool:
    return any(group_id and count > 1 for group_id, count in Counter(ids).items())
