"""The generation stage of a study: sample the images, and predict their masks if the generator produces none."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import pandas as pd

from endosynth.annotation.annotate import annotate_dataset
from endosynth.annotation.settings import AnnotateSettings
from endosynth.data.dataset import Dataset, is_dataset
from endosynth.data.provenance import GenerateProvenance
from endosynth.generators.generation.generate import generate_dataset
from endosynth.generators.generation.request import GenerationRequest
from endosynth.generators.saved_model import Model
from endosynth.io.atomic import write_file
from endosynth.io.output_directory import lock_output_directory
from endosynth.io.run_directory import RunDirectory
from endosynth.migration.datasets import migrate_provenance
from endosynth.training.distributed import run_on_main_process


def generate_study_images(
    model: Model,
    real: Dataset,
    request: GenerationRequest,
    run_directory: RunDirectory,
    *,
    batch_size: int,
    annotate_settings: AnnotateSettings | None,
    prompt: str | None = None,
) -> Dataset:
    """Write and return `run_directory.synthetic`. With `annotate_settings`, masks are predicted for the images.

    If `request.mode` is "both", half of the images are fully synthetic and half are inpainted into real images.
    """

    def generate_part(part_request: GenerationRequest, directory: Path) -> Dataset:
        return generate_dataset(model, part_request, directory, real_dataset=real, prompt=prompt, batch_size=batch_size)

    image_directory = run_directory.unannotated if annotate_settings else run_directory.synthetic
    if request.mode == "both":
        parts = {
            part_request.mode: generate_part(part_request, run_directory.get_part_directory(part_request.mode))
            for part_request in _split_request(request)
        }
        run_on_main_process(lambda: _merge_parts(parts, image_directory))
        images = Dataset.open(image_directory)
    else:
        images = generate_part(request, image_directory)
    if annotate_settings is None:
        return images

    settings = annotate_settings.model_copy(update={"seed": request.seed})
    reference = None if settings.shapes else real
    run_on_main_process(lambda: annotate_dataset(images, run_directory.synthetic, settings, reference=reference))
    return Dataset.open(run_directory.synthetic)


def _split_request(request: GenerationRequest) -> list[GenerationRequest]:
    edited_count = request.count // 2
    counts = {"synthetic": request.count - edited_count, "edited": edited_count}
    return [request.model_copy(update={"mode": mode, "count": count}) for mode, count in counts.items() if count]


def _merge_parts(parts: Mapping[Any, Dataset], output_directory: Path) -> None:
    """Combine the datasets of each mode into one, whose provenance records how to generate all of them again."""
    job = {mode: part.info.made_by.model_dump(mode="json") for mode, part in parts.items()}
    with lock_output_directory(output_directory, "generate", job, migrate_v1=_migrate_merge_job):
        if is_dataset(output_directory):
            return
        table = pd.concat([_copy_with_prefix(part, f"{mode}-", output_directory) for mode, part in parts.items()])
        # The edited part's record lists the inpainted real images as well as the generator's training images.
        info = parts.get("edited", parts["synthetic"]).info
        provenance = info.made_by.model_copy(update={"count": len(table), "mode": "both"})
        Dataset.create(output_directory, info.model_copy(update={"made_by": provenance}), table)


def _copy_with_prefix(part: Dataset, prefix: str, output_directory: Path) -> pd.DataFrame:
    """Copy the images and masks of `part` under prefixed file names, and return its table with the new names."""
    table = part.table.copy()
    for column in ("file_name", "mask_file_name"):
        table[column] = part.table[column].str.replace("/", f"/{prefix}")
        for old_name, new_name in zip(part.table[column], table[column], strict=True):
            if old_name:
                write_file(output_directory / new_name, (part.root / old_name).read_bytes())
    return table


def _migrate_merge_job(job: dict[str, Any]) -> dict[str, Any]:
    migrated = dict(job)
    for mode in job.keys() & {"synthetic", "edited"}:
        provenance = GenerateProvenance.model_validate(migrate_provenance(job[mode]))
        migrated[mode] = provenance.model_dump(mode="json")
    return migrated
