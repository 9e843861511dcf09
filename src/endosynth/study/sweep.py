"""The `sweep` command: generate images at several guidance scales and score them against the validation split."""

import shutil
from collections.abc import Mapping, Sequence
from pathlib import Path

import numpy as np
import pandas as pd

from endosynth.auditing.encoders import create_dinov2_encoder
from endosynth.auditing.features import extract_features
from endosynth.auditing.realism.metrics import FeatureSet, score_with_baseline
from endosynth.data.dataset import Dataset
from endosynth.data.leakage import check_leakage, get_training_frames
from endosynth.errors import InputError
from endosynth.generators.generation.generate import generate_dataset
from endosynth.generators.generation.request import BALANCED_MIX, REAL_MIX, GenerationRequest
from endosynth.generators.saved_model import load_model, read_model_card
from endosynth.imaging.resize import letterbox_image
from endosynth.io.atomic import write_file
from endosynth.io.output_directory import record_inputs
from endosynth.io.records import FORMAT_VERSION, read_record, write_record
from endosynth.io.run_directory import RunDirectory
from endosynth.preparation.opening import open_real_dataset
from endosynth.pretrained.dinov2 import DINOV2_WEIGHTS
from endosynth.report.charts.generators import render_image_grid
from endosynth.report.rendering import encode_data_uri
from endosynth.report.result import Result, Table, command
from endosynth.report.text.formatting import format_estimate
from endosynth.report.thumbnails import Gallery, Thumbnail
from endosynth.stats.estimate import Estimate
from endosynth.training.distributed import lock_shared_output_directory, run_main_process_first, run_on_main_process

DEFAULT_GUIDANCE_SCALES = (1.0, 3.0, 5.0, 7.0, 10.0)
RESULT_FILE = "sweep.json"
TABLE_FILE = "sweep.csv"
IMAGE_GRID_FILE = "sheet.png"

_MIN_IMAGE_COUNT = 5
_GRID_COLUMNS = 8
_GRID_IMAGE_SIZE = 192
_METRIC_FORMATS = {"kid": "z.1f", "precision": ".2f", "recall": ".2f"}


class SweepResult(Result):
    format_version: int = FORMAT_VERSION
    encoder: str
    images: int  # number of images scored at each guidance scale
    validation_images: int
    scores: dict[str, dict[str, Estimate]]  # by guidance scale; "real" is the baseline of as many training frames

    def __str__(self) -> str:
        return f"{pd.DataFrame(self._create_table()).to_string(index=False)}\n{self._describe_counts()}"

    def _render_page(self) -> str:
        return self._render_summary(self._describe_counts(), self._create_table())

    def _get_thumbnails(self, directory: Path) -> Gallery:
        uri = encode_data_uri("image/png", (directory / IMAGE_GRID_FILE).read_bytes())
        return [Thumbnail(uri=uri, caption="", wide=True)]

    def _describe_counts(self) -> str:
        return f"{self.images} images per row against {self.validation_images} validation frames, {self.encoder}"

    def _create_table(self) -> Table:
        table = []
        for scale, scores in self.scores.items():
            cells = {metric: format_estimate(scores[metric], spec) for metric, spec in _METRIC_FORMATS.items()}
            table.append({"guidance": scale} | cells)
        return table


