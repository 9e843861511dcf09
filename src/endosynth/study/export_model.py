"""The `export-model` command: a trained model as ONNX and safetensors, with its preprocessing and a model card."""

import json
from pathlib import Path

from endosynth.downstream.comparison.results import ModelResult
from endosynth.downstream.deployment.model_card import describe_preprocessing, render_model_card
from endosynth.downstream.deployment.module import ENCODER_FILE, load_predictor, select_predictor_directory
from endosynth.downstream.deployment.onnx_export import check_onnx_is_installed, convert_to_onnx
from endosynth.downstream.inference.predictor import BEST_DIRECTORY, FINAL_DIRECTORY, WEIGHTS_FILE, Predictor
from endosynth.downstream.models.architecture import Architecture
from endosynth.io.atomic import hash_bytes, write_file
from endosynth.io.output_directory import lock_output_directory
from endosynth.io.records import read_record
from endosynth.io.run_directory import RunDirectory
from endosynth.io.tensors import save_tensors
from endosynth.report.result import REPORT_PAGE, Result, command
from endosynth.report.study_page import read_credits
from endosynth.study.comparison_stage import ComparisonReport
from endosynth.study.planning.overrides import load_overrides

ONNX_FILE = "model.onnx"


class ExportedModel(Result):
    task: str
    arm: str
    input_shape: tuple[int, int]  # height and width
    is_final: bool  # whether it was trained on the validation split too

    def __str__(self) -> str:
        return f"Exported a model for {self.task}, from the arm {self.arm}. Its weights count as patient data."


@command
def export_model(
    run: str | Path, out: str | Path, *, task: str | None = None, factory: str | None = None
) -> ExportedModel:
    """Export the final model of a run, or the best model of a comparison. It needs the `onnx` extra.

    Writes `model.onnx`, `preprocessing.json`, a model card as `README.md`, and the safetensors weights that
    `load_predictor` and `predict` read. The weights count as patient data.

    Args:
        run: The output directory of `run` or `compare`.
        out: The output directory.
        task: Selects among the models of a comparison that has several tasks.
        factory: The MODULE:FUNCTION that was given to `compare`, if the model is the user's own.
    """
    check_onnx_is_installed()
    predictor_directory = select_predictor_directory(Path(run), task).resolve()
    module = load_predictor(predictor_directory, factory=factory)
    result = None
    credits = []
    if predictor_directory.parent.name in (BEST_DIRECTORY, FINAL_DIRECTORY):
        comparison = RunDirectory(predictor_directory.parents[1])
        result = _read_model_result(comparison, module.card.architecture)
        credits = _read_data_credits(comparison)
    output_directory = Path(out)
    job = {"weights": hash_bytes((predictor_directory / WEIGHTS_FILE).read_bytes())}
    with lock_output_directory(output_directory, "export-model", job):
        if not (output_directory / ONNX_FILE).exists():  # a repeated call keeps the user's edits to the card
            serialized_model = convert_to_onnx(module)
            write_file(output_directory / "README.md", render_model_card(module, result, credits))
            write_file(output_directory / "preprocessing.json", json.dumps(describe_preprocessing(module), indent=2))
            if module.encoder is not None:
                save_tensors(output_directory / ENCODER_FILE, module.encoder.state_dict())
            Predictor(module.card, module.network).save(output_directory)
            write_file(output_directory / ONNX_FILE, serialized_model)
    return ExportedModel(
        task=module.task, arm=module.card.arm, input_shape=module.input_shape, is_final=module.card.is_final
    )


def _read_model_result(comparison: RunDirectory, architecture: Architecture) -> ModelResult | None:
    if not comparison.results_file.exists():
        return None
    report = read_record(comparison.results_file, ComparisonReport)
    results = [report, *report.other_models.values()]
    shared_architecture = architecture.model_copy(update={"starter_weights": False})  # only some arms set it
    return next((result for result in results if result.architecture == shared_architecture), None)


def _read_data_credits(comparison: RunDirectory) -> list[str]:
    """Return the credit of the real data, followed by those of the generator's training data."""
    parent = RunDirectory(comparison.root.parent)
    is_stage_of_run = parent.comparison == comparison.root and not comparison.plan_file.exists()
    study = parent if is_stage_of_run else comparison
    credits = []
    if study.plan_file.exists():
        credits.append(str(load_overrides(study.plan_file, allow_several=True).plans[0].credit))
    if (study.root / REPORT_PAGE).exists():
        credits += read_credits(study.root)
    return list(dict.fromkeys(filter(None, credits)))
