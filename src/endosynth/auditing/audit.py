"""The `audit` command: realism, copies, defects and label consistency of any generator's images."""

import shutil
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path

import numpy as np
import pandas as pd

from endosynth.auditing.encoders import (
    Encoder,
    check_encoder_independence,
    create_class_token_encoder,
    create_dinov2_encoder,
    create_encoder,
    redact_encoder_spec,
)
from endosynth.auditing.features import extract_features
from endosynth.auditing.galleries import create_embedding_maps, create_private_galleries, create_shareable_gallery
from endosynth.auditing.image_defects import ImageStatistics, find_defects
from endosynth.auditing.label_consistency import (
    AnnotationKind,
    ConsistencyCheck,
    EmbeddedDataset,
    can_check_boxes,
    can_check_labels,
    can_check_masks,
    check_label_consistency,
)
from endosynth.auditing.privacy.copy_check import CopySearch, append_excluded_frames, check_copies
from endosynth.auditing.privacy.matches import MatchedRegions
from endosynth.auditing.privacy.rare_prompts import find_rare_prompts
from endosynth.auditing.results import AUDIT_FILE, Audit, AuditMeasurements, AuditOptions, AuditOutput
from endosynth.auditing.set_metrics import EncodedSet, compute_set_metrics, create_audit_rng
from endosynth.auditing.verdicts import (
    SCORE_DECIMALS,
    VERDICTS,
    ImageVerdict,
    decide_image_verdict,
    read_image_verdicts,
    write_image_verdicts,
)
from endosynth.data.dataset import DERIVED_ORIGINS, Dataset
from endosynth.data.decode_cache import cache_decoded_images
from endosynth.data.leakage import check_leakage, check_lineage_leakage, get_declared_frames
from endosynth.data.origins import find_parent_indices, get_input_names
from endosynth.data.provenance import list_credits
from endosynth.errors import InputError
from endosynth.io.output_directory import lock_output_directory, record_inputs
from endosynth.io.records import read_record, write_record
from endosynth.io.run_directory import RunDirectory
from endosynth.migration.audits import migrate_audit_job
from endosynth.preparation.inputs import remove_on_input_error
from endosynth.preparation.opening import open_real_dataset, open_synthetic_dataset
from endosynth.report.content import ReportContent
from endosynth.report.result import command
from endosynth.report.study_page import write_pages
from endosynth.training.memory_map import store_memory_maps

DEFAULT_SCORED_COUNT = 2000


@command
def audit(
    images: str | Path,
    real: str | Path,
    out: str | Path,
    *,
    encoders: Sequence[str] = (),
    scored: int = DEFAULT_SCORED_COUNT,
    cache: str | Path | None = None,
    seed: int = 0,
    device: str | None = None,
) -> Audit:
    """Audit generated images, and write `audit.json`, `images.csv`, `report.html` and `private.html`.

    Args:
        images: The output of any generator, in any supported layout.
        real: The real data that the generator was trained on: a prepared dataset, or any supported layout.
        out: The output directory.
        encoders: Encoders that score realism in addition to DINOv2: "inception" (FID), "clean-inception"
            (clean-FID), "clip", "timm/MODEL", or a name given to `register_encoder`.
        scored: The maximum number of generated images, and of frames per split, for the set-level metrics. Every
            image gets a verdict regardless.
        cache: A directory that keeps the extracted features for later audits. By default they are deleted.
        seed: The seed of all random sampling.
        device: "cpu", "cuda", "cuda:N" or "mps". The default is CUDA if it is available, and otherwise the CPU.
    """
    run = RunDirectory(Path(out))
    specs = [encoders] if isinstance(encoders, str) else list(dict.fromkeys(encoders))
    option_values = {"seed": seed, "encoders": [redact_encoder_spec(spec) for spec in specs], "scored": scored}
    options = AuditOptions.validate_input(option_values, "The audit configuration")
    other_encoders = [create_encoder(spec) for spec in specs]
    with _lock_audit_directory(run, options, other_encoders):
        real_dataset = open_real_dataset(Path(real), run.data, seed)
        with remove_on_input_error(run.synthetic):
            generated = open_synthetic_dataset(Path(images), run.synthetic, real_dataset)
            for spec, encoder in zip(specs, other_encoders, strict=True):
                check_encoder_independence(spec, encoder.name, generated.info.made_by)
            _check_generator_leakage(generated, real_dataset, f"The generator of {images}")
            digests = compute_digests(generated, real_dataset)
            record_inputs(run.root, digests)
        if not (run.root / AUDIT_FILE).exists():
            cache_directory = Path(cache) if cache else run.cache
            _run_audit(generated, real_dataset, digests, options, other_encoders, cache_directory, run.root)
        if not cache:
            shutil.rmtree(run.cache, ignore_errors=True)
        return read_record(run.root / AUDIT_FILE, Audit)


