"""The `predict` command: apply a comparison's best models to images or videos."""

from collections.abc import Iterator, Sequence
from itertools import batched, chain, count
from pathlib import Path, PurePosixPath
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from endosynth.data.dataset import SEPARATOR, write_png
from endosynth.downstream.detection.outputs import (
    BOX_COLUMNS,
    BOXES_FILE,
    detect_objects,
    draw_labeled_boxes,
    format_box_rows,
)
from endosynth.downstream.inference.predictor import WEIGHTS_FILE, Predictor, find_predictor_directories
from endosynth.downstream.metrics import probabilities_to_labels
from endosynth.downstream.models.user_model import import_architecture
from endosynth.downstream.tasks import TargetSpec, probabilities_to_mask
from endosynth.errors import InputError
from endosynth.imaging.resize import limit_image_size
from endosynth.io.atomic import hash_bytes, write_file
from endosynth.io.file_tree import FileTree
from endosynth.io.images import InvalidFileError, read_image
from endosynth.io.records import FORMAT_VERSION, read_record, write_record
from endosynth.io.spreadsheets import escape_formula
from endosynth.migration.downstream import migrate_predictions
from endosynth.preparation.cleaning import CleanedFrame, clean_frame
from endosynth.preparation.frame_loading import iterate_frames
from endosynth.preparation.inputs import create_dataset_directory, extract_archives, read_inputs, remove_on_input_error
from endosynth.preparation.settings import DEFAULT_SIZE, PrepareSettings
from endosynth.preparation.sources.records import SourceDataset
from endosynth.progress import format_count, track
from endosynth.report.result import Result, command
from endosynth.report.thumbnails import Gallery, load_first_thumbnails, overlay_mask_outline
from endosynth.training.device import get_device

RECORD_FILE = "predictions.json"
TABLE_FILE = "predictions.csv"
_PREVIEW_DIRECTORY = "previews"
_PREVIEW_SIZE = 384
_CPU_BATCH_SIZE = 8
_TYPICAL_FRAME_SIZE = 512  # a batch holds the frames at their full size

type _Row = dict[str, object]


class Predictions(Result):
    format_version: int = FORMAT_VERSION
    labelled_by: str = "model"
    frames: int
    targets: list[TargetSpec]

    @classmethod
    def migrate_v1(cls, content: dict[str, Any]) -> dict[str, Any]:
        return migrate_predictions(content)

    def __str__(self) -> str:
        tasks = " and ".join(target.task for target in self.targets)
        return f"Model-labelled {format_count(self.frames, 'frame')}, for {tasks}."

    def _get_thumbnails(self, directory: Path) -> Gallery:
        return load_first_thumbnails(directory / _PREVIEW_DIRECTORY)


class _InputFrame(NamedTuple):
    name: str
    output_name: str  # the relative path of its mask and its previews, without a suffix
    image: np.ndarray  # uint8 (height, width, 3), before cleaning


@command
def predict(
    model: str | Path,
    images: str | Path,
    out: str | Path,
    *,
    fps: float = 1.0,
    factory: str | None = None,
    device: str | None = None,
) -> Predictions:
    """Label images or videos with the best models of a comparison.

    Writes `predictions.csv`. For a segmenter it also writes `masks/`, at the size of the input frames, and `previews/`.
    For a detector it writes `boxes.csv`, in pixels of the input frames, and `previews/`.
    Masks and previews have the relative paths of the input files, with the suffix `.png`.

    Args:
        model: The output directory of `compare`, `run` or `export_model`, or one of the directories in its `best`.
        images: An image, video or DICOM file, or a directory of them.
        out: The output directory.
        fps: The number of frames to sample per second of video.
        factory: The MODULE:FUNCTION that was given to `compare`, if the model is the user's own.
        device: "cpu", "cuda", "cuda:N" or "mps". The default is CUDA if it is available, and otherwise the CPU.
    """
    if factory:
        import_architecture(factory)
    input_path = Path(images)
    output_directory = Path(out)
    model_directories = find_predictor_directories(Path(model))
    predictors = [Predictor.load(directory) for directory in model_directories]
    settings = PrepareSettings.validate_input({"fps": fps}, "The configuration")
    tree = FileTree.scan(input_path)
    job = {
        "weights": [hash_bytes((directory / WEIGHTS_FILE).read_bytes()) for directory in model_directories],
        "images": tree.compute_digest(),
        "fps": fps,
    }
    with (
        create_dataset_directory(output_directory, "predict", job) as temporary_directory,
        remove_on_input_error(output_directory / _PREVIEW_DIRECTORY),
    ):
        if not (output_directory / RECORD_FILE).exists():
            (sources,) = read_inputs([input_path], extract_archives([tree], temporary_directory, settings), settings)
            _write_predictions(predictors, _read_frames(sources, fps), output_directory)
    return read_record(output_directory / RECORD_FILE, Predictions)


def _read_frames(sources: Sequence[SourceDataset], fps: float) -> Iterator[_InputFrame]:
    """Yield every readable frame, then raise InputError if some files were unreadable."""
    for source in sources:
        source.problems.clear()  # errors in the input's labels and masks are irrelevant to prediction
    used_names: set[str] = set()
    for source, _, record in iterate_frames(sources, fps):
        name = f"{source.name}/{record.name}" if len(sources) > 1 else record.name
        try:
            image = read_image(record.path, record.name) if record.pixels is None else record.pixels
        except InvalidFileError as error:
            source.problems.append(str(error))
        else:
            yield _InputFrame(name, _reserve_output_name(name, used_names), image)
    problems = [problem for source in sources for problem in source.problems]
    if problems:
        raise InputError("\n  ".join(["Some files cannot be read:", *problems]))


