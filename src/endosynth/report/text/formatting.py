"""Text formatting that all reports share."""

from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from endosynth.stats.estimate import Estimate

type JsonObject = dict[str, Any]  # a result after `model_dump()`

_GROUP_NOUNS = {"patient": "patients", "case": "cases", "video": "videos", "inferred": "clusters of similar frames"}


def get_group_noun(data_summary: JsonObject) -> str:
    """Return the plural noun for the groups of a data summary: "patients" only if the data identifies patients."""
    if data_summary["phantom"]:
        return "phantom patients"
    return _GROUP_NOUNS.get(data_summary["grouping"], "groups")


def format_estimate(estimate: "Estimate | JsonObject", format_spec: str, scale: float = 1) -> str:
    """Format an estimate and its confidence interval, multiplied by `scale`, as "value (low to high)"."""
    fields = dict(estimate)
    value, low, high = (format(fields[key] * scale, format_spec) for key in ("value", "low", "high"))
    return f"{value} ({low} to {high})".replace("-", "−")
