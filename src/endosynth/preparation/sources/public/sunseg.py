"""SUN-SEG (Ji et al., 2022): `TrainDataset` and `Test{Easy,Hard}Dataset/{Seen,Unseen}`, with `Frame` and `GT`."""

from endosynth.io.file_tree import FileTree
from endosynth.preparation.sources.generic.class_lists import ClassList
from endosynth.preparation.sources.generic.mask_encoding import attach_mask_readers
from endosynth.preparation.sources.records import SourceDataset, SourceRecord

_SUBSET = r"(?P<subset>TrainDataset|Test(?:Easy|Hard)Dataset(?:/Seen|/Unseen)?)"
_CLIP_AND_STEM = r"(?P<clip>case(?P<case>\d+)[^/]*)/(?P<stem>[^/]+)\.(?:jpe?g|png)"


def read_sunseg(tree: FileTree) -> SourceDataset | None:
    frames = tree.match_paths(f"{_SUBSET}/Frame/{_CLIP_AND_STEM}")
    if not frames:
        return None
    mask_files = {match.groups(): file for file, match in tree.match_paths(f"{_SUBSET}/GT/{_CLIP_AND_STEM}")}
    source = SourceDataset("SUN-SEG", grouping="case")
    for file, match in frames:
        mask_file = mask_files.get(match.groups())
        if mask_file is None:
            source.problems.append(f"{tree.get_display_name(file)} has no mask. Add it to GT/{match['clip']}.")
            continue
        split = "train" if match["subset"].lower() == "traindataset" else "test"
        group = f"sun-case-{match['case']}"
        source.records.append(
            SourceRecord.from_file(tree, file, mask_path=tree.root / mask_file, split=split, group=group)
        )
    if any(match["subset"].lower().endswith("/seen") for _, match in frames):
        source.notes.append(
            "The `Seen` test sets share cases with TrainDataset, and the training frames of such cases are excluded. "
            "To train on them, move the `Seen` directories out of the input."
        )
    attach_mask_readers(source, ClassList(("polyp",)))
    return source
