"""Checks that stop `prepare` before it creates a dataset that leaks or cannot be evaluated."""

from collections.abc import Sequence
from pathlib import Path

from endosynth.errors import InputError
from endosynth.preparation.convert import ConvertedFrame
from endosynth.preparation.sources.records import SourceDataset


def check_no_repeated_files(sources: Sequence[SourceDataset]) -> None:
    """Reject a file that is in two sources, as when a directory is passed together with its table of patients."""
    source_by_path: dict[Path, SourceDataset] = {}
    for source in sources:
        for record in source.records:
            first_source = source_by_path.setdefault(record.path.parent.resolve() / record.path.name, source)
            if first_source is not source:
                raise InputError(
                    f"{record.path} is in two inputs, {first_source.name} and {source.name}. Pass it only once: a "
                    "table already includes the files that it lists."
                )


def check_test_annotations(test_sources: Sequence[SourceDataset], training_sources: Sequence[SourceDataset]) -> None:
    """Reject test data that lacks the masks or classes of the training data."""
    training_labels = {label for source in training_sources for record in source.records for label in record.labels}
    has_training_masks = any(source.mask_classes for source in training_sources)
    for source in test_sources:
        if has_training_masks and not source.mask_classes:
            raise InputError(f"The test data {source.name} has no masks, but the training data has. Add its masks.")
        test_labels = {label for record in source.records for label in record.labels}
        if training_labels and not has_training_masks and test_labels.isdisjoint(training_labels):
            raise InputError(
                f"The test data {source.name} has none of the training data's classes "
                f"({', '.join(sorted(training_labels))}). Use the same names for its directories or labels."
            )


def check_filter_keeps_classes(training_frames: Sequence[ConvertedFrame]) -> None:
    """Reject a quality filter that flags a whole class, which suggests an unusual modality such as fluorescence."""
    kept_labels = {frame.record.labels for frame in training_frames if not frame.quality_issue}
    lost_labels = {frame.record.labels for frame in training_frames} - kept_labels
    is_single_label = all(len(frame.record.labels) == 1 for frame in training_frames)
    if not kept_labels:
        subject = "no training frame"
    elif lost_labels and is_single_label:
        subject = f"no training frame of the class {min(lost_labels)[0]}"
    else:
        return
    issues = sorted({frame.quality_issue for frame in training_frames if frame.record.labels in lost_labels})
    raise InputError(
        f"The quality filter leaves {subject} ({', '.join(issues)}). Check the data, or run `endosynth prepare` "
        "with --no-filter."
    )
