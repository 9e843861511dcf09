"""The files that document a prepared dataset: two HTML reports, and CSV lists of excluded and duplicate frames."""

import csv
import io
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from endosynth.data.dataset import read_dataset_image
from endosynth.io.atomic import write_file
from endosynth.io.names import deduplicate_names
from endosynth.io.spreadsheets import escape_formula
from endosynth.preparation.results import PreparationSummary, create_report_view
from endosynth.preparation.state import TEST_OVERLAP_REASON, PreparationState
from endosynth.report.data_report import GallerySection, render_data_report, render_private_data_report
from endosynth.report.publication.writer import write_report
from endosynth.report.thumbnails import create_thumbnail, pad_to_square

_MAX_THUMBNAILS = 18
_THUMBNAIL_SIZE = 200
_EXCLUSION_COLUMNS = ("centre", "source", "reason")
_DUPLICATE_COLUMNS = ("centre", "source", "duplicate_of_centre", "duplicate_of", "shared")


def write_report_files(directory: Path, state: PreparationState, summary: PreparationSummary) -> None:
    """Write the files into the dataset's `directory`, which must still contain the images of the excluded frames."""
    _write_csv(directory / "left_out.csv", _EXCLUSION_COLUMNS, state.list_exclusions())
    _write_csv(directory / "duplicates.csv", _DUPLICATE_COLUMNS, _list_duplicates(state))
    private_page = render_private_data_report(
        notes=summary.notes,
        classes=summary.classes,
        mask_classes=summary.mask_classes[1:],
        sections=_create_gallery_sections(directory, state),
    )
    write_report(directory, lambda: render_data_report(create_report_view(summary)))
    write_file(directory / "private.html", private_page)


def _write_csv(path: Path, header: Sequence[str], rows: Sequence[Sequence[str]]) -> None:
    buffer = io.StringIO()
    writer = csv.writer(buffer, lineterminator="\n")
    writer.writerow(header)
    writer.writerows(map(escape_formula, row) for row in rows)
    write_file(path, buffer.getvalue())


def _list_duplicates(state: PreparationState) -> list[tuple[str, ...]]:
    partners_by_extent = {"whole": state.groups.nearest_duplicates, "part": state.groups.overlap_partners}
    rows: list[tuple[str, ...]] = []
    for extent, partners in partners_by_extent.items():
        for index in np.flatnonzero(partners >= 0).tolist():
            frame = state.frames[index]
            partner = state.frames[partners[index]]
            rows.append((frame.source.name, frame.record.name, partner.source.name, partner.record.name, extent))
    return rows


def _create_gallery_sections(directory: Path, state: PreparationState) -> list[GallerySection]:
    def create_section(title: str, indices: np.ndarray, partners: np.ndarray | None = None) -> GallerySection:
        """Show evenly spaced frames of `indices`, each next to the frame `partners[index]` if that is given."""
        stride = max(1, len(indices) // _MAX_THUMBNAILS)
        thumbnails = []
        for index in indices[::stride][:_MAX_THUMBNAILS]:
            frames = [state.frames[index]]
            if partners is not None:
                frames.append(state.frames[partners[index]])
            images = [
                pad_to_square(read_dataset_image(directory / frame.file_name), _THUMBNAIL_SIZE) for frame in frames
            ]
            thumbnails.append(create_thumbnail(images, " and ".join(frame.record.name for frame in frames)))
        return GallerySection(title=title, total_count=len(indices), thumbnails=thumbnails)

    sections = [create_section("Training frames as stored", state.get_split_indices("train"))]
    for reason in sorted(deduplicate_names(state.exclusion_reasons)):
        indices = np.flatnonzero([frame_reason == reason for frame_reason in state.exclusion_reasons])
        test_partners = _find_test_partners(state) if reason == TEST_OVERLAP_REASON else None
        sections.append(create_section(f"Excluded: {reason}", indices, test_partners))
    partners_by_title = {
        "Duplicates": state.groups.nearest_duplicates,
        "Overlapping frames": state.groups.overlap_partners,
    }
    for title, partners in partners_by_title.items():
        sections.append(create_section(title, np.flatnonzero(partners >= 0), partners))
    return [section for section in sections if section.total_count]


def _find_test_partners(state: PreparationState) -> np.ndarray:
    """Return, for each frame, the index of a test frame in the same group, or -1."""
    group_ids = state.groups.group_ids
    test_frame_by_group = {group_ids[index]: index for index in np.flatnonzero(state.assignment.splits == "test")}
    return np.array([test_frame_by_group.get(group_id, -1) for group_id in group_ids])
