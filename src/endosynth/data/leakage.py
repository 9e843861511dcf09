"""Detecting held-out frames that a model has seen, without access to the model's training images.

A model records two hashes of each frame. The fingerprint is an exact hash. The perceptual hash has 256 bits: the signs
of the 16 × 16 lowest DCT frequencies of the grayscale detail in the field of view. It survives resizing and
re-encoding, and contains no color, brightness, outline or text. Perceptual hashes are stored in models, so changing
how they are computed requires a new format version. A frame that is checked against them may also have been mirrored,
rotated or cropped.
"""

from collections.abc import Callable, Collection, Iterable, Mapping, Sequence

import numpy as np

from endosynth.data.dataset import Dataset, DatasetInfo, Split
from endosynth.data.hash_alignment import HashSimilarity, compare_with_hashes, compute_match_threshold
from endosynth.data.origins import find_parent_indices
from endosynth.data.provenance import TrainingDataRecord
from endosynth.data.unlabeled import select_trainable_unlabeled_frames
from endosynth.errors import InputError
from endosynth.imaging.field_of_view import detect_field_of_view
from endosynth.imaging.resize import limit_image_size
from endosynth.matching.duplicates import compute_dct_descriptor
from endosynth.parallel import parallel_map
from endosynth.progress import track

HASH_BITS = 256
MAX_MATCH_DISTANCE = 56  # the largest Hamming distance at which two hashes count as the same frame

_MAX_IMAGE_SIZE = 256
_QUERY_CHUNK_SIZE = 256
_SPLIT_NAMES = {"train": "training", "val": "validation", "test": "test"}

# Fingerprint -> perceptual hash. The perceptual hash is "" if it is unknown or the frame is blank.
type FrameHashes = Mapping[str, str]


def compute_perceptual_hash(image: np.ndarray) -> str:
    """Return the hexadecimal perceptual hash of a uint8 image (height, width, 3), or "" if the image is blank."""
    descriptor, _ = _describe_frame(image)
    return _encode_signs(descriptor)


def compute_perceptual_hashes(dataset: Dataset) -> list[str]:
    hashes = parallel_map(lambda index: compute_perceptual_hash(dataset.read_image(index)), range(len(dataset)))
    return list(track(hashes, "Hashing frames", len(dataset)))


def compute_hamming_distances(queries: Sequence[str], references: Collection[str]) -> np.ndarray:
    """Return the distance from each perceptual hash in `queries` to its nearest reference, capped at 128."""
    query_signs = _unpack_signs(queries)
    reference_signs = _unpack_signs(references).T
    chunks = np.split(query_signs, range(_QUERY_CHUNK_SIZE, len(queries), _QUERY_CHUNK_SIZE))
    dot_products = np.concatenate([(chunk @ reference_signs).max(axis=1, initial=0) for chunk in chunks])
    # The dot product of two sign vectors is HASH_BITS minus twice their Hamming distance.
    return (HASH_BITS - dot_products.astype(int)) // 2


def match_perceptual_hashes(
    load_image: Callable[[int], np.ndarray], image_count: int, references: Collection[str]
) -> np.ndarray:
    """Return boolean (image_count,): whether each image, as it is or transformed, has a hash in `references`."""
    reference_signs = _unpack_signs(references)

    def compare_image(index: int) -> tuple[str, HashSimilarity]:
        descriptor, fov_mask = _describe_frame(load_image(index))
        return _encode_signs(descriptor), compare_with_hashes(descriptor, fov_mask, reference_signs)

    results = list(track(parallel_map(compare_image, range(image_count)), "Checking for leakage", image_count))
    distances = compute_hamming_distances([perceptual_hash for perceptual_hash, _ in results], references)
    similarities = [similarity for _, similarity in results]
    best_similarities = np.array([similarity.best for similarity in similarities])
    threshold = compute_match_threshold(similarities, len(references))
    return (distances <= MAX_MATCH_DISTANCE) | (best_similarities >= threshold)


def hash_frames(dataset: Dataset) -> dict[str, str]:
    """Return the fingerprint and perceptual hash of every frame in `dataset`."""
    return dict(zip(dataset.get_fingerprints(), compute_perceptual_hashes(dataset), strict=True))


def get_seen_frames(lineage: Iterable[TrainingDataRecord]) -> dict[str, str]:
    """Return the hashes of all training and validation frames in `lineage`."""
    frames: dict[str, str] = {}
    for record in lineage:
        frames |= record.train | record.val
    return frames


def get_training_frames(lineage: Iterable[TrainingDataRecord], *, private_only: bool = False) -> dict[str, str]:
    """Return the hashes of the training frames in `lineage`, skipping public datasets if `private_only` is set."""
    frames: dict[str, str] = {}
    for record in lineage:
        if not (private_only and record.public):
            frames |= record.train
    return frames


