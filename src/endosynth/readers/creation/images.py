"""Writing the blinded images and the attention checks of a study."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np

from endosynth.data.dataset import Dataset
from endosynth.generators.transforms.operations import apply_operations, sample_reader_study_operations
from endosynth.imaging.resize import limit_image_size, resize_image
from endosynth.io.atomic import write_file
from endosynth.progress import track
from endosynth.readers.creation.blinding import (
    MAX_FRAME_SIZE,
    encode_uncompressed_png,
    match_resolution,
    render_instruction,
)
from endosynth.readers.creation.outline import apply_common_outline, detect_tissue_mask, measure_gap
from endosynth.readers.creation.sampling import ImagePool, get_patient, sample_images
from endosynth.readers.design import ImageClass, OutlineSummary, ScreenLayout, StudyImage, get_image_path

_MAX_TRANSFORM_ATTEMPTS = 32
_MAX_TRANSFORM_GAP = 0.03  # the fraction of a frame's FOV that its transformed FOV may lack


def write_study_images(
    study_directory: Path, real: Dataset, pools: Sequence[ImagePool], *, per_class: int, site_column: str, seed: int
) -> tuple[list[StudyImage], OutlineSummary]:
    """Sample, blind and write the images. Return their records and their common outline."""
    rng = np.random.default_rng(seed)
    samples = sample_images(pools, per_class, rng)
    samples = [samples[index] for index in rng.permutation(len(samples))]  # so that an ID does not reveal the class
    set_names = [f"{pool.truth} {pool.generator}" for pool, _ in samples]
    originals = [
        limit_image_size(pool.images.read_image(index), MAX_FRAME_SIZE)
        for pool, index in track(samples, "Reading images")
    ]
    frames = match_resolution(originals, set_names)
    fov_masks = [detect_tissue_mask(frame) for frame in frames]
    for position, (pool, _) in enumerate(samples):
        if pool.needs_transform:
            frames[position], fov_masks[position] = _transform_frame(originals[position], fov_masks[position], rng)
    outlined = apply_common_outline(frames, fov_masks, [pool.truth for pool, _ in samples])

    study_images = []
    for number, ((pool, index), pixels) in enumerate(zip(samples, outlined.images, strict=True), start=1):
        row = pool.images.table.iloc[index]
        study_image = StudyImage(
            id=f"image-{number:04d}",
            truth=pool.truth,
            generator=pool.generator,
            site=row.get(site_column, ""),
            patient=get_patient(pool, index, real),
            source=row["file_name"],
        )
        write_file(get_image_path(study_directory, study_image.id), encode_uncompressed_png(pixels))
        study_images.append(study_image)
    height, width = outlined.images[0].shape[:2]
    return study_images, OutlineSummary(
        width=width,
        height=height,
        visible_fraction=round(outlined.visible_fraction, 3),
        filled_fraction=round(float(np.mean(outlined.filled_fractions)), 4),
    )


def _transform_frame(
    original: np.ndarray, fov_mask: np.ndarray, rng: np.random.Generator
) -> tuple[np.ndarray, np.ndarray]:
    """Return a pseudosynthetic frame and its FOV mask, both at the resolution of `fov_mask`.

    Operations that move the scope-position inset or change the aspect ratio would shrink the common outline, so they
    are sampled again. The frame is transformed at its original resolution, so that the zoom blurs it least.
    """
    for _ in range(_MAX_TRANSFORM_ATTEMPTS):
        operations = sample_reader_study_operations(rng)
        transformed_mask = apply_operations(operations, fov_mask.astype(np.uint8)) > 0
        if measure_gap(transformed_mask, fov_mask) <= _MAX_TRANSFORM_GAP:
            break
    height, width = transformed_mask.shape
    return resize_image(apply_operations(operations, original), (height, width)), transformed_mask


def write_attention_checks(
    study_directory: Path, layout: ScreenLayout, classes: Sequence[ImageClass]
) -> list[StudyImage]:
    """Write images that state the answer to give. The answers differ, so that always pressing one key fails."""
    if layout == "grid":
        instructions = [("Select\nthis one", classes[0])] * 3 + [("Leave\nthis one", classes[1])] * 6
    else:
        instructions = [("Answer\n" + truth.replace("pseudo", "pseudo-\n"), truth) for truth in classes]
    study_images = []
    for number, (text, truth) in enumerate(instructions, start=1):
        study_image = StudyImage(id=f"check-{number}", truth=truth, is_attention_check=True)
        write_file(get_image_path(study_directory, study_image.id), encode_uncompressed_png(render_instruction(text)))
        study_images.append(study_image)
    return study_images
