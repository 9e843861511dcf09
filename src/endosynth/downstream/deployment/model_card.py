"""The description of an exported model: `preprocessing.json` for programs, and `README.md` for people."""

import re
from collections.abc import Sequence
from typing import Any

from endosynth.downstream.comparison.results import ModelResult
from endosynth.downstream.deployment.module import PredictorModule
from endosynth.downstream.deployment.onnx_export import INPUT_NAME, OUTPUT_NAME
from endosynth.downstream.detection.dense_maps import MAX_DETECTIONS
from endosynth.io.records import FORMAT_VERSION
from endosynth.report.text.comparison import METRIC_NAMES, format_arm_name, format_model_name
from endosynth.report.text.formatting import format_estimate

_CLEANING = (
    "Crop each frame to the bounding box of its field of view, set the pixels outside that field to black, and remove "
    "burnt-in text, as `endosynth prepare` and `endosynth predict` do."
)
_CARD_TEMPLATE = """\
# A model for {task}

**The weights count as patient data.** They were trained on real frames, which can be partly reconstructed or
recognized from them, and `predictor.json` has hashes of those frames. Store and share this directory under the rules
that apply to the frames. The model is for research, not for diagnosis.

## Training

The model is {model_name}, from the arm “{arm_name}”. {training}

## Evaluation

{evaluation}

## Use

{cleaning}Stretch the RGB image to {width}×{height} pixels and divide it by 255. See also `preprocessing.json`.

```python
import cv2, numpy as np, onnxruntime

image = cv2.cvtColor(cv2.imread("frame.png"), cv2.COLOR_BGR2RGB)
image = cv2.resize(image, ({width}, {height}), interpolation=cv2.INTER_AREA)
batch = image.transpose(2, 0, 1)[None].astype(np.float32) / 255
(predictions,) = onnxruntime.InferenceSession("model.onnx").run(None, {{"{input_name}": batch}})
```

{output} In PyTorch, `endosynth.load_predictor(DIRECTORY)` returns the same function as an `nn.Module`.

| Class ID | Name |
|---|---|
{class_rows}

## Credits

{credits}
"""


def describe_preprocessing(module: PredictorModule) -> dict[str, Any]:
    """Return the content of `preprocessing.json`."""
    height, width = module.input_shape
    return {
        "format_version": FORMAT_VERSION,
        "task": module.task,
        "classes": module.classes,
        "input": {
            "name": INPUT_NAME,
            "shape": ["batch", 3, height, width],
            "dtype": "float32",
            "channel_order": "RGB",
            "cleaning": _CLEANING if module.card.cleaned else None,
            "resize": {"keep_aspect_ratio": False, "downscale": "area", "upscale": "bicubic"},
            "divide_by": 255,  # the graph includes the normalization by mean and standard deviation
        },
        "output": {
            "name": OUTPUT_NAME,
            "description": _describe_output(module),
            "score_threshold": module.score_threshold,
        },
    }


def render_model_card(module: PredictorModule, result: ModelResult | None, data_credits: Sequence[str]) -> str:
    """`result` is that of the module's architecture in its comparison, if that is available."""
    card = module.card
    height, width = module.input_shape
    credits = [f"Data: {_escape_markdown(credit)}" for credit in data_credits]
    credits = credits or ["Data: no credit was recorded. Name its source and terms before you share the model."]
    if card.architecture.encoder:
        credits.append(f"Pretrained weights: `{card.architecture.encoder}` from timm, under their own license.")
    if card.architecture.starter_weights:
        credits.append("Pretrained on images from `starter:gi`, whose terms apply: research and education only.")
    credits.append("Trained and exported with endosynth.")
    training = "It was trained on the train split, and its checkpoint and seed were selected on the validation split."
    if card.is_final:
        training = "It was trained on the train and validation splits, with the settings that the comparison selected."
    return _CARD_TEMPLATE.format(
        task=module.task,
        model_name=format_model_name(card.architecture.model_dump()),
        arm_name=format_arm_name(card.arm),
        training=training,
        evaluation=_describe_evaluation(result, card.arm),
        cleaning=f"{_CLEANING} " if card.cleaned else "",
        width=width,
        height=height,
        input_name=INPUT_NAME,
        output=_describe_output(module),
        class_rows="\n".join(f"| {index} | {_escape_markdown(name)} |" for index, name in enumerate(module.classes)),
        credits="\n".join(f"- {credit}" for credit in credits),
    )


def _describe_evaluation(result: ModelResult | None, arm: str) -> str:
    if result is None or result.metric is None or arm not in result.arms:
        return "No test score is available for this model."
    score = format_estimate(result.arms[arm][result.metric], ".1f", 100)
    return (
        f"In the comparison, this arm's models had a mean {METRIC_NAMES[result.metric]} of {score}% (95% CI) on "
        f"{result.image_counts['test']:,} test frames from {result.test_group_count:,} groups. That describes the "
        "training procedure, not these weights alone. Expect lower scores at other centers and on other equipment."
    )


def _describe_output(module: PredictorModule) -> str:
    if module.task == "detection":
        return (
            f"The output is (batch, {MAX_DETECTIONS}, 6), after non-maximum suppression: left, top, right and bottom "
            f"in 0..1, the class ID and the score. Keep the rows with a score above 0 and of at least "
            f"{module.score_threshold:.4g}."
        )
    if module.task == "segmentation":
        return "The output is (batch, classes, height, width) probabilities. The mask is their argmax over classes."
    if module.card.architecture.target.single_label:
        return "The output is (batch, classes) probabilities. The label is their argmax."
    return "The output is (batch, classes) independent probabilities. A label is present if it exceeds 0.5."


def _escape_markdown(text: str) -> str:
    return re.sub(r"([\\`*_\[\]<>|&!])", r"\\\1", " ".join(text.split()))
