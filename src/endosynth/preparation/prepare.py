"""The `prepare` command: read, clean, group and split real data."""

__lazy_modules__ = ["endosynth.preparation.quality.classifier"]

import logging
from collections.abc import Mapping, Sequence
from itertools import chain
from pathlib import Path
from typing import Any

from endosynth.data.dataset import INFO_FILE, Dataset, DatasetInfo, is_dataset
from endosynth.data.provenance import PrepareProvenance
from endosynth.errors import InputError
from endosynth.io.file_tree import MAX_UNPACKED_GB, FileTree
from endosynth.io.names import is_known_id, parse_split_name
from endosynth.io.records import read_record, write_record
from endosynth.preparation.convert import ConvertedFrame, convert_sources
from endosynth.preparation.cutouts import write_cutouts
from endosynth.preparation.excluded_frames import store_excluded_frames
from endosynth.preparation.frame_splits import SplitAssignment, split_frames
from endosynth.preparation.grouping.groups import find_groups
from endosynth.preparation.inputs import create_dataset_directory, extract_archives, read_inputs
from endosynth.preparation.quality.classifier import apply_learned_filter
from endosynth.preparation.report_files import write_report_files
from endosynth.preparation.results import SUMMARY_FILE, PreparationSummary, PrepareResult
from endosynth.preparation.settings import DEFAULT_SIZE, PrepareSettings
from endosynth.preparation.sources.class_names import apply_class_map, list_box_classes, unify_class_names
from endosynth.preparation.sources.generic.directory_names import group_by_source_names
from endosynth.preparation.sources.records import UNKNOWN_CENTER, SourceDataset
from endosynth.preparation.state import PreparationState
from endosynth.preparation.summary import summarize_preparation
from endosynth.preparation.unlabeled_frames import list_unlabeled_inputs, read_unlabeled_sources, store_unlabeled_frames
from endosynth.preparation.validation import check_filter_keeps_classes, check_no_repeated_files, check_test_annotations
from endosynth.progress import format_count, track
from endosynth.report.result import command

logger = logging.getLogger(__name__)

_POLYPGEN_V1_UNKNOWN_CENTER = "sequences"  # what release 0.1.0 stored for PolypGen's video frames


@command
def prepare(
    data: str | Path | Sequence[str | Path],
    out: str | Path,
    *,
    seed: int = 0,
    test: str | Path | None = None,
    unlabelled: str | Path | Sequence[str | Path] | None = None,
    quality_examples: str | Path | None = None,
    size: int | None = None,
    fps: float = 1.0,
    clean: bool = True,
    filter: bool = True,
    split: bool = True,
    folds: int | None = None,
    fold: int | None = None,
    hold_out: str | None = None,
    patient_folders: bool = False,
    cutouts: bool = False,
    skip_bad: bool = False,
    max_unpacked_gb: float = MAX_UNPACKED_GB,
    layout: str | None = None,
    group_column: str | None = None,
    group_pattern: str | None = None,
    class_map: str | Mapping[str, str] | None = None,
    crop: str | Sequence[int] | None = None,
    device: str | None = None,
) -> PrepareResult:
    """Convert raw data into a cleaned dataset with train, val and test splits that share no group of frames.

    Repeating a finished call returns the stored result. An interrupted call restarts and writes the same output.

    Args:
        data: One or more directories, zip files, tables, videos or prepared datasets. Each input is one center.
        out: The output directory.
        seed: The seed for splitting and for training the quality filter.
        test: A separate input to use as the test split.
        unlabelled: One or more inputs with frames or videos that have no annotations, for training only. They are
            never scored on. Those that share a patient, a video or a view with held-out frames are not trained on.
        quality_examples: A directory with `good` and `bad` subdirectories of frames. A classifier trained on them
            replaces the fixed quality rules.
        size: The maximum length in pixels of a stored frame's longer side. The default is 512, except that frames
            of a prepared dataset keep their size. Frames are never enlarged.
        fps: The number of frames to sample from each second of video.
        clean: Whether to crop frames to the field of view, and remove burned-in text and insets.
        filter: Whether to exclude low-quality frames from the train split.
        split: Whether to create val and test splits. If False, all frames are in the train split.
        folds: The number of cross-validation folds. Predefined folds are used if the data has that many.
        fold: The fold, from 1, that is the test split. The default is the first.
        hold_out: The name of the center that is the test split.
        patient_folders: Whether each innermost directory is one patient.
        cutouts: Whether to add copies of training frames that are black except for one or two mask classes.
        skip_bad: Whether to exclude invalid files instead of raising an error.
        max_unpacked_gb: The maximum extracted size of a zip file, in gigabytes.
        layout: The layout of the inputs, such as "coco", "class-directories" or "patient-directories". The default
            is to detect it.
        group_column: The table column that identifies the patient, or "none" if no unrecognized column does.
        group_pattern: A regular expression whose first capture group, in the path of a file within its input, is
            the file's group. "none" turns off the detection of IDs in file names.
        class_map: New class names by old name, or text such as "a=b,c=b". Classes with the same new name are
            merged. The new names "background" and "ignore" remove a class.
        crop: The (left, top, right, bottom) pixel coordinates of the part of each input frame to keep.
        device: "cpu", "cuda", "cuda:N" or "mps". The default is CUDA if it is available, and otherwise the CPU.

    Raises:
        InputError: If the options conflict, the data is invalid, or `out` contains the output of a different job.
    """
    options = {
        "seed": seed,
        "size": size,
        "fps": fps,
        "clean": clean,
        "filter": filter,
        "split": split,
        "folds": folds,
        "fold": fold,
        "hold_out": hold_out,
        "patient_folders": patient_folders,
        "cutouts": cutouts,
        "skip_bad": skip_bad,
        "max_unpacked_gb": max_unpacked_gb,
        "layout": layout,
        "group_column": group_column,
        "group_pattern": group_pattern,
        "class_map": class_map,
        "crop": crop,
    }
    settings = PrepareSettings.validate_input(options, "The configuration")
    return prepare_dataset(
        _list_paths(data),
        Path(out),
        settings,
        test_path=Path(test) if test else None,
        examples_path=Path(quality_examples) if quality_examples else None,
        unlabeled_paths=_list_paths(unlabelled or ()),
    )


