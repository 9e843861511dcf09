"""Regenerating a synthetic dataset from another training set.

Cross-validation and reduced real sets hold out frames that the original generator was trained on, so the generator is
trained again on each fold's training frames.
"""

import logging
from dataclasses import dataclass
from pathlib import Path
from typing import Self

from endosynth.annotation.settings import AnnotateSettings
from endosynth.data.dataset import Dataset
from endosynth.data.leakage import check_lineage_leakage
from endosynth.data.provenance import Credit, GenerateProvenance, Lineage
from endosynth.errors import InputError
from endosynth.generators.generation.request import DEFAULT_BATCH_SIZE, GenerationRequest
from endosynth.generators.registry import parse_generator_settings
from endosynth.generators.saved_model import read_model_card, resolve_model_directory
from endosynth.io.run_directory import RunDirectory
from endosynth.study.generation_stage import generate_study_images
from endosynth.study.train import train_generator
from endosynth.training.distributed import lock_shared_output_directory

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class RefitSpec:
    """Everything needed to train a synthetic dataset's generator again and to repeat its sampling."""

    provenance: GenerateProvenance
    ancestors: Lineage  # the training data of the models that are not retrained
    credit: Credit | None = None  # attribution of the data that the generator is retrained on
    reusable_images: Dataset | None = None  # a bundled model's images, which do not depend on the fold

    @classmethod
    def from_dataset(cls, images: Dataset, moved_parent: str = "") -> Self:
        """Read the spec from the provenance of `images`.

        `moved_parent` is the current path of the model that the generator was fine-tuned from, if that has moved.
        """
        provenance = images.info.made_by
        if not isinstance(provenance, GenerateProvenance) or _depends_on_local_files(provenance):
            raise InputError(
                "With --folds, --centres or --real-sizes the generator is retrained on each training set, and "
                f"{images.root} does not record how: it is not a plain result of `endosynth generate`. Prepare each "
                "fold with `endosynth prepare --fold`, train your generator on it, and compare the folds one by one."
            )
        lineage = images.info.lineage
        if provenance.is_bundled:
            if provenance.annotate or provenance.mode != "synthetic":
                raise InputError(
                    "With --folds, --centres or --real-sizes any frame may be held out, but a bundled model used real "
                    f"frames to produce {images.root}. Generate without --edit, or fine-tune the model first."
                )
            # Reopen the dataset without the audit's filter, which relied on frames that may now be held out.
            return cls(provenance, ancestors=lineage, reusable_images=Dataset.open(images.root))

        recorded_parent = provenance.settings.get("start_from")
        if recorded_parent:
            parent = moved_parent or recorded_parent
            if read_model_card(parent).compute_digest(resolve_model_directory(parent)) != provenance.parent:
                raise InputError(
                    f"{parent} has changed since the generator of {images.root} was fine-tuned from it. Restore it."
                )
            provenance = provenance.model_copy(update={"settings": provenance.settings | {"start_from": parent}})
        return cls(provenance, ancestors=lineage[:-1], credit=lineage[-1].credit if lineage else None)

    def refit(
        self,
        real: Dataset,
        output_directory: Path,
        sampling_batch_size: int = DEFAULT_BATCH_SIZE,
        *,
        holds_out_center: bool = False,
    ) -> Dataset:
        """Train the generator on the train split of `real` and return its images. See `train_generator`."""
        check_lineage_leakage(self.ancestors, real, "The generator's parent")
        if self.reusable_images:
            return self.reusable_images

        logger.info(f"Retraining the generator for {output_directory.name}")
        provenance = self.provenance
        run_directory = RunDirectory(output_directory)
        settings = parse_generator_settings(provenance.settings)
        with lock_shared_output_directory(run_directory.model, "train", {}):
            model = train_generator(
                real,
                settings,
                provenance.training_seed,
                run_directory.model,
                self.credit,
                sampling_batch_size,
                holds_out_center=holds_out_center,
            )
        request = GenerationRequest.model_validate(provenance, from_attributes=True)
        annotate_settings = None
        if provenance.annotate:
            annotate_settings = AnnotateSettings.model_validate(provenance.annotate, from_attributes=True)
        return generate_study_images(
            model,
            real,
            request,
            run_directory,
            batch_size=sampling_batch_size,
            annotate_settings=annotate_settings,
            prompt=provenance.prompt,
        )


def _depends_on_local_files(provenance: GenerateProvenance) -> bool:
    """Return whether an input was a local file or directory, of which the provenance records only a hash."""
    if provenance.mask or provenance.prompts:
        return True
    annotation = provenance.annotate
    if annotation is None:
        return False
    uses_local_sam = "/" not in annotation.sam  # a Hugging Face model name has the form "owner/model"
    return uses_local_sam or bool(annotation.prompts or annotation.segmenter)
