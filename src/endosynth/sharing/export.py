"""`endosynth export`: write the generated images that passed their audit, watermarked and without private metadata."""

import hashlib
import logging
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import replace
from importlib.metadata import version
from itertools import islice
from pathlib import Path
from typing import Literal

import numpy as np
import pandas as pd

from endosynth.data.boxes import BOXES_COLUMN, has_box_annotation, read_boxes
from endosynth.data.dataset import SEPARATOR, Dataset, DatasetInfo, is_dataset
from endosynth.data.provenance import ExportProvenance, redact_lineage
from endosynth.errors import InputError
from endosynth.imaging.text_detection.detector import detect_text
from endosynth.imaging.watermark.metadata import write_png_with_source_type
from endosynth.imaging.watermark.spread_spectrum import embed_watermark, has_watermark
from endosynth.io.atomic import hash_bytes, write_file
from endosynth.io.output_directory import JOB_FILE, create_temporary_directory, lock_output_directory
from endosynth.io.records import read_record, write_record
from endosynth.io.run_directory import RunDirectory
from endosynth.parallel import parallel_map
from endosynth.progress import format_count, track
from endosynth.report.result import Result, command
from endosynth.report.study_page import render_stored_report
from endosynth.report.thumbnails import Gallery, load_first_thumbnails
from endosynth.schema import FrozenModel
from endosynth.sharing.audit_lookup import AuditedDataset, find_or_run_audit
from endosynth.sharing.dataset_card import MANIFEST_FILE, Manifest, ManifestEntry, render_dataset_card
from endosynth.sharing.formats import EXPORT_FORMATS, ExportContent, ExportFormat
from endosynth.sharing.text_filter import TextFilter, replace_unapproved_text

logger = logging.getLogger(__name__)

DEFAULT_COLUMNS = ("label", "text", "mask_origin", "mask_method", "mask_confidence")
# The values of these columns are never copied. The export either omits them or generates new ones.
_RESERVED_COLUMNS = ("file_name", "mask_file_name", "input_name", "group", "split", "origin", "source")
_REAL_PIXELS_REASON = "real pixels"
_MAX_LISTED_REPLACEMENTS = 20


class _ExportSettings(FrozenModel):
    format: Literal["imagefolder", "coco", "yolo", "nnunet"]
    include: tuple[Literal["edited", "pseudosynthetic"], ...]
    columns: tuple[str, ...] | None


class ExportResult(Result):
    path: Path
    format: str
    images: int  # the number of exported images
    left_out: dict[str, int]  # the number of excluded images for each reason
    columns: tuple[str, ...]  # the columns whose values were exported
    prompts_withheld: int  # the number of images that were exported without their prompt
    texts_numbered: int = 0  # the number of unapproved class names and prompts that were replaced with numbers

    def __str__(self) -> str:
        lines = [f"Exported {format_count(self.images, 'image')}."]
        lines += [f"  Excluded, {reason}: {count:,}" for reason, count in self.left_out.items()]
        if self.prompts_withheld:
            lines.append(
                f"  Prompts withheld, because only one or two real groups have them: {self.prompts_withheld:,}"
            )
        if self.texts_numbered:
            lines.append(f"  Class names and prompts numbered, because they are not approved: {self.texts_numbered:,}")
        unchecked_columns = [column for column in self.columns if column not in (*DEFAULT_COLUMNS, BOXES_COLUMN)]
        if unchecked_columns:
            lines.append(
                f"Columns exported unchanged: {', '.join(unchecked_columns)}. Check that they identify no patient."
            )
        return "\n".join(lines)

    def _get_thumbnails(self, directory: Path) -> Gallery:
        # Only `train` is shown for YOLO, because users add real frames to `val`.
        image_directory = next((name for name in ("images/train", "images") if (directory / name).is_dir()), "train")
        return load_first_thumbnails(directory / image_directory, directory / "masks")

    def _can_show_thumbnails(self, directory: Path) -> bool:
        """Images from another tool could contain the pixels of patients who are not in the audit's real data."""
        manifest = read_record(directory / MANIFEST_FILE, Manifest)
        return bool(manifest.generator) and all(entry.origin == "synthetic" for entry in manifest.images)


