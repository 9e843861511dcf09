"""The `annotate` command: add masks to images that have none."""

import json
import logging
import shutil
from collections.abc import Sequence
from itertools import islice
from pathlib import Path

import numpy as np
from pydantic_core import to_json

from endosynth.annotation.annotator import Annotator, LazySegmenter
from endosynth.annotation.classes import is_empty_mask
from endosynth.annotation.prompt_table import PromptTable
from endosynth.annotation.prompts import PromptsByFrame
from endosynth.annotation.pseudo_labels import fit_segmenter, load_segmenter
from endosynth.annotation.settings import DEFAULT_SAM_MODEL, DEFAULT_SEGMENTER_STEPS, AnnotateSettings, ShapeMode
from endosynth.annotation.writing import write_annotated_dataset
from endosynth.data.dataset import INFO_FILE, TABLE_FILE, Dataset, is_dataset
from endosynth.data.leakage import hash_frames
from endosynth.data.provenance import MaskCounts
from endosynth.downstream.inference.predictor import CARD_FILE, Predictor
from endosynth.errors import InputError
from endosynth.io.atomic import hash_bytes
from endosynth.io.file_tree import FileTree
from endosynth.io.output_directory import lock_output_directory, record_inputs
from endosynth.io.records import read_json
from endosynth.preparation.opening import open_images
from endosynth.preparation.prepare import prepare
from endosynth.progress import format_count
from endosynth.report.result import Result, command
from endosynth.report.thumbnails import Gallery, load_first_thumbnails

logger = logging.getLogger(__name__)

_WORK_DIRECTORY = ".work"
_MIN_LESION_MASKS = 10  # in the input's train split, for a segmenter to be trained on it without `like`


class Annotation(MaskCounts, Result):
    path: Path
    images: int
    mask_classes: tuple[str, ...]

    def __str__(self) -> str:
        counts = {}
        for method, count in self.by_method.items():
            counts[f"model-labelled, from {'a segmenter' if method == 'segmenter' else method}"] = count
        counts["given, and kept unchanged"] = self.given
        counts["empty, because the frame's label means no lesion"] = self.from_label
        counts["still missing: the frame had no prompt, or nothing was detected"] = self.missing
        lines = [f"Wrote {format_count(self.images, 'image')} with masks."]
        lines += [f"  {count:,} {description}" for description, count in counts.items() if count]
        if "shapes" in self.by_method:
            lines.append("Masks from shapes are inaccurate. Inspect them, or give --prompts, --like or --segmenter.")
        if self.model_labelled_in_test:
            lines.append(
                f"{self.model_labelled_in_test:,} test masks are model-labelled. "
                "A score on them measures agreement with that model."
            )
        return "\n".join(lines)

    def _get_thumbnails(self, directory: Path) -> Gallery:
        return load_first_thumbnails(directory / "images", directory / "masks")


@command
def annotate(
    data: str | Path,
    out: str | Path,
    *,
    prompts: str | Path | None = None,
    segmenter: str | Path | None = None,
    like: str | Path | None = None,
    shapes: ShapeMode | None = None,
    refine: bool = True,
    healthy: Sequence[str] = (),
    sam: str = DEFAULT_SAM_MODEL,
    size: int | None = None,
    steps: int = DEFAULT_SEGMENTER_STEPS,
    synthetic: bool = False,
    split: bool = True,
    seed: int = 0,
    device: str | None = None,
) -> Annotation:
    """Copy `data` to a new dataset, with a mask for each image that had none. Repeating a call resumes it.

    A mask comes from SAM if the frame has boxes or points. Otherwise it comes from a segmenter, which is given, or
    trained on `like` or on the masks in `data`. The last resort is SAM prompted with round shapes.

    Args:
        data: A prepared dataset, or any input that `prepare` accepts.
        out: The output directory.
        prompts: A CSV table of boxes or points. They replace the boxes that a frame already has.
        segmenter: The output directory of `compare` or `run`, whose best segmenter predicts the masks.
        like: Data with masks. A segmenter is trained on its train split.
        shapes: Prompt SAM with circles and contours, and keep the "likeliest" masks or "all" of them.
        refine: Refine each of the segmenter's regions with SAM.
        healthy: Additional labels that mean no lesion.
        sam: The hub name or the directory of the SAM model.
        size: The size of SAM's square input in pixels. The default is 224, or 320 if there are point prompts.
        steps: The number of optimizer steps, if a segmenter is trained.
        synthetic: If `data` is not a prepared dataset, treat it as a generator's images.
        split: If `data` is not a prepared dataset, split it as `prepare` does.
        seed: The seed for splitting and for training the segmenter.
        device: "cpu", "cuda", "cuda:N" or "mps". The default is CUDA if it is available, and otherwise the CPU.
    """
    options = {
        "shapes": shapes,
        "refine": refine,
        "healthy": healthy,
        "sam": sam,
        "size": size,
        "steps": steps,
        "synthetic": synthetic,
        "split": split,
        "seed": seed,
    }
    return annotate_dataset(
        Path(data),
        Path(out),
        AnnotateSettings.validate_input(options, "The configuration"),
        prompts_path=Path(prompts) if prompts else None,
        segmenter_directory=Path(segmenter) if segmenter else None,
        reference=Path(like) if like else None,
    )


