"""The result pages of a reader study. `results` is always a `ReaderResults` as a JSON object."""

from collections.abc import Mapping, Sequence

from endosynth.report.charts.readers import plot_reader_operating_points, plot_roc_curve
from endosynth.report.rendering import render_template
from endosynth.report.text.formatting import JsonObject
from endosynth.report.text.readers import describe_reader_study

MAX_DISPLAYED_IMAGES = 12


def render_shareable_page(results: JsonObject) -> str:
    """Render the page without images, individual readers and notes."""
    return render_template("reader_results.html", **_get_shareable_values(results))


def render_private_page(results: JsonObject, image_uris: Mapping[str, str]) -> str:
    """Render the full page. `image_uris` has a data URI for each detected image that still exists."""
    return render_template("reader_results.html", **_get_private_values(results, image_uris))


def render_organizer_page(
    progress: Sequence[object], results: JsonObject | None, image_uris: Mapping[str, str], **page_values: object
) -> str:
    """Render the organizer's overview of `ReaderProgress` objects. `results` is None until a reader has finished."""
    values = _get_private_values(results, image_uris) if results else {"readers": None}
    return render_template("reader_organizer.html", progress=progress, **page_values, **values)


def _get_shareable_values(results: JsonObject) -> JsonObject:
    conclusion = describe_reader_study(results)
    return {"readers": results, "conclusion": conclusion, "plot_roc_curve": plot_roc_curve, "private": None}


def _get_private_values(results: JsonObject, image_uris: Mapping[str, str]) -> JsonObject:
    private = {
        "image_uris": image_uris,
        "chart": plot_reader_operating_points(results),
        "detected_images": results["caught"][:MAX_DISPLAYED_IMAGES],
    }
    return _get_shareable_values(results) | {"private": private}