@command
def export(
    images: str | Path,
    out: str | Path,
    *,
    format: str = "imagefolder",
    real: str | Path | None = None,
    audit: str | Path | None = None,
    include: Sequence[str] = (),
    columns: Sequence[str] | None = None,
    approve: Sequence[str] = (),
    seed: int = 0,
) -> ExportResult:
    """Write the images that pass their audit, with a watermark, a manifest, a dataset card and the audit report.

    Args:
        images: A generated dataset, a run directory, or a directory of images from another tool.
        out: The output directory.
        format: "imagefolder", "coco", "yolo" or "nnunet".
        real: The real data that the generator was trained on. If the images have no audit yet, they are audited against
            it. The default is the dataset that `generate` recorded.
        audit: The directory of an existing audit, or the directory in which to keep a new one. If neither `audit` nor
            `real` is given, the directories next to `images` are searched for an audit.
        include: The origins that may be exported although they contain real pixels: "edited", "pseudosynthetic".
        columns: The metadata columns to export. The default is `DEFAULT_COLUMNS`, without any prompt that only one or
            two real groups have. List "text" to include those prompts. Listed columns other than "label", "text" and
            "boxes" are exported unchanged.
        approve: Class names, prompts or single words that identify no patient. A class name or prompt is exported only
            if it is listed here, or consists of known clinical terms and listed words. Any other is numbered.
        seed: The seed of a new audit.
    """
    images_path = _locate_generated_images(Path(images))
    output_directory = Path(out)
    settings = _ExportSettings.validate_input(
        {"format": format, "include": include, "columns": columns}, "The configuration"
    )
    if audit and Path(audit).resolve().is_relative_to(output_directory.resolve()):
        raise InputError(
            f"An audit contains patient data, so {audit} cannot be inside {output_directory}. "
            "Pass another directory to --audit."
        )
    with create_temporary_directory() as temporary_directory:
        audited = find_or_run_audit(
            images_path,
            real_path=Path(real) if real else None,
            audit_directory=Path(audit) if audit else None,
            temporary_directory=temporary_directory,
            seed=seed,
        )
        if audited.audit.unsearched_training_frames:
            raise InputError(
                f"The generator of {images_path} was trained on {audited.audit.unsearched_training_frames:,} frames "
                "that the audit did not search, so copies of them could be exported. Pass the prepared dataset that "
                "it was trained on to --real."
            )
        text_filter = TextFilter([approve] if isinstance(approve, str) else approve)
        return _Exporter(audited, settings, text_filter, output_directory).run()