def annotate_dataset(
    data: Dataset | Path,
    output_directory: Path,
    settings: AnnotateSettings,
    *,
    prompts_path: Path | None = None,
    segmenter_directory: Path | None = None,
    reference: Dataset | Path | None = None,
) -> Annotation:
    """Implement `annotate`, whose `like` is `reference` here. A path that is not a dataset is converted first."""
    mask_sources = [segmenter_directory, reference, settings.shapes]
    if sum(source is not None for source in mask_sources) > 1:
        raise InputError("--segmenter, --like and --shapes are alternative sources of masks. Give only one.")
    table = PromptTable.read(prompts_path) if prompts_path else None
    predictor = None
    predictor_digest = None
    if segmenter_directory:
        predictor, predictor_directory = load_segmenter(segmenter_directory)
        predictor_digest = hash_bytes(_read_compact_json(predictor_directory / CARD_FILE))
    data = _open_if_dataset(data)
    if reference is not None:
        reference = _open_if_dataset(reference)
    sam_path = Path(settings.sam)
    inputs = settings.model_dump() | {
        "sam": _compute_input_digest(sam_path) if sam_path.is_dir() else settings.sam,
        "data": _compute_input_digest(data),
        "prompts": hash_bytes(table.path.read_bytes()) if table else None,
        "segmenter": predictor_digest,
        "like": None if reference is None else _compute_input_digest(reference),
    }
    with lock_output_directory(output_directory, "annotate", {}):
        # Inputs are compared only once a mask exists, so a call with corrected inputs can reuse the directory.
        if is_dataset(output_directory) or (output_directory / "masks").exists():
            record_inputs(output_directory, inputs)
        if not is_dataset(output_directory):
            work_directory = output_directory / _WORK_DIRECTORY / hash_bytes(json.dumps(inputs).encode())
            annotator = _create_annotator(data, reference, table, predictor, settings, work_directory)
            write_annotated_dataset(annotator, inputs, output_directory, work_directory)
        shutil.rmtree(output_directory / _WORK_DIRECTORY, ignore_errors=True)
        annotated = Dataset.open(output_directory)
    provenance = annotated.info.made_by.annotate
    if provenance is None or provenance.masks is None:
        raise InputError(f"{output_directory / INFO_FILE} lacks `made_by.annotate.masks`. Give a new --out directory.")
    return Annotation(
        path=output_directory,
        images=len(annotated),
        mask_classes=annotated.info.mask_classes,
        **dict(provenance.masks),
    )


def _open_if_dataset(data: Dataset | Path) -> Dataset | Path:
    return Dataset.open(data) if isinstance(data, Path) and is_dataset(data) else data


def _compute_input_digest(data: Dataset | Path) -> str:
    if isinstance(data, Path):
        return FileTree.scan(data).compute_digest()
    _check_file_names_are_inside(data)
    return hash_bytes(data.compute_digest().encode() + _read_compact_json(data.root / INFO_FILE))


def _read_compact_json(path: Path) -> bytes:
    """Return a record as it is stored, without whitespace. Its digest then does not depend on migrations."""
    return to_json(read_json(path))


