"""A procedurally rendered colon dataset, with folds, vessels, specular highlights, polyps and exact masks."""

from dataclasses import dataclass
from pathlib import Path

import cv2
import numpy as np

from endosynth.data.dataset import Dataset, DatasetInfo, is_dataset, write_png
from endosynth.data.provenance import PhantomProvenance
from endosynth.io.output_directory import lock_output_directory
from endosynth.progress import track

_TEXTURE_SIZE = 256  # of the unrolled colon wall
_MIN_LARGE_POLYP_AREA = 0.09  # as a fraction of the frame
_HELD_OUT_SPLIT_BY_LAST_DIGIT = {3: "val", 4: "test", 9: "test"}  # of the patient index


@dataclass(frozen=True)
class _Patient:
    color: np.ndarray  # RGB in [0, 1]
    vessel_texture: np.ndarray  # in [0, 1]
    bump_texture: np.ndarray  # unit variance
    fold_frequency: float
    polyp_radius: float  # as a fraction of half the frame size; 0 for a healthy patient
    polyp_tint: np.ndarray
    polyp_harmonics: np.ndarray  # (3, 2): the amplitude and phase of each harmonic of the outline


@dataclass(frozen=True)
class _Surface:
    """Per-pixel shading terms."""

    albedo: np.ndarray  # (size, size, 3)
    illumination: np.ndarray  # (size, size)
    specular: np.ndarray  # (size, size) in [0, 1]
    bumps: np.ndarray  # (size, size)


def write_phantom(
    output_directory: Path, *, patients: int = 60, frames: int = 4, size: int = 128, seed: int = 0
) -> Dataset:
    """Write a prepared dataset, split 70/10/20 by patient. Two in three patients have a polyp.

    Args:
        output_directory: A new or empty directory, or one that has this same phantom.
        patients: The number of patients.
        frames: The number of frames per patient.
        size: The width and height of the frames, in pixels.
        seed: The seed of the patients' anatomy and of the camera poses.
    """
    job = {"patients": patients, "frames": frames, "size": size, "seed": seed}
    with lock_output_directory(output_directory, "phantom", job):
        if is_dataset(output_directory):
            return Dataset.open(output_directory)
        rows = []
        for patient_index in track(range(patients), "Rendering the phantom"):
            rng = np.random.default_rng([seed, patient_index])
            patient = _sample_patient(rng, has_polyp=patient_index % 3 != 0)
            for frame_index in range(frames):
                image, mask = _render_frame(patient, size, rng)
                name = f"phantom_{patient_index:03d}_{frame_index}.png"
                write_png(output_directory / "images" / name, image)
                write_png(output_directory / "masks" / name, mask)
                rows.append(_make_metadata_row(name, mask, patient_index))
        info = DatasetInfo(
            classes=("healthy", "polyp"),
            mask_classes=("background", "polyp"),
            grouping="patient",
            phantom=True,
            made_by=PhantomProvenance.model_validate(job),
        )
        return Dataset.create(output_directory, info, rows)


def _make_metadata_row(name: str, mask: np.ndarray, patient_index: int) -> dict[str, str]:
    if not mask.any():
        finding = "healthy mucosa"
    elif mask.mean() > _MIN_LARGE_POLYP_AREA:
        finding = "a large polyp"
    else:
        finding = "a small polyp"
    return {
        "file_name": f"images/{name}",
        "mask_file_name": f"masks/{name}",
        "label": "polyp" if mask.any() else "healthy",
        "text": f"rendered colon with {finding}",
        "group": f"phantom-{patient_index:03d}",
        "split": _HELD_OUT_SPLIT_BY_LAST_DIGIT.get(patient_index % 10, "train"),
        "origin": "real",  # its role in a study; `DatasetInfo.phantom` records that it is rendered
        "source": name,
    }


def _sample_smooth_noise(rng: np.random.Generator, wavelength: float) -> np.ndarray:
    """Return a tileable low-pass noise texture with unit variance."""
    frequency = np.hypot(np.fft.fftfreq(_TEXTURE_SIZE)[:, None], np.fft.rfftfreq(_TEXTURE_SIZE))
    white_noise = rng.standard_normal((_TEXTURE_SIZE, _TEXTURE_SIZE))
    noise = np.fft.irfft2(np.fft.rfft2(white_noise) * np.exp(-((frequency * wavelength) ** 2)))
    return (noise / noise.std()).astype(np.float32)


def _sample_patient(rng: np.random.Generator, *, has_polyp: bool) -> _Patient:
    # Vessels are the zero contours of smooth noise, faded in and out by more noise.
    large_vessels = np.exp(-((_sample_smooth_noise(rng, 30) / 0.09) ** 2))
    small_vessels = 0.6 * np.exp(-((_sample_smooth_noise(rng, 14) / 0.13) ** 2))
    color = np.array([0.9, 0.5, 0.4]) + rng.normal(0, 0.04) * np.array([0.3, 1, 1]) + rng.normal(0, 0.02, 3)
    vessel_visibility = np.clip(0.45 + 0.45 * _sample_smooth_noise(rng, 50), 0, 1)
    return _Patient(
        color=color,
        vessel_texture=((large_vessels + small_vessels) * vessel_visibility).clip(0, 1),
        bump_texture=_sample_smooth_noise(rng, 7),
        fold_frequency=rng.uniform(1.8, 3.0),
        polyp_radius=rng.uniform(0.2, 0.42) if has_polyp else 0.0,
        polyp_tint=np.array([1.0, rng.uniform(0.72, 1.05), rng.uniform(0.75, 1.0)]),
        polyp_harmonics=np.stack([rng.uniform(0, 0.09, 3), rng.uniform(0, 2 * np.pi, 3)], axis=1),
    )