class _Exporter:
    """Exports one audited dataset."""

    def __init__(
        self, audited: AuditedDataset, settings: _ExportSettings, text_filter: TextFilter, output_directory: Path
    ) -> None:
        self._audited = audited
        self._settings = settings
        self._has_approvals = bool(text_filter.approved)
        self._output_directory = output_directory
        self._columns = _select_columns(audited.dataset, settings.columns)
        self._check_annotations_not_shuffled()
        self._is_prompt_withheld = [
            settings.columns is None and verdict.rare_prompt and not all(map(text_filter.is_approved, prompts))
            for verdict, prompts in zip(audited.verdicts, audited.dataset.get_values("text"), strict=True)
        ]
        # All formats read the filtered dataset, so that no format can write an unapproved name.
        self._dataset, self._replacements = replace_unapproved_text(self._drop_unexported_text(), text_filter)
        self._format: ExportFormat = EXPORT_FORMATS[settings.format](self._dataset)
        if self._format.has_labels_in_paths and "label" not in self._columns:
            raise InputError("YOLO uses the labels as directory names. Add --column label, or use another --format.")

    def run(self) -> ExportResult:
        """Write the export, unless the same job has already finished. The manifest is written last."""
        manifest_path = self._output_directory / MANIFEST_FILE
        job = {
            **self._settings.model_dump(),
            **self._audited.audit.digests,
            "verdicts": self._audited.compute_verdicts_digest(),
        }
        if self._replacements or self._has_approvals:
            job["text"] = self._hash_exported_text()
        # Screen first, so that no output directory is created if there is nothing to export.
        exclusions = None if manifest_path.exists() else self._screen_images()
        with lock_output_directory(self._output_directory, "export", job, migrate_v1=self._audited.migrate_v1_job):
            if exclusions is not None and not manifest_path.exists():
                self._write_files(exclusions)
        _log_replacements(self._replacements)
        manifest = read_record(manifest_path, Manifest)
        return ExportResult(
            path=self._output_directory,
            format=self._settings.format,
            images=len(manifest.images),
            left_out=manifest.left_out,
            columns=self._columns,
            prompts_withheld=manifest.prompts_withheld,
            texts_numbered=len(self._replacements),
        )

    def _check_annotations_not_shuffled(self) -> None:
        for kind, summary in self._audited.audit.consistency.items():
            is_label = kind in ("label", "triplet")
            if summary.shuffled and (not is_label or "label" in self._columns):
                raise InputError(
                    f"The audit found that each {kind} matches its image hardly better than it matches other images, "
                    "so the annotations would be wrong. Check how they were paired with the images, or train the "
                    "generator longer."
                )

    def _drop_unexported_text(self) -> Dataset:
        dataset = self._audited.dataset
        is_dropped = np.logical_or(self._is_prompt_withheld, "text" not in self._columns)
        return replace(dataset, table=dataset.table.assign(text=dataset.table["text"].mask(is_dropped, "")))

    def _hash_exported_text(self) -> str:
        """Hash the filtered text. The job file is shared, and a hash of the original names could confirm a guess."""
        names = self._dataset.info.model_dump_json(include={"classes", "mask_classes", "box_classes"})
        return hash_bytes((names + self._dataset.table[["label", "text"]].to_csv(lineterminator="\n")).encode())

    def _screen_images(self) -> dict[int, str]:
        """Return the reason for excluding each image that must not be exported, by index."""
        image_count = len(self._dataset)
        requires_mask = self._format.has_masks and not self._format.supports_ignore
        lacks_mask = ~self._dataset.has_mask() if requires_mask else np.zeros(image_count, bool)
        requires_boxes = not (self._format.has_masks or self._format.supports_ignore) and any(read_boxes(self._dataset))
        lacks_boxes = ~has_box_annotation(self._dataset) & requires_boxes

        def find_exclusion_reason(index: int) -> str | None:
            image_verdict = self._audited.verdicts[index]
            origin = self._dataset.table["origin"].iat[index]
            if not image_verdict.is_usable:
                reason = image_verdict.fault if image_verdict.verdict == "faulty" else image_verdict.verdict
                return reason or "failed audit"  # the cell may have been cleared in images.csv
            if origin != "synthetic" and origin not in self._settings.include:
                return _REAL_PIXELS_REASON
            if lacks_mask[index]:
                return "no mask"
            if lacks_boxes[index]:
                return "no boxes"
            if detect_text(self._dataset.read_image(index)).any():
                return "burnt-in text"
            return None

        reasons = track(parallel_map(find_exclusion_reason, range(image_count)), "Checking images", image_count)
        exclusions = {index: reason for index, reason in enumerate(reasons) if reason}
        self._check_any_image_remains(exclusions)
        return exclusions

    def _check_any_image_remains(self, exclusions: dict[int, str]) -> None:
        if len(exclusions) < len(self._dataset):
            return
        reason_counts = _count_reasons(exclusions)
        summary = ", ".join(f"{reason}: {count:,}" for reason, count in reason_counts.items())
        message = f"No image can be exported ({summary}). See the audit report."
        if _REAL_PIXELS_REASON in reason_counts:
            message += " To export images with real pixels, pass --include edited or --include pseudosynthetic."
        raise InputError(message)

    def _write_files(self, exclusions: dict[int, str]) -> None:
        entries: list[ManifestEntry] = []
        image_shapes = []
        indices = [index for index in range(len(self._dataset)) if index not in exclusions]
        images = parallel_map(lambda index: embed_watermark(self._dataset.read_image(index)), indices)
        for index, image in zip(indices, track(images, "Watermarking images", len(indices)), strict=True):
            if has_watermark(image):
                entries.append(self._write_image(index, image, file_name=f"{len(entries):06d}.png"))
                image_shapes.append(image.shape[:2])
            else:
                exclusions[index] = "too small or dark to mark"
        self._check_any_image_remains(exclusions)

        manifest = self._create_manifest(entries, exclusions)
        content = self._create_content(manifest, image_shapes)
        self._format.write_annotations(content, self._output_directory)
        card = render_dataset_card(manifest, content, self._audited.audit, self._format.loading_instructions)
        write_file(self._output_directory / "README.md", card)
        # The report's sample images have no watermark, so they are omitted.
        report = render_stored_report(self._audited.audit_directory, show_samples=False)
        write_file(self._output_directory / "report.html", report)
        write_record(self._output_directory / MANIFEST_FILE, manifest)

    def _write_image(self, index: int, image: np.ndarray, file_name: str) -> ManifestEntry:
        row = dict(self._dataset.table.iloc[index])
        relative_path = self._format.get_image_path(file_name, row["label"])
        path = self._output_directory / relative_path
        write_png_with_source_type(path, image, row["origin"], compression_level=6)
        return ManifestEntry(
            file_name=relative_path,
            sha256=hashlib.sha256(path.read_bytes()).hexdigest(),
            origin=row["origin"],
            number=index,
            condition={column: row[column] for column in self._columns},
            mask=hash_bytes(self._dataset.read_mask(index).tobytes()) if self._format.has_masks else None,
            parents=self._audited.verdicts[index].parents,
        )

    def _create_manifest(self, entries: list[ManifestEntry], exclusions: dict[int, str]) -> Manifest:
        generator = self._dataset.info.made_by.get_generator()
        return Manifest(
            endosynth=version("endosynth"),
            format=self._settings.format,
            generator=generator.name if generator else None,
            weights=generator.weights if generator else None,
            seed=generator.seed if generator else None,
            left_out=dict(_count_reasons(exclusions).most_common()),
            prompts_withheld=sum(self._is_prompt_withheld[entry.number] for entry in entries),
            images=tuple(entries),
        )

    def _create_content(self, manifest: Manifest, image_shapes: list[tuple[int, int]]) -> ExportContent:
        """Build the shared metadata from an allowlist, so that a field is exported only if it is named here."""
        originals = self._dataset.select([entry.number for entry in manifest.images])
        group_ids = pd.factorize(originals.get_groups())[0]
        rows = [
            {
                "file_name": entry.file_name,
                **entry.condition,
                "group": f"group-{group_id:06d}",
                "split": "train",
                "origin": entry.origin,
                "source": SEPARATOR.join(entry.parents),
            }
            for entry, group_id in zip(manifest.images, group_ids, strict=True)
        ]
        exported_labels = set().union(*originals.get_values("label")) if "label" in self._columns else set()
        info = DatasetInfo(
            classes=tuple(name for name in originals.info.classes if name in exported_labels),
            mask_classes=originals.info.mask_classes,
            box_classes=originals.info.box_classes,
            phantom=originals.info.phantom,
            lineage=redact_lineage(originals.info.lineage),
            made_by=ExportProvenance(generator=manifest.generator, weights=manifest.weights, seed=manifest.seed),
        )
        return ExportContent(table=pd.DataFrame(rows), info=info, originals=originals, image_shapes=image_shapes)