def get_declared_frames(info: DatasetInfo) -> dict[str, str]:
    """Return the frames in `info.trained_on`, with their perceptual hashes where `info.lineage` has them."""
    return _add_perceptual_hashes(info.trained_on, info.lineage)


def find_known_frames(frames: Dataset, known: FrameHashes, full_dataset: Dataset) -> np.ndarray:
    """Return boolean (len(frames),): whether each frame is in `known`, possibly re-encoded or transformed.

    `frames` is a subset of `full_dataset`. A known frame that is itself in `full_dataset`, or is one of its trainable
    unlabeled frames, matches only exactly, because `prepare` has already compared it with the other frames more
    accurately than a perceptual hash can.
    """
    is_known = np.array([fingerprint in known for fingerprint in frames.get_fingerprints()], bool)
    if not any(known.values()):
        return is_known
    unlabeled = select_trainable_unlabeled_frames(full_dataset)
    external_fingerprints = known.keys() - {*full_dataset.get_fingerprints(), *unlabeled.get_fingerprints()}
    external_hashes = sorted(known[fingerprint] for fingerprint in external_fingerprints if known[fingerprint])
    if external_hashes:
        is_known |= match_perceptual_hashes(frames.read_image, len(frames), external_hashes)
    return is_known


def check_leakage(
    known: FrameHashes, real: Dataset, splits: Sequence[Split] | None, *, subject: str, remedy: str
) -> None:
    """Raise `InputError` if a model has seen any frame in the held-out `splits` of `real`.

    Args:
        known: The frames that the model has seen.
        real: The whole real dataset.
        splits: The splits to check. None checks every frame, as cross-validation may hold out any of them.
        subject: The start of the error message, which names the model.
        remedy: The end of the error message, which gives the next step.
    """
    if splits is None:
        held_out = real
        description = "frames that this comparison may hold out"
    else:
        held_out = real.split(*splits)
        description = f"{' and '.join(_SPLIT_NAMES[split] for split in splits)} frames"
    leaked = held_out.select(find_known_frames(held_out, known, real))
    if len(leaked):
        example = leaked.table["source"].iat[0] or leaked.table["file_name"].iat[0]
        raise InputError(f"{subject} has seen {len(leaked):,} of the {description}, such as {example}. {remedy}")


def check_lineage_leakage(
    lineage: Iterable[TrainingDataRecord], real: Dataset, subject: str, *, any_split: bool = False
) -> None:
    """Raise `InputError` if the model `subject` or an ancestor was trained or validated on a test frame of `real`.

    Set `any_split` if folds or smaller training sets may hold out any frame.
    """
    check_leakage(
        get_seen_frames(lineage),
        real,
        None if any_split else ["test"],
        subject=f"{subject}, or a model it was fine-tuned from,",
        remedy="Test on other frames, or train a new generator on this dataset's train split.",
    )


def check_declared_leakage(images: Dataset, real: Dataset) -> None:
    """Raise `InputError` if the metadata of the generated `images` shows that they depend on test frames of `real`."""
    info = images.info
    frames_by_model = {
        "generator": get_declared_frames(info),
        "mask source": _add_perceptual_hashes(info.made_by.get_annotator_fingerprints(), info.lineage),
    }
    for model, known in frames_by_model.items():
        check_leakage(
            known,
            real,
            ["test"],
            subject=f"The {model} of these images",
            remedy="Train it on this dataset's train split, and create the images again.",
        )
    check_lineage_leakage(info.lineage, real, "The generator of these images")
    splits = real.table["split"].to_numpy()
    derived_count = sum("test" in splits[indices] for indices in find_parent_indices(images, real))
    if derived_count:
        raise InputError(
            f"{derived_count} of these images were made from test frames. Create them from the train split only."
        )


def _add_perceptual_hashes(fingerprints: Iterable[str], lineage: Iterable[TrainingDataRecord]) -> dict[str, str]:
    seen_frames = get_seen_frames(lineage)
    return {fingerprint: seen_frames.get(fingerprint, "") for fingerprint in fingerprints}


def _describe_frame(image: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the DCT descriptor whose signs are the perceptual hash, and the field of view that it covers."""
    image = limit_image_size(image, _MAX_IMAGE_SIZE)
    fov_mask = detect_field_of_view(image)
    return compute_dct_descriptor(image, fov_mask), fov_mask


def _encode_signs(descriptor: np.ndarray) -> str:
    return np.packbits(descriptor > 0).tobytes().hex() if descriptor.any() else ""


def _unpack_signs(hashes: Collection[str]) -> np.ndarray:
    """Return float32 (n, HASH_BITS) of ±1. An empty hash gives zeros, which is at chance distance from every hash."""
    packed = bytes.fromhex("".join(value or "0" * (HASH_BITS // 4) for value in hashes))
    signs = np.unpackbits(np.frombuffer(packed, np.uint8)).reshape(-1, HASH_BITS).astype(np.float32) * 2 - 1
    is_empty = np.array([not value for value in hashes], bool)
    signs[is_empty] = 0
    return signs
