"""The `generate` command: write a dataset of images from a trained model, one batch at a time."""

__lazy_modules__ = ["endosynth.preparation.opening", "endosynth.report.thumbnails"]

import json
import shutil
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from endosynth.data.boxes import BOXES_COLUMN, compute_mask_boxes, format_boxes
from endosynth.data.dataset import Dataset, DatasetInfo, is_dataset, read_dataset_image, write_png
from endosynth.data.provenance import GenerateProvenance, list_credits
from endosynth.errors import InputError
from endosynth.generators.conditioning.mask_files import MaskInput
from endosynth.generators.generation.request import (
    BALANCED_MIX,
    GenerationRequest,
    resolve_batch_size,
)
from endosynth.generators.generation.sampler import ImageSampler
from endosynth.generators.generation.scheduler import read_prompts_file
from endosynth.generators.saved_model import Model, format_credit, load_model, log_credits
from endosynth.generators.spec import Origin
from endosynth.imaging.watermark.metadata import write_png_with_source_type
from endosynth.io.atomic import get_relative_path, hash_bytes, write_file
from endosynth.migration.datasets import migrate_provenance
from endosynth.parallel import parallel_map
from endosynth.preparation.opening import open_real_dataset
from endosynth.progress import format_count
from endosynth.report.result import Result, command
from endosynth.report.thumbnails import Gallery, load_first_thumbnails
from endosynth.training.distributed import distribute_jobs, lock_shared_output_directory, run_on_main_process

_JOURNAL_DIRECTORY = ".rows"  # the metadata rows of each finished batch, until the dataset is complete


class GenerationResult(Result):
    """The result of `generate`."""

    path: Path
    count: int
    origin: str
    has_masks: bool
    has_boxes: bool
    credits: list[str]  # the source and terms of each dataset that the model was trained on

    def __str__(self) -> str:
        images = format_count(self.count, f"{self.origin} image")
        if self.has_masks:
            return f"Wrote {images} with masks."
        return f"Wrote {images} with boxes." if self.has_boxes else f"Wrote {images}."

    def _render_page(self) -> str:
        return self._render_summary("\n".join([str(self), *map(format_credit, self.credits)]))

    def _get_thumbnails(self, directory: Path) -> "Gallery":
        return load_first_thumbnails(directory / "images", directory / "masks")

    def _can_show_thumbnails(self, directory: Path) -> bool:
        """An unaudited image may copy a training image, so show it only if all training images are public."""
        return self.origin == "synthetic" and not Dataset.open(directory).info.trained_on