def _locate_generated_images(path: Path) -> Path:
    """In a run directory, return only the generated dataset. Other images, such as previews, may have real pixels."""
    if is_dataset(path) or (path / MANIFEST_FILE).exists():
        return path
    run = RunDirectory(path)
    if is_dataset(run.synthetic):
        return run.synthetic
    run.check_single_generator()
    if (path / JOB_FILE).exists():
        raise InputError(
            f"{path} is an endosynth output directory without a finished generated dataset. "
            "Pass a finished run or a generated dataset."
        )
    return path


def _select_columns(dataset: Dataset, requested: Sequence[str] | None) -> tuple[str, ...]:
    available = [column for column in dataset.table if column not in _RESERVED_COLUMNS]
    if requested is None:
        return tuple(column for column in DEFAULT_COLUMNS if column in available and any(dataset.table[column]))
    for column in requested:
        if column not in available:
            raise InputError(
                f"The column {column!r} is missing, or could identify a patient. Pass any of {available} to --column."
            )
    return tuple(dict.fromkeys(requested))


def _log_replacements(replacements: Mapping[str, str]) -> None:
    """Show the original texts in the terminal only. The result and the output directory may be shared."""
    if not replacements:
        return
    lines = [f"  {alias}: {text!r}" for alias, text in islice(replacements.items(), _MAX_LISTED_REPLACEMENTS)]
    if len(replacements) > len(lines):
        lines.append(f"  ... and {len(replacements) - len(lines):,} more")
    logger.warning(
        "These texts are not known clinical terms, so they were numbered:\n%s\nIf one identifies no patient, export "
        "again to a new directory with --approve TEXT or --approve WORD, or approve=[...] in Python.",
        "\n".join(lines),
    )


def _count_reasons(exclusions: dict[int, str]) -> Counter[str]:
    """Count the excluded images by reason. Reasons with equal counts are ordered by their first image."""
    return Counter(exclusions[index] for index in sorted(exclusions))
