"""The shareable page and the private page of a run with several generators."""

from collections.abc import Mapping
from pathlib import Path
from typing import NamedTuple

from endosynth.io.atomic import write_file
from endosynth.report.charts.generators import plot_generator_gains
from endosynth.report.content import redact_audit, redact_comparison, redact_data_summary
from endosynth.report.publication.writer import write_report
from endosynth.report.rendering import render_template
from endosynth.report.result import PRIVATE_PAGE
from endosynth.report.study_page import read_credits, read_galleries
from endosynth.report.text.comparison import describe_usefulness
from endosynth.report.text.conclusions import describe_privacy, describe_realism
from endosynth.report.text.formatting import JsonObject
from endosynth.report.thumbnails import Galleries


class RankingAppendix(NamedTuple):
    """The part of the page after the ranking, which a notebook does not display."""

    methods: Mapping[str, str]  # each generator's description
    samples: Galleries  # by generator
    credits: list[str]
    plan: str  # TOML without paths


def write_ranking_pages(
    directory: Path, ranking: JsonObject, study_directories: Mapping[str, Path], methods: Mapping[str, str], plan: str
) -> None:
    """Write `report.html` and `private.html`. The samples are those on each generator's shareable page."""
    samples = {}
    credits = []
    links = {}
    for name, study_directory in study_directories.items():
        shareable_galleries, _ = read_galleries(study_directory)
        samples[name] = shareable_galleries.get("samples", [])
        credits += read_credits(study_directory)
        links[name] = study_directory.relative_to(directory).as_posix()
    appendix = RankingAppendix(methods=methods, samples=samples, credits=list(dict.fromkeys(credits)), plan=plan)
    write_report(directory, lambda: render_ranking_page(ranking, appendix))
    write_file(directory / PRIVATE_PAGE, render_template("ranking_private.html", links=links))


def render_ranking_page(ranking: JsonObject, appendix: RankingAppendix | None = None) -> str:
    """Return the shareable page of an unredacted `ranking`."""
    data = redact_data_summary(ranking["data"])
    studies = {
        name: redact_comparison(study, study["data"]) | {"audit": redact_audit(study["audit"])}
        for name, study in ranking["generators"].items()
    }
    best = studies[ranking["best"]]
    return render_template(
        "ranking.html",
        ranking=ranking | {"data": data, "generators": studies},
        best=best,
        data=data,
        conclusions=[describe_realism(best["audit"]), describe_privacy(best["audit"]), describe_usefulness(best, data)],
        appendix=appendix,
        plot_generator_gains=plot_generator_gains,
    )