@command
def generate(
    model: str | Path | None = None,
    n: int = 100,
    out: str | Path = "synthetic",
    *,
    prompt: str | None = None,
    prompts: str | Path | None = None,
    label: str | None = None,
    mask: MaskInput | None = None,
    mix: str = BALANCED_MIX,
    lesion_area: str | Sequence[float] | None = None,
    size: int | None = None,
    guidance: float | None = None,
    steps: int | None = None,
    edit: str | Path | None = None,
    data: str | Path | None = None,
    batch: int | None = None,
    seed: int = 0,
    device: str | None = None,
) -> GenerationResult:
    """Generate a dataset of images with a trained model. Repeating an interrupted call resumes it.

    Args:
        model: A model directory, a run directory, or a bundled model's name, such as "starter:gi". The default is
            "starter", which generates polyp images with masks.
        n: The number of images.
        out: The output directory.
        prompt: A text prompt for every image.
        prompts: A text file with one prompt per line, used in rotation.
        label: The class of every image.
        mask: Masks to condition on, used in rotation: a file, a directory, or an array (h, w) or (count, h, w).
        mix: The class proportions: "balanced", "real", or weights such as "polyp=3,healthy=1".
        lesion_area: The minimum and maximum area of each sampled mask, as fractions of the field of view: a pair, or
            text such as "0.005,0.02". By default the areas follow those of the training masks.
        size: Each image is resized to fit a square of this size, and padded with black. By default each image has the
            aspect ratio of a training image.
        guidance: The guidance scale. By default the model's setting.
        steps: The number of sampler steps. By default the model's setting.
        edit: A prepared dataset. New lesions are inpainted into its training images, instead of generating whole ones.
        data: The prepared dataset that the model was trained on, if it has moved. Only generators that transform their
            training images need it.
        batch: The number of images generated at once, by default chosen for the device. It affects only rounding.
        seed: The random seed.
        device: "cpu", "cuda", "cuda:N" or "mps". The default is CUDA if it is available, and otherwise the CPU.
    """
    options = {
        "count": n,
        "mode": "edited" if edit else "synthetic",
        "mix": mix,
        "label": label,
        "guidance": guidance,
        "steps": steps,
        "lesion_area": lesion_area,
        "size": size,
        "seed": seed,
    }
    request = GenerationRequest.validate_input(options, "The request")
    loaded_model = load_model(model)
    method = loaded_model.get_generation_method(request.mode)
    real_dataset = None
    if edit:
        real_dataset = _open_edit_dataset(Path(edit))
    elif data and method != "sample":
        real_dataset = loaded_model.card.open_training_images(Path(data))
    generate_dataset(
        loaded_model,
        request,
        Path(out),
        real_dataset=real_dataset,
        prompt=prompt,
        prompts_file=Path(prompts) if prompts else None,
        masks=mask,
        batch_size=batch,
    )
    return GenerationResult(
        path=Path(out),
        count=n,
        origin=_get_origin(loaded_model, request),
        has_masks=bool(loaded_model.card.conditioning.mask_classes),
        has_boxes=bool(loaded_model.card.conditioning.label_map_classes),
        credits=list_credits(loaded_model.card.lineage),
    )


def generate_dataset(
    model: Model,
    request: GenerationRequest,
    output_directory: Path,
    *,
    real_dataset: Dataset | None = None,
    prompt: str | None = None,
    prompts_file: Path | None = None,
    masks: MaskInput | None = None,
    batch_size: int | None = None,
) -> Dataset:
    """Generate, or finish generating, a dataset in `output_directory`. Every process of a distributed job calls this.

    Args:
        model: A model that has been saved, since the provenance records the digest of its files.
        request: The options. Its mode must be "synthetic" or "edited".
        output_directory: Locked for the duration of the call.
        real_dataset: For the mode "edited", the dataset whose training split is inpainted. Otherwise the dataset that
            contains the model's training images, if it needs them; by default the one that its card refers to.
        prompt: A prompt for every image.
        prompts_file: A text file with one prompt per line.
        masks: A mask file, a directory of them, or an array.
        batch_size: The number of images generated at once.
    """
    batch_size = resolve_batch_size(batch_size, model.card.settings.size)
    prompts = None if prompt is None else [prompt]
    prompts_digest = None
    if prompts_file:
        if prompt is not None:
            raise InputError("Pass either --prompt or --prompts, not both.")
        prompts = read_prompts_file(prompts_file)
        prompts_digest = hash_bytes("\n".join(prompts).encode())
    sampler = ImageSampler.create(model, request, real_dataset=real_dataset, prompts=prompts, masks=masks)
    real_images = sampler.real_images
    card = model.card
    job = {
        **request.model_dump(exclude=None if request.parent_percent else {"parent_percent"}),
        "label": request.label or model.fixed_label,
        "prompts": prompts_digest,
        "mask": sampler.scheduler.masks_digest,
        "prompt": prompt,
        "generator": card.settings.name,
        "settings": card.settings.model_dump(),
        "training_seed": card.seed,
        "parent": card.parent,
        "is_bundled": not card.trained_on,
        "weights": card.compute_digest(model.directory),
        "input_frames_digest": real_images.compute_digest() if real_images else None,
    }
    with lock_shared_output_directory(output_directory, "generate", job, migrate_v1=_migrate_job):
        pending_indices = []
        if not is_dataset(output_directory):
            pending_indices = sorted(set(range(request.count)) - _read_journal(output_directory).keys())
        batches = [pending_indices[start : start + batch_size] for start in range(0, len(pending_indices), batch_size)]
        distribute_jobs(batches, lambda indices: _write_batch(sampler, indices, output_directory), "Generating images")
        run_on_main_process(lambda: _finalize_dataset(model, real_images, job, output_directory))
    log_credits(card)
    return Dataset.open(output_directory)