def _check_file_names_are_inside(dataset: Dataset) -> None:
    """The file names are reused in the output directory, so they must not point outside it."""
    for name in (*dataset.table["file_name"], *dataset.table["mask_file_name"]):
        if Path(name).anchor or ".." in Path(name).parts:
            raise InputError(
                f"{dataset.root / TABLE_FILE} lists {name}, which is outside its directory. "
                "Move the file into the dataset, and update the table."
            )


def _create_annotator(
    data: Dataset | Path,
    reference: Dataset | Path | None,
    table: PromptTable | None,
    predictor: Predictor | None,
    settings: AnnotateSettings,
    work_directory: Path,
) -> Annotator:
    real = reference
    if isinstance(real, Path):
        real = _prepare_input(real, work_directory / "like", settings.seed, split=True, quality_filter=True)
    dataset = _convert_data(data, real, settings, work_directory / "data")
    if not len(dataset):
        raise InputError(f"{_get_input_path(data)} contains no images.")

    train = (dataset if real is None else real).split("train")
    examples = train.select(_find_frames_with_masks(train))
    can_train_segmenter = _has_lesion_masks(examples, _MIN_LESION_MASKS if reference is None else 1)
    if reference is not None and not can_train_segmenter:
        raise InputError(
            f"The train split of {_get_input_path(reference)} has no masks to learn from. Give --like data with masks."
        )
    segmenter = None
    if predictor:
        segmenter = LazySegmenter(
            classes=predictor.target.classes,
            trained_on=predictor.card.trained_on,
            get_frame_hashes=predictor.card.get_frame_hashes,
            load=lambda: predictor,
        )
    elif can_train_segmenter:
        segmenter = LazySegmenter(
            classes=examples.info.mask_classes,
            trained_on=tuple(examples.get_fingerprints()),
            get_frame_hashes=lambda: hash_frames(examples),
            load=lambda: fit_segmenter(examples, settings.steps, settings.seed, work_directory / "segmenter"),
        )

    table_prompts: PromptsByFrame = {}
    if table:
        originals = (
            FileTree.scan(data).extract_archive(work_directory / "originals") if isinstance(data, Path) else None
        )
        table_prompts = table.get_prompts(dataset, originals)
    return Annotator(
        dataset=dataset,
        has_mask=_find_frames_with_masks(dataset),
        table_prompts=table_prompts,
        segmenter=segmenter,
        masked_examples=examples,
        settings=settings,
    )


def _convert_data(
    data: Dataset | Path, real: Dataset | None, settings: AnnotateSettings, output_directory: Path
) -> Dataset:
    if isinstance(data, Dataset):
        return data
    if settings.synthetic:
        return open_images(data, output_directory, reference_info=real.info if real else None)
    return _prepare_input(data, output_directory, settings.seed, split=settings.split, quality_filter=False)


def _prepare_input(path: Path, output_directory: Path, seed: int, *, split: bool, quality_filter: bool) -> Dataset:
    result = prepare(path, output_directory, seed=seed, split=split, filter=quality_filter)
    for reason, count in result.left_out.items():
        logger.warning(f"Excluded {count:,} files of {path}: {reason}.")
    return Dataset.open(output_directory)


def _get_input_path(data: Dataset | Path) -> Path:
    return data if isinstance(data, Path) else data.root


def _find_frames_with_masks(dataset: Dataset) -> np.ndarray:
    """Return a boolean per frame. Unlike `Dataset.has_mask`, this accepts frames that have no mask file."""
    has_mask = np.zeros(len(dataset), bool)
    if dataset.info.mask_classes:
        has_file = (dataset.table["mask_file_name"] != "").to_numpy()
        has_mask[has_file] = dataset.select(has_file).has_mask()
    return has_mask


def _has_lesion_masks(dataset: Dataset, min_count: int) -> bool:
    """Return whether at least `min_count` masks are not empty, reading no more masks than necessary."""
    lesion_indices = (index for index in range(len(dataset)) if not is_empty_mask(dataset.read_mask(index)))
    return len(list(islice(lesion_indices, min_count))) == min_count