def audit_dataset(
    images: Dataset, real: Dataset, directory: Path, *, cache: Path | None = None, seed: int = 0
) -> AuditOutput:
    """Audit datasets that are already open, with the default options. A finished audit in `directory` is reused."""
    run = RunDirectory(directory)
    options = AuditOptions(seed=seed, encoders=(), scored=DEFAULT_SCORED_COUNT)
    with _lock_audit_directory(run, options, ()):
        _check_generator_leakage(images, real, f"The generator of {images.root}")
        digests = compute_digests(images, real)
        record_inputs(directory, digests)
        if (directory / AUDIT_FILE).exists():
            output = AuditOutput(read_record(directory / AUDIT_FILE, Audit), read_image_verdicts(directory, images))
        else:
            output = _run_audit(images, real, digests, options, (), cache or run.cache, directory)
        if not cache:
            shutil.rmtree(run.cache, ignore_errors=True)
        return output


def load_audit(directory: Path, images: Dataset, real: Dataset) -> AuditOutput:
    """Read the finished audit in `directory`. Raise InputError unless it is the audit of `images` against `real`."""
    result = read_record(directory / AUDIT_FILE, Audit)
    if result.digests != compute_digests(images, real):
        raise InputError(f"{directory} is the audit of other images or against other data. Audit these images first.")
    return AuditOutput(result, read_image_verdicts(directory, images))


def compute_digests(images: Dataset, real: Dataset) -> dict[str, str]:
    return {"images": images.compute_digest(), "real": compute_real_digest(real)}


def compute_real_digest(real: Dataset) -> str:
    """Return a hash of all frames that the copy check searches."""
    return append_excluded_frames(real).compute_digest()


@contextmanager
def _lock_audit_directory(
    run: RunDirectory, options: AuditOptions, other_encoders: Sequence[Encoder]
) -> Iterator[None]:
    job = options.model_dump() | {"weights": [encoder.weights for encoder in other_encoders]}
    with (
        lock_output_directory(run.root, "audit", job, migrate_v1=migrate_audit_job),
        cache_decoded_images(run.root),
        store_memory_maps(run.root),
    ):
        yield


def _check_generator_leakage(images: Dataset, real: Dataset, subject: str) -> None:
    """Raise InputError if the generator was trained on held-out frames, which would bias the audit in its favor."""
    remedy = "Set --real to the prepared dataset that it was trained on."
    check_leakage(get_declared_frames(images.info), real, ["val", "test"], subject=subject, remedy=remedy)
    check_lineage_leakage(images.info.lineage, real, subject)


def _run_audit(
    images: Dataset,
    real: Dataset,
    digests: dict[str, str],
    options: AuditOptions,
    other_encoders: Sequence[Encoder],
    cache_directory: Path,
    directory: Path,
) -> AuditOutput:
    """Run every check and write the output files into the locked `directory`."""
    seed = options.seed
    searched = append_excluded_frames(real)
    parent_indices = find_parent_indices(images, searched)
    copy_search = check_copies(images, searched, parent_indices)

    # The reference frames exclude derived images in the real data, such as cutouts.
    recorded = real.select(real.table["origin"] == "real")
    reference = recorded.select(_sample_per_stratum(recorded.table["split"].to_numpy(), options.scored, seed))
    is_scored = _sample_per_stratum(np.zeros(len(images)), options.scored, seed)
    needs_patches = can_check_masks(images, real) or can_check_boxes(images, real)
    # The label check needs the features of every image; the set-level metrics need only those that are scored.
    has_label_check = needs_patches or can_check_labels(images, real)
    is_embedded = np.ones_like(is_scored) if has_label_check else is_scored
    if has_label_check:
        encoder = create_dinov2_encoder(patches=needs_patches, allow_int8=True)
    else:
        encoder = create_class_token_encoder(allow_int8=True)
    embedded = images.select(is_embedded)
    features = extract_features(embedded, encoder, cache_directory)
    reference_features = extract_features(reference, encoder, cache_directory)

    consistency_checks = check_label_consistency(
        EmbeddedDataset(embedded, features),
        EmbeddedDataset(reference, reference_features),
        create_audit_rng(seed, "claims"),
    )
    is_derived = images.table["origin"].isin(DERIVED_ORIGINS).to_numpy()
    defects, defect_summary = find_defects(
        ImageStatistics.from_dataset(images), ImageStatistics.from_dataset(reference.split("train", "val")), is_derived
    )
    verdicts = _collect_image_verdicts(images, real, searched, parent_indices, copy_search, defects, consistency_checks)
    verdict_counts = Counter(image.verdict for image in verdicts)

    encoded = EncodedSet.from_vectors(images.select(is_scored), features.vectors[is_scored[is_embedded]], real)
    encoded_real = EncodedSet.from_vectors(reference, reference_features.vectors, real)
    measurements = AuditMeasurements(
        **dict(compute_set_metrics(encoded, encoded_real, encoder, other_encoders, cache_directory, seed)),
        passed=verdict_counts["copy"] == 0,
        images=len(images),
        verdicts={verdict: verdict_counts[verdict] for verdict in VERDICTS},
        with_real_pixels=int(is_derived.sum()),
        copies=copy_search.summary,
        unsearched_training_frames=_count_unsearched_frames(images, searched),
        consistency={kind: check.summary for kind, check in consistency_checks.items()},
        masks_from_evaluator_features=list(images.table.get("mask_method", ())).count("segmenter"),
        faults=defect_summary,
        data=real.summarize(),
        centres=tuple(encoded_real.feature_set.centers),
        options=options,
        digests=digests,
    )
    output = AuditOutput(Audit.from_measurements(measurements), verdicts)
    write_image_verdicts(directory, verdicts)
    _write_audit_pages(directory, output, images, searched, copy_search.regions, encoded, encoded_real)
    write_record(directory / AUDIT_FILE, output.result)  # last, because it marks the audit as finished
    return output