def _reserve_output_name(name: str, used_names: set[str]) -> str:
    """Return `name` without its suffix or, if another file has that name, with it. Frame numbers are kept."""
    path = PurePosixPath(*(part for part in PurePosixPath(name).parts if part not in ("/", "..")))
    first_choice = path if "#" in path.suffix else path.with_suffix("")
    candidates = chain([str(first_choice), str(path)], (f"{path}-{number}" for number in count(2)))
    output_name = next(candidate for candidate in candidates if candidate.casefold() not in used_names)
    used_names.add(output_name.casefold())
    return output_name


def _write_predictions(predictors: Sequence[Predictor], frames: Iterator[_InputFrame], output_directory: Path) -> None:
    rows: list[_Row] = []
    box_rows: list[_Row] = []
    for batch in batched(
        track(frames, "Predicting"), get_device().get_batch_size(_CPU_BATCH_SIZE, _TYPICAL_FRAME_SIZE)
    ):
        rows += _predict_batch(predictors, batch, box_rows, output_directory)
    _write_table(output_directory / TABLE_FILE, pd.DataFrame(rows))
    targets = [predictor.target for predictor in predictors]
    if any(target.task == "detection" for target in targets):
        _write_table(output_directory / BOXES_FILE, pd.DataFrame(box_rows, columns=list(BOX_COLUMNS)))
    write_record(output_directory / RECORD_FILE, Predictions(frames=len(rows), targets=targets))


def _write_table(path: Path, table: pd.DataFrame) -> None:
    write_file(path, table.to_csv(index=False, float_format="%.4f", lineterminator="\n"))


def _predict_batch(
    predictors: Sequence[Predictor],
    frames: Sequence[_InputFrame],
    box_rows: list[_Row],
    output_directory: Path,
) -> list[_Row]:
    """Write the masks of one batch, append its boxes to `box_rows`, and return its rows of `predictions.csv`."""
    resize_only = not predictors[0].card.cleaned
    cleaned_frames = [clean_frame(frame.image, None, (), DEFAULT_SIZE, resize_only=resize_only) for frame in frames]
    rows: list[_Row] = [{"file_name": escape_formula(frame.name)} for frame in frames]
    for predictor in predictors:
        if predictor.target.task == "detection":
            for index, detections in enumerate(
                detect_objects(predictor, [cleaned.image for cleaned in cleaned_frames])
            ):
                classes = predictor.target.classes
                window = _get_crop_pixels(frames[index].image, cleaned_frames[index])
                box_rows += format_box_rows(detections, classes, frames[index].name, window)
                preview = draw_labeled_boxes(
                    limit_image_size(cleaned_frames[index].image, _PREVIEW_SIZE), detections, classes
                )
                write_png(output_directory / _PREVIEW_DIRECTORY / f"{frames[index].output_name}-boxes.png", preview)
                rows[index]["box_count"] = len(detections)
            continue
        batch_probabilities = predictor.predict_probabilities([cleaned.image for cleaned in cleaned_frames])
        for index, probabilities in enumerate(batch_probabilities):
            if predictor.target.task == "segmentation":
                file_name = f"{frames[index].output_name}.png"
                mask = _create_uncropped_mask(probabilities, frames[index].image, cleaned_frames[index])
                write_png(output_directory / "masks" / file_name, mask)
                preview = _render_preview(probabilities, cleaned_frames[index])
                write_png(output_directory / _PREVIEW_DIRECTORY / file_name, preview)
                rows[index] |= {"mask_file_name": f"masks/{file_name}"} | _get_area_columns(mask, predictor.target)
            else:
                rows[index] |= _get_label_columns(probabilities, predictor.target)
    return rows


def _get_crop_pixels(image: np.ndarray, cleaned: CleanedFrame) -> list[int]:
    """Return the left, top, right and bottom of the cleaned frame, in pixels of the input `image`."""
    height, width = image.shape[:2]
    return np.round(np.multiply(cleaned.crop_window, [width, height, width, height])).astype(int).tolist()


def _create_uncropped_mask(probabilities: np.ndarray, image: np.ndarray, cleaned: CleanedFrame) -> np.ndarray:
    """Return a mask with the size of the input `image`. The area that cleaning cropped away is background."""
    left, top, right, bottom = _get_crop_pixels(image, cleaned)
    mask = np.zeros(image.shape[:2], np.uint8)
    mask[top:bottom, left:right] = probabilities_to_mask(probabilities, (bottom - top, right - left))
    return mask


def _render_preview(probabilities: np.ndarray, cleaned: CleanedFrame) -> np.ndarray:
    """Outline the mask on the cleaned frame, so that the preview contains no burned-in text."""
    preview = limit_image_size(cleaned.image, _PREVIEW_SIZE)
    return overlay_mask_outline(preview, probabilities_to_mask(probabilities, preview.shape[:2]))


def _get_area_columns(mask: np.ndarray, target: TargetSpec) -> _Row:
    area_fractions = np.bincount(mask.ravel(), minlength=len(target.classes)) / mask.size
    return {
        f"area fraction of {name}": fraction
        for name, fraction in zip(target.classes[1:], area_fractions[1:], strict=True)
    }


def _get_label_columns(probabilities: np.ndarray, target: TargetSpec) -> _Row:
    is_predicted = probabilities_to_labels(probabilities[None], target.single_label)[0]
    label_column = "label" if target.task == "classification" else "triplets"
    columns: _Row = {label_column: escape_formula(SEPARATOR.join(np.compress(is_predicted, target.classes)))}
    for name, probability in zip(target.classes, probabilities, strict=True):
        columns[f"probability of {name}"] = probability
    return columns