def _list_paths(paths: str | Path | Sequence[str | Path]) -> list[Path]:
    return [Path(paths)] if isinstance(paths, str | Path) else [Path(path) for path in paths]


def prepare_dataset(
    data_paths: Sequence[Path],
    output_directory: Path,
    settings: PrepareSettings,
    *,
    test_path: Path | None = None,
    examples_path: Path | None = None,
    unlabeled_paths: Sequence[Path] = (),
) -> PrepareResult:
    """Run `prepare` with validated settings."""
    if not data_paths:
        raise InputError("No data was given. Pass a directory, zip file, table or video.")
    if test_path and (settings.folds or settings.hold_out or not settings.split):
        raise InputError("--test defines the test split. Remove --folds, --hold-out and --no-split.")
    if examples_path and not settings.filter:
        raise InputError("--quality-examples trains a quality filter. Remove --no-filter.")
    input_paths = [*data_paths, test_path] if test_path else data_paths
    trees = [FileTree.scan(path) for path in input_paths]
    examples_tree = FileTree.scan(examples_path) if examples_path else None
    digests = [tree.compute_digest() for tree in trees]
    job = settings.to_job() | {
        "test": digests[-1] if test_path else None,
        "data": digests[: len(data_paths)],
        "quality_examples": examples_tree.compute_digest() if examples_tree else None,
    }
    unlabeled_paths = list_unlabeled_inputs(unlabeled_paths, input_paths)
    unlabeled_trees = [FileTree.scan(path) for path in unlabeled_paths]
    if unlabeled_trees:
        job["unlabelled"] = [tree.compute_digest() for tree in unlabeled_trees]
    with create_dataset_directory(output_directory, "prepare", job) as temporary_directory:
        if not is_dataset(output_directory):
            trees = extract_archives(trees, temporary_directory, settings)
            sources_by_input = read_inputs(input_paths, trees, settings, strict=True)
            if examples_tree:
                (examples_tree,) = extract_archives([examples_tree], temporary_directory / "quality", settings)
                trees.append(examples_tree)
            if test_path:
                for source in sources_by_input[-1]:
                    source.is_test = True
            sources = list(chain.from_iterable(sources_by_input))
            unlabeled_sources = read_unlabeled_sources(unlabeled_paths, unlabeled_trees, temporary_directory, settings)
            _build_dataset(
                sources, unlabeled_sources, trees, examples_tree, output_directory, temporary_directory, settings, job
            )
        read_record(output_directory / INFO_FILE, DatasetInfo)  # rejects a newer format version
        summary = read_record(output_directory / SUMMARY_FILE, PreparationSummary)
        return PrepareResult(path=output_directory, **dict(summary))


