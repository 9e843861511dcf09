"""The converted, grouped and split frames of one `prepare` job, and the metadata table that follows from them."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np

from endosynth.preparation.convert import ConvertedFrame
from endosynth.preparation.frame_splits import SplitAssignment
from endosynth.preparation.grouping.groups import FrameGroups
from endosynth.preparation.sources.records import SourceDataset
from endosynth.preparation.splitting import TEST_OVERLAP

TEST_OVERLAP_REASON = "overlaps the test split"
_INVALID_FILE_REASON = "cannot be used"


class Exclusion(NamedTuple):
    source_name: str
    subject: str  # the name of the file or frame, or the error message of an invalid file
    reason: str


@dataclass(frozen=True, kw_only=True)
class PreparationState:
    sources: Sequence[SourceDataset]
    frames: Sequence[ConvertedFrame]
    groups: FrameGroups
    assignment: SplitAssignment
    mask_classes: tuple[str, ...]

    @cached_property
    def exclusion_reasons(self) -> list[str]:
        """The reason why each frame is excluded, or "".

        Low-quality frames are excluded only from training, because they also occur in clinical use.
        """
        reasons = []
        for frame, split in zip(self.frames, self.assignment.splits, strict=True):
            if split == TEST_OVERLAP:
                reasons.append(TEST_OVERLAP_REASON)
            elif split == "train":
                reasons.append(frame.quality_issue)
            else:
                reasons.append("")
        return reasons

    @cached_property
    def included_indices(self) -> np.ndarray:
        return np.flatnonzero([not reason for reason in self.exclusion_reasons])

    def get_split_indices(self, split: str) -> np.ndarray:
        """Return the indices of the included frames of `split`."""
        return self.included_indices[self.assignment.splits[self.included_indices] == split]

    def list_exclusions(self) -> list[Exclusion]:
        """Return the invalid files, the files that were not read, and the excluded frames, in that order."""
        exclusions = []
        for source in self.sources:
            exclusions += [Exclusion(source.name, problem, _INVALID_FILE_REASON) for problem in source.problems]
        for source in self.sources:
            exclusions += [Exclusion(source.name, name, reason) for name, reason in source.excluded]
        for frame, reason in zip(self.frames, self.exclusion_reasons, strict=True):
            if reason:
                exclusions.append(Exclusion(frame.source.name, frame.record.name, reason))
        return exclusions

    def create_metadata_rows(self) -> list[dict[str, str]]:
        """Return the `metadata.csv` row of each included frame. Group numbers replace patient IDs."""
        keeps_group_names = len(self.sources) == 1 and all(frame.has_prepared_group for frame in self.frames)
        has_centers = len(self.sources) > 1 or any(frame.record.center for frame in self.frames)
        rows = []
        for index in self.included_indices:
            frame = self.frames[index]
            row = frame.to_metadata_row()
            row["group"] = frame.record.group if keeps_group_names else f"g{self.groups.group_ids[index]:05d}"
            row["split"] = self.assignment.splits[index]
            if frame.quality_issue:
                row["quality"] = frame.quality_issue
            if has_centers:
                row["centre"] = frame.center
            if self.assignment.folds is not None:
                row["fold"] = str(self.assignment.folds[index])
            rows.append(row)
        return rows
