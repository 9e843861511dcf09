"""Conversion of generated images, from any tool, into a dataset that is cleaned in the same way as real frames."""

__lazy_modules__ = ["endosynth.preparation.convert"]

import logging
from collections.abc import Mapping, Sequence
from pathlib import Path, PurePosixPath

from endosynth.data.dataset import DERIVED_ORIGINS, Dataset, DatasetInfo, is_dataset, write_png
from endosynth.data.provenance import GenerateProvenance, ImportProvenance, PrepareProvenance, TrainingDataRecord
from endosynth.imaging.watermark.metadata import SOURCE_TYPES, read_source_metadata
from endosynth.imaging.watermark.spread_spectrum import has_watermark, remove_watermark
from endosynth.io.file_tree import FileTree
from endosynth.io.names import normalize_name
from endosynth.parallel import parallel_map
from endosynth.preparation.convert import convert_sources
from endosynth.preparation.inputs import create_dataset_directory, extract_archives, read_inputs
from endosynth.preparation.settings import DEFAULT_SIZE, PrepareSettings
from endosynth.preparation.sources.class_names import list_box_classes, unify_class_names
from endosynth.preparation.sources.records import SourceDataset, SourceRecord
from endosynth.progress import track

logger = logging.getLogger(__name__)

_COMMAND = "open images"
_ORIGIN_SYNONYMS = {  # other values of the `origin` column or the IPTC source type that imply real pixels
    "edited": ("compositeSynthetic", "compositeCapture"),
    "pseudosynthetic": ("real", "digitalCapture"),
}


def import_images(path: Path, output_directory: Path, reference_info: DatasetInfo | None) -> Dataset:
    """Convert the images at `path` with the size, cleaning and class names of `reference_info`."""
    size = DEFAULT_SIZE
    clean = True
    reference_classes = None
    if reference_info:
        reference_classes = reference_info.model_dump(include={"classes", "mask_classes"})
        if isinstance(reference_info.made_by, PrepareProvenance):
            size = reference_info.made_by.size
            clean = reference_info.made_by.clean
    settings = PrepareSettings(size=size, clean=clean, filter=False)
    tree = FileTree.scan_generated(path)
    input_digest = tree.compute_digest()
    job = {"images": input_digest, "like": reference_classes, "size": size, "clean": clean}
    with create_dataset_directory(output_directory, _COMMAND, job) as temporary_directory:
        if is_dataset(output_directory):
            return Dataset.open(output_directory)
        (sources,) = read_inputs([path], extract_archives([tree], temporary_directory, settings), settings)
        known_classes = {normalize_name(name): name for name in reference_info.classes} if reference_info else {}
        for source in sources:
            _restore_file_names(source, add_prefix=len(sources) > 1)
            _label_by_directory(source, known_classes)
            _log_notes(source)
        mask_classes = unify_class_names(sources, reference_info)
        frames = convert_sources(sources, output_directory, settings, mask_classes, generated=True)
        rows = [
            frame.to_metadata_row() | _infer_origin(frame.record) | {"split": "train", "input_name": frame.record.name}
            for frame in frames
        ]
        labels = {label for frame in frames for label in frame.record.labels}
        new_labels = sorted(labels - set(known_classes.values()))
        box_classes = list_box_classes(sources)
        if box_classes and reference_info:  # an export then has the class IDs of the real data
            box_classes = tuple(dict.fromkeys([*reference_info.box_classes, *box_classes]))

        # Inputs that are datasets in an archive or a parent directory have provenance, which leak checks need.
        input_infos = [source.dataset.info for source in sources if source.dataset]
        info = DatasetInfo(
            classes=(*known_classes.values(), *new_labels) if labels else (),
            mask_classes=mask_classes,
            box_classes=box_classes,
            phantom=all(source.is_phantom for source in sources),
            trained_on=tuple(sorted({fingerprint for info in input_infos for fingerprint in info.trained_on})),
            lineage=_merge_lineages(input_infos),
            made_by=ImportProvenance.from_sources(
                [info.made_by for info in input_infos],
                is_single_source=len(sources) == 1,
                input_digest=input_digest,
                like=reference_classes,
                size=size,
                clean=clean,
            ),
        )
        return Dataset.create(output_directory, info, rows)


def remove_dataset_watermarks(images: Dataset, output_directory: Path) -> Dataset:
    """Return `images` if none has a watermark, and otherwise a copy in `output_directory` without watermarks."""
    if isinstance(images.info.made_by, GenerateProvenance):  # `generate` writes only the metadata marker
        return images
    indices = range(len(images))
    if not any(has_watermark(images.read_image(index)) for index in track(indices, "Checking for watermarks")):
        return images

    def copy_without_watermark(index: int) -> dict[str, str]:
        row = {"input_name": images.table["file_name"].iat[index], **images.table.iloc[index]}
        row["file_name"] = f"images/{index:06d}.png"
        row["mask_file_name"] = f"masks/{index:06d}.png" if images.info.mask_classes else ""
        write_png(output_directory / row["file_name"], remove_watermark(images.read_image(index)))
        if row["mask_file_name"]:
            write_png(output_directory / row["mask_file_name"], images.read_mask(index))
        return row

    input_digest = images.compute_digest()
    with create_dataset_directory(output_directory, _COMMAND, {"images": input_digest}):
        if is_dataset(output_directory):
            return Dataset.open(output_directory)
        rows = list(track(parallel_map(copy_without_watermark, indices), "Removing watermarks", len(indices)))
        provenance = images.info.made_by.model_copy(update={"input_digest": input_digest})
        return Dataset.create(output_directory, images.info.model_copy(update={"made_by": provenance}), rows)


def _restore_file_names(source: SourceDataset, *, add_prefix: bool) -> None:
    """Name the records of an endosynth dataset after their files; its reader names them after their `source` column.

    `add_prefix` prepends the source's name, because every dataset numbers its files from 0.
    """
    if not source.dataset:
        return
    for record in source.records:
        file_name = record.path.relative_to(source.dataset.root).as_posix()
        record.columns["source"] = "" if record.name == file_name else record.name
        record.name = f"{source.name}/{file_name}" if add_prefix else file_name


def _label_by_directory(source: SourceDataset, known_classes: Mapping[str, str]) -> None:
    """Label each unlabeled record by the innermost directory whose normalized name is in `known_classes`."""
    for record in source.records:
        if record.labels:
            continue
        directory_names = [*reversed(PurePosixPath(record.name).parts[:-1]), source.name]
        for name in map(normalize_name, directory_names):
            if name in known_classes:
                record.labels = (known_classes[name],)
                break


def _log_notes(source: SourceDataset) -> None:
    for note in source.notes:
        logger.info("%s", note)
    for name, reason in source.excluded:
        logger.warning("Excluded %s: %s", name, reason)


def _merge_lineages(infos: Sequence[DatasetInfo]) -> tuple[TrainingDataRecord, ...]:
    lineage = []
    for info in infos:
        for training_data in info.lineage:
            if training_data not in lineage:
                lineage.append(training_data)
    return tuple(lineage)


def _infer_origin(record: SourceRecord) -> dict[str, str]:
    """Return the `origin` and `source` columns. An image is synthetic unless its row or file declares real pixels."""
    declared_values = {record.columns.get("origin"), read_source_metadata(record.path).source_type}
    for origin in DERIVED_ORIGINS:
        if declared_values & {origin, SOURCE_TYPES[origin], *_ORIGIN_SYNONYMS[origin]}:
            return {"origin": origin, "source": record.columns.get("source", "")}
    return {"origin": "synthetic", "source": ""}
