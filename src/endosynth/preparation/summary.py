"""Computation of the statistics in `prepare.json`."""

from collections import Counter

import numpy as np

from endosynth.data.dataset import SEPARATOR
from endosynth.io.names import deduplicate_names
from endosynth.preparation.results import (
    LESION_SIZE_BIN_EDGES,
    PreparationSummary,
    QualityFilterScore,
    ShortcutCheck,
    SplitCounts,
)
from endosynth.preparation.settings import PrepareSettings
from endosynth.preparation.shortcut_check import run_shortcut_check
from endosynth.preparation.sources.records import SourceDataset
from endosynth.preparation.splitting import SPLIT_FRACTIONS
from endosynth.preparation.state import TEST_OVERLAP_REASON, PreparationState


def summarize_preparation(
    state: PreparationState, settings: PrepareSettings, filter_score: QualityFilterScore | None
) -> PreparationSummary:
    included_frames = [state.frames[index] for index in state.included_indices]
    included_group_ids = state.groups.group_ids[state.included_indices]
    is_duplicate = state.groups.nearest_duplicates >= 0
    histograms = {}
    if state.mask_classes:
        histograms = {split: _compute_lesion_size_histogram(state, split) for split in SPLIT_FRACTIONS}
    return PreparationSummary(
        layouts=deduplicate_names(source.layout for source in state.sources),
        center_count=len({frame.center for frame in included_frames}),
        input_frame_count=len(state.frames),
        images=len(included_frames),
        groups=len(set(included_group_ids)),
        largest_group_size=int(np.bincount(included_group_ids).max()),
        grouping=state.groups.grouping,
        split_description=state.assignment.description,
        splits={split: _count_split(state, split) for split in SPLIT_FRACTIONS},
        classes=tuple(sorted({label for frame in included_frames for label in frame.record.labels})),
        mask_classes=state.mask_classes,
        lesion_size_histograms=histograms,
        cleaned=all(_is_cleaned(source, settings) for source in state.sources),
        text_frame_count=sum(frame.had_text for frame in state.frames),
        duplicate_count=int(is_duplicate.sum()),
        cross_source_duplicate_count=int((is_duplicate & state.groups.is_in_multiple_sources).sum()),
        overlap_count=int((state.groups.overlap_partners >= 0).sum()),
        test_overlap_count=state.exclusion_reasons.count(TEST_OVERLAP_REASON),
        left_out=Counter(exclusion.reason for exclusion in state.list_exclusions()),
        shortcut_check=_check_border_shortcut(state, settings.seed),
        quality_filter=filter_score,
        phantom=any(source.is_phantom for source in state.sources),
        notes=tuple(note for source in state.sources for note in source.notes),
    )


def _is_cleaned(source: SourceDataset, settings: PrepareSettings) -> bool:
    if source.is_prepared:
        return not source.is_uncleaned
    return settings.clean


def _count_split(state: PreparationState, split: str) -> SplitCounts:
    indices = state.get_split_indices(split)
    frames = [state.frames[index] for index in indices]
    return SplitCounts(
        images=len(frames),
        groups=len(set(state.groups.group_ids[indices])),
        labels=Counter(label for frame in frames for label in frame.record.labels),
        mask_classes=Counter(state.mask_classes[class_id] for frame in frames for class_id in frame.mask_class_ids),
        poor_quality=sum(bool(frame.quality_issue) for frame in frames),
    )


def _compute_lesion_size_histogram(state: PreparationState, split: str) -> tuple[int, ...]:
    fractions = [state.frames[index].lesion_fraction for index in state.get_split_indices(split)]
    counts, _ = np.histogram([fraction for fraction in fractions if fraction > 0], LESION_SIZE_BIN_EDGES)
    return tuple(counts.tolist())


def _check_border_shortcut(state: PreparationState, seed: int) -> ShortcutCheck | None:
    """Run the shortcut check without the test split. Each combination of labels is one class."""
    indices = np.concatenate([state.get_split_indices("train"), state.get_split_indices("val")])
    frames = [state.frames[index] for index in indices]
    return run_shortcut_check(
        input_features=np.array([frame.input_border_features for frame in frames]),
        stored_features=np.array([frame.stored_border_features for frame in frames]),
        labels=[SEPARATOR.join(sorted(frame.record.labels)) for frame in frames],
        group_ids=state.groups.group_ids[indices],
        seed=seed,
    )
