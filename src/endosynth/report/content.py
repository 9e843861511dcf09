"""The content of a study's pages, and its redaction for the shareable page.

Class names can come from directory names, and centers and subgroups from the user's tables, so any of them can
identify a patient. Redaction replaces them with numbers before the shareable page is rendered or stored.
"""

from collections.abc import Sequence
from typing import Literal, NamedTuple

from pydantic import Field

from endosynth.report.text.formatting import JsonObject
from endosynth.schema import FrozenModel

# Keys that the pages do not read from a comparison. `plan` can contain paths; the others have sections of their own.
_OMITTED_RESULT_KEYS = ("audit", "data", "plan", "training")


class GeneratorSummary(FrozenModel):
    """What the methods section states about the generator."""

    name: str
    method: str  # a description with citations
    size: int
    count: int
    mode: str  # "sample", "inpaint", "transform" or "both"
    makes_masks: bool
    fine_tuned: bool
    from_starter: bool
    annotated: bool  # whether the masks are model-labeled
    training_frame_count: int = 0  # 0 if it was not recorded
    model_labeled_frame_count: int = 0  # the unlabeled frames that it was also trained on
    parent_image_count: int = 0  # those of `count` that the bundled model generated


class ReportContent(FrozenModel):
    """Everything except the images that the pages of an audit, a comparison or a run display."""

    command: Literal["audit", "compare", "run"]
    data: JsonObject  # the summary of the real data
    audit: JsonObject | None = None
    results: JsonObject | None = None  # of the comparison
    training: JsonObject | None = None  # the generator's training history, by stage
    generator: GeneratorSummary | None = None
    plan: str | None = None  # TOML without paths
    credits: list[str] = Field(default_factory=list)
    filtered: bool = False  # whether the comparison used only images that passed an audit
    tested_elsewhere: bool = False  # whether the test split came from `--test`


class SubgroupAlias(NamedTuple):
    """The names under which the shareable page displays one `--by` column and its values."""

    column: str
    title: str
    level_names: dict[str, str]  # the displayed name of each value


def redact_content(content: ReportContent) -> ReportContent:
    """Return a copy of `content` that has no text from the user's data."""
    redacted = {
        "data": redact_data_summary(content.data),
        "audit": redact_audit(content.audit) if content.audit else None,
        "results": redact_comparison(content.results, content.data) if content.results else None,
    }
    return content.model_copy(update=redacted)


def redact_data_summary(data: JsonObject) -> JsonObject:
    """Replace the class names with numbers. The first mask class is the background."""
    return data | {
        "classes": list(_number_names(data["classes"], "Class").values()),
        "mask_classes": [f"Class {class_id}" for class_id in range(len(data["mask_classes"]))],
    }


def redact_audit(audit: JsonObject) -> JsonObject:
    """Replace the names of classes and centers with numbers."""
    data = audit["data"]
    scored_classes = data["classes"] if len(data["classes"]) > 1 else data["mask_classes"][1:]
    class_names = _number_names(scored_classes, "Class")
    center_names = _number_names(audit["centres"], "Center")

    def redact_realism(realism: JsonObject | None) -> JsonObject | None:
        if realism is None:
            return None
        return realism | {
            "classes": {class_names[name]: scores for name, scores in realism["classes"].items()},
            "centres": {center_names[name]: scores for name, scores in realism["centres"].items()},
        }

    return audit | {
        "data": redact_data_summary(data),
        "centres": list(center_names.values()),
        "realism": redact_realism(audit["realism"]),
        "lesions": redact_realism(audit["lesions"]),
        "other_encoders": [redact_realism(realism) for realism in audit["other_encoders"]],
    }


def redact_comparison(results: JsonObject, data: JsonObject) -> JsonObject:
    """Remove class and column names from a comparison, and key its subgroups by their displayed names."""
    redacted = _redact_model_result(results, data)
    redacted["other_models"] = {
        model: _redact_model_result(result, data) for model, result in results["other_models"].items()
    }
    redacted["settings"] = {key: value for key, value in results["settings"].items() if key != "by"}
    return redacted


def list_subgroup_aliases(result: JsonObject, data: JsonObject) -> list[SubgroupAlias]:
    """Return the displayed names of the subgroups in one model's result. Both arguments are unredacted."""
    aliases: list[SubgroupAlias] = []
    for column_number, (column, levels) in enumerate(result["subgroups"].items(), 1):
        normalized = "".join(filter(str.isalnum, column.lower()))
        if normalized == "lesionsize" and data["mask_classes"]:
            title = "Lesion size, as a fraction of the frame"
            level_names = {level: level for level in levels}
        elif normalized in ("class", "label") and set(levels) <= set(data["classes"]):
            title = "Class"
            class_names = _number_names(data["classes"], "class")
            level_names = {level: class_names[level] for level in levels}
        elif normalized in ("center", "centre"):
            title = "Center"
            level_names = _number_names(levels, "center")
        else:
            title = f"Column {column_number}"
            level_names = _number_names(levels, "value")
        if any(alias.title == title for alias in aliases):
            title = f"{title} (column {column_number})"
        aliases.append(SubgroupAlias(column, title, level_names))
    return aliases


def _redact_model_result(result: JsonObject, data: JsonObject) -> JsonObject:
    redacted = {key: value for key, value in result.items() if key not in _OMITTED_RESULT_KEYS}
    redacted["subgroups"] = {
        alias.title: {name: result["subgroups"][alias.column][level] for level, name in alias.level_names.items()}
        for alias in list_subgroup_aliases(result, data)
    }
    architecture = result["architecture"]
    if architecture:
        target = {key: value for key, value in architecture["target"].items() if key != "classes"}
        redacted["architecture"] = architecture | {"target": target}
    return redacted


def _number_names(names: Sequence[str], noun: str) -> dict[str, str]:
    return {name: f"{noun} {number}" for number, name in enumerate(names, 1)}