def _migrate_job(job: dict[str, Any]) -> dict[str, Any]:
    return {"lesion_area": None, "size": None} | migrate_provenance(job)


def _get_origin(model: Model, request: GenerationRequest) -> Origin:
    return "edited" if model.get_generation_method(request.mode) == "inpaint" else model.capabilities.origin


def _open_edit_dataset(path: Path) -> Dataset:
    if not is_dataset(path):
        raise InputError(
            f"--edit needs real images to inpaint, and {path} is not a prepared dataset. "
            "Pass a dataset with masks, from `endosynth prepare`."
        )
    return open_real_dataset(path, path, seed=0)


def _write_batch(sampler: ImageSampler, indices: Sequence[int], output_directory: Path) -> None:
    """Generate and write the images at `indices`, then record their metadata rows in the journal."""
    origin = _get_origin(sampler.model, sampler.request)
    samples = sampler.generate_batch(indices)

    def write_sample(index: int) -> dict[str, str]:
        sample = samples[index]
        row = sample.get_metadata() | {
            "file_name": f"images/{index:06d}.png",
            # Images made from the same real image are not independent, so they share a group.
            "group": f"edit-{hash_bytes(sample.sources[0].encode())}" if sample.sources else f"drawn-{index:06d}",
            "split": "train",
            "origin": origin,
        }
        if sample.mask is not None:
            row["mask_file_name"] = f"masks/{index:06d}.png"
            write_png(output_directory / row["mask_file_name"], sample.mask)
        write_png_with_source_type(output_directory / row["file_name"], sample.image, origin)
        return row

    rows = dict(zip(indices, parallel_map(write_sample, indices), strict=True))
    write_file(output_directory / _JOURNAL_DIRECTORY / f"{indices[0]}.json", json.dumps(rows))


def _read_journal(output_directory: Path) -> dict[int, dict[str, str]]:
    """Return the metadata rows of the images written so far, by index."""
    batch_files = (output_directory / _JOURNAL_DIRECTORY).glob("[0-9]*.json")
    return {int(index): row for path in batch_files for index, row in json.loads(path.read_bytes()).items()}


def _finalize_dataset(model: Model, real_images: Dataset | None, job: dict[str, Any], output_directory: Path) -> None:
    """Replace the journal by the dataset's metadata files."""
    if not is_dataset(output_directory):
        rows = [row for _, row in sorted(_read_journal(output_directory).items())]
        for row in rows:
            if "mask_file_name" in row and BOXES_COLUMN not in row:  # written by a job of format version 1
                mask = read_dataset_image(output_directory / row["mask_file_name"], "L")
                row[BOXES_COLUMN] = format_boxes(compute_mask_boxes(mask, model.card.conditioning.mask_classes))
        Dataset.create(output_directory, _create_dataset_info(model, real_images, job, output_directory), rows)
    shutil.rmtree(output_directory / _JOURNAL_DIRECTORY, ignore_errors=True)


def _create_dataset_info(
    model: Model, real_images: Dataset | None, job: dict[str, Any], output_directory: Path
) -> DatasetInfo:
    card = model.card
    # The audit searches these images for copies, so they include the private training data of every ancestor.
    fingerprints = set(card.trained_on)
    for record in card.lineage:
        if not record.public:
            fingerprints.update(record.train)
    data_path = None
    if real_images:
        fingerprints.update(real_images.get_fingerprints())
        data_path = get_relative_path(real_images.root, output_directory)
    elif card.data_directory:
        data_path = get_relative_path(model.directory / card.data_directory, output_directory)
    return DatasetInfo(
        classes=model.classes,
        mask_classes=card.conditioning.mask_classes,
        box_classes=card.conditioning.label_map_classes[1:],
        phantom=card.phantom,
        trained_on=tuple(sorted(fingerprints)),
        lineage=card.lineage,
        made_by=GenerateProvenance(data=data_path, **job),
    )