def _collect_image_verdicts(
    images: Dataset,
    real: Dataset,
    searched: Dataset,
    parent_indices: list[list[int]],
    copy_search: CopySearch,
    defects: np.ndarray,
    consistency_checks: Mapping[AnnotationKind, ConsistencyCheck],
) -> list[ImageVerdict]:
    """Combine the checks. Scores are rounded as in `images.csv`, so that a resumed run gets the same values."""
    fingerprints = searched.get_fingerprints()
    has_rare_prompt = find_rare_prompts(images, real)
    verdicts = []
    for index, file_name in enumerate(get_input_names(images)):
        verdict = decide_image_verdict(
            is_copy=copy_search.is_copy[index],
            is_faulty=defects[index] != "",
            is_mismatch=any(check.agreement[index] < check.summary.threshold for check in consistency_checks.values()),
            is_derived=images.table["origin"].iat[index] in DERIVED_ORIGINS,
        )
        agreements: dict[str, float] = {
            kind: round(float(check.agreement[index]), SCORE_DECIMALS) for kind, check in consistency_checks.items()
        }
        verdicts.append(
            ImageVerdict(
                file_name=file_name,
                verdict=verdict,
                nearest=searched.table["file_name"].iat[copy_search.nearest[index]],
                similarity=round(float(copy_search.similarity[index]), SCORE_DECIMALS),
                fault=str(defects[index]),
                agreements=agreements,
                parents=tuple(sorted({fingerprints[parent] for parent in parent_indices[index]})),
                rare_prompt=has_rare_prompt[index],
            )
        )
    return verdicts


def _write_audit_pages(
    directory: Path,
    output: AuditOutput,
    images: Dataset,
    real: Dataset,
    regions: Sequence[MatchedRegions],
    encoded: EncodedSet,
    encoded_real: EncodedSet,
) -> None:
    result, verdicts = output
    samples = create_shareable_gallery(images, real, verdicts, result.copies.validation_max_similarity)
    private_galleries = create_private_galleries(images, real, verdicts, regions)
    rng = create_audit_rng(result.options.seed, "map")
    shareable_map, private_map = create_embedding_maps(encoded, encoded_real, rng)
    content = ReportContent(
        command="audit",
        data=result.data.model_dump(),
        audit=result.model_dump(),
        credits=list(list_credits(images.info.lineage)),
    )
    write_pages(
        directory, content, {"samples": samples, "map": shareable_map}, private_galleries | {"map": private_map}
    )


def _count_unsearched_frames(images: Dataset, real: Dataset) -> int:
    """Count the generator's training frames that `real` lacks. Phantom frames cannot expose a patient."""
    if images.info.phantom:
        return 0
    return len(set(images.info.trained_on) - set(real.get_fingerprints()))


def _sample_per_stratum(strata: np.ndarray, max_count: int, seed: int) -> np.ndarray:
    """Return a boolean mask (n) that selects up to `max_count` random elements of each stratum."""
    priorities = pd.Series(create_audit_rng(seed, "sample").random(len(strata)))
    return (priorities.groupby(strata).rank() <= max_count).to_numpy()
