"""The pages of `evaluate`: a comparison's results, without any statement about how the models were trained."""

from pathlib import Path

from endosynth.io.atomic import write_file
from endosynth.report.charts import comparison as comparison_charts
from endosynth.report.content import list_subgroup_aliases, redact_comparison, redact_data_summary
from endosynth.report.publication.writer import write_report
from endosynth.report.rendering import render_template
from endosynth.report.result import PRIVATE_PAGE
from endosynth.report.text.comparison import describe_usefulness
from endosynth.report.text.formatting import JsonObject

EXTERNAL_MODEL = "external"  # the name of the architecture in an evaluation's results


def render_evaluation_page(results: JsonObject) -> str:
    """Return the shareable page for the unredacted content of an evaluation's `results.json`."""
    data = redact_data_summary(results["data"])
    redacted = redact_comparison(results, results["data"])
    return render_template(
        "evaluation.html",
        results=redacted,
        data=data,
        conclusion=describe_usefulness(redacted, data),
        comparison_charts=comparison_charts,
    )


def write_evaluation_pages(directory: Path, results: JsonObject) -> None:
    """Write `report.html` with its tables and figures, and `private.html`, which names what the report numbers."""
    aliases = list_subgroup_aliases(results, results["data"])
    private_page = render_template("evaluation_private.html", results=results, subgroup_aliases=aliases)
    write_file(directory / PRIVATE_PAGE, private_page)
    write_report(directory, lambda: render_evaluation_page(results))
