"""Checks that a generator has not seen the held-out data, which would bias a study's results upward."""

import json
from pathlib import Path

from endosynth.auditing.privacy import copies
from endosynth.data.dataset import Dataset
from endosynth.data.leakage import check_leakage, check_lineage_leakage, get_training_frames
from endosynth.data.origins import get_input_names
from endosynth.data.provenance import Lineage
from endosynth.errors import InputError
from endosynth.generators.saved_model import read_model_card
from endosynth.generators.starters import GI_STARTER
from endosynth.io.atomic import hash_bytes, write_file
from endosynth.study.planning.plan import Plan

_MAX_CHANCE_MATCH_FRACTION = 0.05  # if a larger fraction of the images resembles test frames, they count as copies


def check_parent_overlap(plan: Plan, real: Dataset) -> None:
    """Check that the model to be fine-tuned, if any, was not trained on frames that the study holds out."""
    parent = plan.generator.start_from
    lineage = read_model_card(parent).lineage if parent else ()
    check_starter_weights(plan, lineage)
    if not parent:
        return
    subject = f"The model {parent}"
    check_lineage_leakage(lineage, real, subject, any_split=plan.compare.requires_refit)
    check_leakage(
        get_training_frames(lineage, private_only=True),
        real,
        ["val"],
        subject=subject,
        remedy="They calibrate the copy check. Prepare the data with the model's original splits, or omit --from.",
    )


def descends_from_starter(lineage: Lineage) -> bool:
    """Return whether `lineage` includes all the training data of `starter:gi`, and so of the `starter_weights`."""
    return all(record in lineage for record in read_model_card(GI_STARTER).lineage)


def check_starter_weights(plan: Plan, lineage: Lineage) -> None:
    """The leakage checks and the credits of a study cover only the `lineage` of its generated images."""
    if plan.compare.starter_weights and not descends_from_starter(lineage):
        raise InputError(
            f"`starter_weights` needs images of {GI_STARTER}, or of a model that was fine-tuned from it. "
            "Remove that setting."
        )


def find_ambiguous_test_copies(images: Dataset, real: Dataset, cache_directory: Path) -> list[str]:
    """Return the file names of the few images that may resemble a test frame by chance.

    Raises `InputError` if any image clearly copies a test frame, or if too many resemble one.
    """
    test_split = real.split("test")
    cache_key = hash_bytes((images.compute_digest() + test_split.compute_digest()).encode())
    cache_path = cache_directory / f"doubtful-{cache_key}.json"
    if not cache_path.exists():
        write_file(cache_path, json.dumps(_search_test_split(images, test_split)))
    return json.loads(cache_path.read_bytes())


def _search_test_split(images: Dataset, test_split: Dataset) -> list[str]:
    matches = copies.find_matches(copies.index_dataset(images), copies.index_dataset(test_split))
    is_ambiguous = matches.whole_frame_similarity >= copies.MIN_COPY_THRESHOLD
    is_copy = matches.similarity >= copies.MAX_COPY_THRESHOLD
    if is_ambiguous.mean() > _MAX_CHANCE_MATCH_FRACTION:
        is_copy |= is_ambiguous
    copy_names = get_input_names(images)[is_copy]
    if len(copy_names):
        raise InputError(
            f"{len(copy_names)} of these images copy test frames, such as {copy_names.iat[0]}. Their generator has "
            "probably seen the test split. Train it on the train split only."
        )
    return images.table["file_name"][is_ambiguous].tolist()