@command
def sweep(
    model: str | Path,
    real: str | Path,
    out: str | Path,
    *,
    n: int = 100,
    guidance: Sequence[float] = DEFAULT_GUIDANCE_SCALES,
    prompts: str | Path | None = None,
    seed: int = 0,
    device: str | None = None,
) -> SweepResult:
    """Score a generator at several guidance scales, with the same conditions and noise at each.

    Writes `sweep.json`, `sweep.csv`, the image grid `sheet.png` and one dataset per scale. The test split is not read.

    Args:
        model: A model or run directory, or "starter" for the bundled model.
        real: The dataset that the model was trained on. Its validation split is the reference.
        out: The output directory.
        n: The number of images per guidance scale.
        guidance: The guidance scales to try.
        prompts: A text file with one prompt per line. By default, classes are sampled as in the training data.
        seed: The random seed.
        device: "cpu", "cuda", "cuda:N" or "mps". The default is CUDA if it is available, and otherwise the CPU.
    """
    run_directory = RunDirectory(Path(out))
    result_path = run_directory.root / RESULT_FILE
    scales = {f"{scale:g}": scale for scale in sorted(guidance)}
    if n < _MIN_IMAGE_COUNT or not scales:
        raise InputError("A sweep needs at least five images and one guidance scale. Raise -n, or add --guidance.")

    with lock_shared_output_directory(run_directory.root, "sweep", {"n": n, "guidance": list(scales), "seed": seed}):
        real_dataset = run_main_process_first(lambda: open_real_dataset(Path(real), run_directory.data, seed))
        if min(len(real_dataset.split("train")), len(real_dataset.split("val"))) < _MIN_IMAGE_COUNT:
            raise InputError(f"{real} has fewer than five training or validation frames, too few to score against.")
        check_leakage(
            get_training_frames(read_model_card(model).lineage),
            real_dataset,
            ["val"],
            subject=f"The model {model}",
            remedy="That would inflate its scores. Give --real the prepared dataset that it was trained on.",
        )
        record_inputs(run_directory.root, {"real": real_dataset.split("train", "val").compute_digest()})
        prompts_file = Path(prompts) if prompts else None
        datasets = _generate_at_each_scale(model, scales, n, prompts_file, seed, run_directory.root)

        def write_results() -> None:
            if not result_path.exists():
                result = _score_datasets(datasets, real_dataset, run_directory.cache, seed)
                _write_table(result, run_directory.root / TABLE_FILE)
                _write_image_grid(datasets, run_directory.root / IMAGE_GRID_FILE)
                write_record(result_path, result)
            shutil.rmtree(run_directory.cache, ignore_errors=True)

        run_on_main_process(write_results)
    return read_record(result_path, SweepResult)


def _generate_at_each_scale(
    model_path: str | Path,
    scales: Mapping[str, float],
    image_count: int,
    prompts_file: Path | None,
    seed: int,
    output_directory: Path,
) -> dict[str, Dataset]:
    model = load_model(model_path)
    shared_values = {"count": image_count, "mix": BALANCED_MIX if prompts_file else REAL_MIX, "seed": seed}
    datasets = {}
    for name, scale in scales.items():
        request = GenerationRequest.validate_input(shared_values | {"guidance": scale}, "The request")
        directory = output_directory / f"guidance-{name}"
        datasets[name] = generate_dataset(model, request, directory, prompts_file=prompts_file)
    return datasets


def _score_datasets(datasets: Mapping[str, Dataset], real: Dataset, cache_directory: Path, seed: int) -> SweepResult:
    encoder = create_dinov2_encoder()

    def embed_dataset(dataset: Dataset) -> FeatureSet:
        vectors = extract_features(dataset, encoder, cache_directory).vectors
        return FeatureSet(vectors, dataset.table["group"].to_numpy())

    train_split = real.split("train")
    image_count = len(next(iter(datasets.values())))
    baseline_indices = np.random.default_rng(seed).permutation(len(train_split))[:image_count]
    baseline_features = embed_dataset(train_split.select(baseline_indices))
    val_features = embed_dataset(real.split("val"))

    scores = {}
    for name, images in datasets.items():
        rng = np.random.default_rng(seed)
        realism = score_with_baseline(embed_dataset(images), baseline_features, val_features, encoder, rng)
        assert realism is not None  # every set has at least _MIN_IMAGE_COUNT images
        scores[name] = realism.scores
    assert realism is not None  # the counts and the baseline are the same at every scale
    return SweepResult(
        encoder=DINOV2_WEIGHTS,
        images=realism.images,
        validation_images=realism.reference_images,
        scores=scores | {"real": realism.floor},
    )


def _write_table(result: SweepResult, path: Path) -> None:
    rows = [{"guidance": scale, **scores} for scale, scores in result.model_dump()["scores"].items()]
    write_file(path, pd.json_normalize(rows, sep="_").to_csv(index=False, float_format="%.4f", lineterminator="\n"))


def _write_image_grid(datasets: Mapping[str, Dataset], path: Path) -> None:
    rows = {}
    for name, images in datasets.items():
        indices = range(min(_GRID_COLUMNS, len(images)))
        rows[f"guidance {name}"] = [letterbox_image(images.read_image(index), _GRID_IMAGE_SIZE) for index in indices]
    write_file(path, render_image_grid(rows))