def _render_frame(patient: _Patient, size: int, rng: np.random.Generator) -> tuple[np.ndarray, np.ndarray]:
    """Return a uint8 image (size, size, 3) and its polyp mask (size, size), from a random camera pose."""
    coordinates = np.linspace(-1, 1, size, dtype=np.float32)
    y, x = np.meshgrid(coordinates, coordinates, indexing="ij")
    lumen_x, lumen_y = rng.uniform(-0.5, 0.5, 2)
    surface = _shade_wall(patient, x - lumen_x, y - lumen_y, rng)
    polyp_mask = np.zeros((size, size), bool)
    if patient.polyp_radius:
        direction = np.arctan2(-lumen_y, -lumen_x) + rng.uniform(-1.3, 1.3)  # on the wall, away from the lumen
        polyp_x = rng.uniform(0.25, 0.55) * np.cos(direction)
        polyp_y = rng.uniform(0.25, 0.55) * np.sin(direction)
        surface, polyp_mask = _add_polyp(surface, patient, x - polyp_x, y - polyp_y, rng)
    # Light that is reflected by tissue is redder, so the shadows are too.
    rgb_illumination = surface.illumination[..., None] ** np.array([0.85, 1.1, 1.2])
    ambient_color = np.array([0.09, 0.03, 0.02])
    image = surface.albedo * rgb_illumination + ambient_color
    image = image + (1 - image) * surface.specular[..., None]
    image = cv2.GaussianBlur(image.astype(np.float32), (0, 0), size / 300)
    fov_mask = np.abs(x) + np.abs(y) < 1.55  # an octagon: the frame without its corners
    image = (image + rng.normal(0, 0.005, image.shape)) * fov_mask[..., None]
    return (image.clip(0, 1) * 255).round().astype(np.uint8), (polyp_mask & fov_mask).astype(np.uint8)


def _shade_wall(patient: _Patient, dx: np.ndarray, dy: np.ndarray, rng: np.random.Generator) -> _Surface:
    """Shade the colon wall. `dx` and `dy` are each pixel's offset from the center of the lumen."""
    angle = np.arctan2(dy, dx) + rng.uniform(0, 2 * np.pi)
    radius = np.hypot(dx, dy) * (1 + 0.08 * np.cos(3 * angle)) + 1e-3  # haustra are triangular
    depth = -np.log(radius) + rng.uniform(0, 5)
    texture_x = (angle / (2 * np.pi) * _TEXTURE_SIZE).astype(np.float32)
    texture_y = (depth * 45).astype(np.float32)
    bumps = cv2.remap(patient.bump_texture, texture_x, texture_y, cv2.INTER_LINEAR, borderMode=cv2.BORDER_WRAP)
    vessels = cv2.remap(patient.vessel_texture, texture_x, texture_y, cv2.INTER_LINEAR, borderMode=cv2.BORDER_WRAP)

    # Each fold brightens toward its crest and casts a shadow on the wall behind it.
    fold_phase = (depth * patient.fold_frequency + 0.2 * np.sin(2 * angle + 2 * depth)) % 1
    crest = np.minimum(fold_phase**1.5, (1 - fold_phase) * 12)
    illumination = np.tanh(radius * rng.uniform(1.4, 2.4)) ** 1.6 * (0.66 + 0.36 * crest) * rng.uniform(0.9, 1.15)
    return _Surface(
        albedo=patient.color * (1 - vessels[..., None] * np.array([0.18, 0.55, 0.5])),
        illumination=illumination,
        specular=np.clip((bumps - 3.4 + 1.7 * crest**2) * 3, 0, 1) * np.clip(illumination * 2 - 0.6, 0, 1),
        bumps=bumps,
    )


def _add_polyp(
    wall: _Surface, patient: _Patient, dx: np.ndarray, dy: np.ndarray, rng: np.random.Generator
) -> tuple[_Surface, np.ndarray]:
    """Return the surface with a polyp, and its mask. `dx` and `dy` are each pixel's offset from the polyp's center."""
    angle = np.arctan2(dy, dx) + rng.uniform(0, 2 * np.pi)
    outline = 1 + sum(
        amplitude * np.cos(order * angle + phase)
        for order, (amplitude, phase) in enumerate(patient.polyp_harmonics, start=2)
    )
    radius = patient.polyp_radius * rng.uniform(0.8, 1.15)
    relative_distance = np.hypot(dx, dy) / (radius * outline)
    mask = relative_distance < 1
    dome_height = np.sqrt(np.clip(1 - relative_distance**2, 0, 1))
    shadow = 1 - 0.35 * np.exp(-np.clip(relative_distance - 1, 0, None) * 6)
    highlight = np.exp(-((np.hypot(dx + 0.2 * radius, dy + 0.25 * radius) / (0.13 * radius)) ** 2))
    surface = _Surface(
        albedo=np.where(mask[..., None], patient.color * patient.polyp_tint, wall.albedo),
        illumination=np.where(mask, 0.62 + 0.4 * dome_height + 0.012 * wall.bumps, wall.illumination * shadow),
        specular=np.where(mask, np.clip(highlight * (1.6 + 0.6 * wall.bumps) - 0.3, 0, 1), wall.specular),
        bumps=wall.bumps,
    )
    return surface, mask