def _build_dataset(
    sources: list[SourceDataset],
    unlabeled_sources: Sequence[SourceDataset],
    input_trees: Sequence[FileTree],
    examples_tree: FileTree | None,
    output_directory: Path,
    temporary_directory: Path,
    settings: PrepareSettings,
    job: dict[str, Any],
) -> None:
    mask_classes = _reconcile_sources(sources, settings)
    frames = convert_sources(sources, output_directory, settings, mask_classes)
    groups = find_groups(frames, output_directory)
    assignment = split_frames(frames, groups, settings)
    filter_score = None
    if examples_tree:
        filter_score = apply_learned_filter(
            frames,
            test_frames=_select_split(frames, assignment, "test"),
            examples_tree=examples_tree,
            dataset_directory=output_directory,
            temporary_directory=temporary_directory,
            settings=settings,
        )
    check_filter_keeps_classes(_select_split(frames, assignment, "train"))

    state = PreparationState(
        sources=sources, frames=frames, groups=groups, assignment=assignment, mask_classes=mask_classes
    )
    summary = summarize_preparation(state, settings, filter_score)
    write_report_files(output_directory, state, summary)
    store_unlabeled_frames(unlabeled_sources, state, output_directory, settings)
    excluded_count = store_excluded_frames(state, input_trees, output_directory, settings)
    rows = state.create_metadata_rows()
    has_cutouts = settings.cutouts or any(source.had_cutouts and not source.is_test for source in sources)
    if has_cutouts:
        training_rows = [row for row in rows if row["split"] == "train"]
        for row in track(training_rows, "Writing cut-outs"):
            rows += write_cutouts(output_directory, row, mask_classes)
    write_record(output_directory / SUMMARY_FILE, summary.model_copy(update={"excluded_frame_count": excluded_count}))

    size = settings.size or max(frame.size if frame.source.is_prepared else DEFAULT_SIZE for frame in frames)
    effective_settings = {"size": size, "clean": summary.cleaned, "cutouts": has_cutouts}
    info = DatasetInfo(
        classes=summary.classes,
        mask_classes=mask_classes,
        box_classes=list_box_classes(sources),
        grouping=summary.grouping,
        phantom=summary.phantom,
        made_by=PrepareProvenance.model_validate(job | effective_settings),
    )
    Dataset.create(output_directory, info, rows)


def _reconcile_sources(sources: list[SourceDataset], settings: PrepareSettings) -> tuple[str, ...]:
    """Make the classes, groups and splits of the sources consistent, and validate them. Return the mask classes."""
    test_sources = [source for source in sources if source.is_test]
    training_sources = [source for source in sources if not source.is_test]
    apply_class_map(sources, settings.class_map or {})
    mask_classes = unify_class_names(sources)
    group_by_source_names(sources, settings.to_read_options(strict=True).has_patient_directories)
    _split_by_source_names(training_sources)
    check_no_repeated_files(training_sources)
    check_test_annotations(test_sources, training_sources)
    if settings.cutouts and not mask_classes:
        raise InputError("--cutouts needs masks, but the data has none. Remove --cutouts.")
    for source in sources:
        _exclude_unlabeled_records(source)
        _resolve_unknown_centers(source, is_center_held_out=bool(settings.hold_out))
        heading = f"{source.name}: {format_count(len(source.records), 'file')}, read as {source.layout}"
        logger.info("%s", "\n".join([heading, *source.notes]))
    if not any(source.records or source.problems for source in sources):
        reasons = sorted({reason for source in sources for _, reason in source.excluded})
        raise InputError(f"Every file was excluded ({', '.join(reasons)}). Check --hold-out and --class-map.")
    return mask_classes


def _split_by_source_names(sources: Sequence[SourceDataset]) -> None:
    """If there are several sources, treat those with names such as `train` and `test` as those splits."""
    if len(sources) < 2:
        return
    for source in sources:
        source_split = parse_split_name(source.original_name)
        for record in source.records:
            record.split = record.split or source_split


def _exclude_unlabeled_records(source: SourceDataset) -> None:
    """Exclude files outside the class directories of a single-label dataset: they are unknown, not negatives."""
    if not source.layout.startswith("folders") or source.mask_classes:
        return
    label_sets = {record.labels for record in source.records if record.labels}
    if len(label_sets) > 1 and all(len(labels) == 1 for labels in label_sets):
        source.excluded += [(record.name, "no label") for record in source.records if not record.labels]
        source.records = [record for record in source.records if record.labels]


def _resolve_unknown_centers(source: SourceDataset, *, is_center_held_out: bool) -> None:
    """Mark missing centers as unknown. With --hold-out, exclude those frames: they may be from that center."""
    if not any(record.center for record in source.records):
        return
    for record in source.records:
        if not is_known_id(record.center) or record.center == _POLYPGEN_V1_UNKNOWN_CENTER:
            record.center = UNKNOWN_CENTER
    if is_center_held_out:
        source.excluded += [
            (record.name, "unknown center") for record in source.records if record.center == UNKNOWN_CENTER
        ]
        source.records = [record for record in source.records if record.center != UNKNOWN_CENTER]


def _select_split(frames: Sequence[ConvertedFrame], assignment: SplitAssignment, split: str) -> list[ConvertedFrame]:
    return [frame for frame, frame_split in zip(frames, assignment.splits, strict=True) if frame_split == split]
