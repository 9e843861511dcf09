"""The shareable page and the private page of an audit, a comparison or a run.

`pages/report.json` stores the redacted content and the galleries of the shareable page, so that the page can be
rendered again when a reader study finishes. The private galleries are in a separate file, which that step never reads.
"""

from itertools import chain
from pathlib import Path
from typing import Any

from endosynth.io.atomic import write_file
from endosynth.io.records import FORMAT_VERSION, read_json, read_record, write_record
from endosynth.io.run_directory import RunDirectory
from endosynth.migration.audits import migrate_private_page, migrate_report_page
from endosynth.report.charts import comparison as comparison_charts
from endosynth.report.charts.generators import plot_training_curves
from endosynth.report.charts.readers import plot_roc_curve
from endosynth.report.content import ReportContent, list_subgroup_aliases, redact_content
from endosynth.report.publication.writer import write_report
from endosynth.report.rendering import render_template
from endosynth.report.result import PRIVATE_PAGE, Result
from endosynth.report.text.comparison import describe_usefulness
from endosynth.report.text.conclusions import Conclusion, describe_privacy, describe_realism
from endosynth.report.text.formatting import JsonObject
from endosynth.report.text.readers import READER_QUESTION, describe_reader_study
from endosynth.report.thumbnails import Galleries
from endosynth.schema import FrozenModel

READERS_FILE = "readers.json"
_SHAREABLE_PAGE_FILE = Path("pages/report.json")
_PRIVATE_PAGE_FILE = Path("pages/private.json")


class _ShareablePage(FrozenModel):
    format_version: int = FORMAT_VERSION
    content: ReportContent  # redacted
    galleries: Galleries

    @classmethod
    def migrate_v1(cls, content: dict[str, Any]) -> dict[str, Any]:
        page = migrate_report_page(content)
        return page | {"content": redact_content(ReportContent.model_validate(page["content"]))}


class _PrivatePage(FrozenModel):
    format_version: int = FORMAT_VERSION
    galleries: Galleries

    @classmethod
    def migrate_v1(cls, content: dict[str, Any]) -> dict[str, Any]:
        return migrate_private_page(content)


class ReportedResult(Result):
    """The result of an audit, a comparison or a run. A notebook displays its report, without the methods section."""

    def __str__(self) -> str:
        conclusions = list_conclusions(self._get_report_content(), self._read_reader_results())
        return "\n".join(f"{entry.question} {entry.headline}\n  {entry.detail}" for entry in conclusions)

    def _get_report_content(self) -> ReportContent:
        """Return the unredacted content of this result's report. Subclasses implement this."""
        raise NotImplementedError

    def _render_page(self) -> str:
        directory = self._get_existing_directory()
        galleries = _read_shareable_page(directory).galleries if directory else {}
        return _render_report(
            redact_content(self._get_report_content()),
            galleries,
            self._read_reader_results(),
            show_samples="samples" in galleries,
            show_methods=False,
        )

    def _read_reader_results(self) -> JsonObject | None:
        directory = self._get_existing_directory()
        return _read_reader_results(directory) if directory else None


def write_pages(
    directory: Path, content: ReportContent, shareable_galleries: Galleries, private_galleries: Galleries
) -> None:
    """Write `report.html`, `private.html` and `pages/` into `directory`. `content` is unredacted."""
    shareable_page = _ShareablePage(content=redact_content(content), galleries=shareable_galleries)
    write_record(directory / _SHAREABLE_PAGE_FILE, shareable_page)
    write_record(directory / _PRIVATE_PAGE_FILE, _PrivatePage(galleries=private_galleries))
    subgroup_aliases = list_subgroup_aliases(content.results, content.data) if content.results else []
    private_html = render_template(
        "private.html", galleries=private_galleries, subgroup_aliases=subgroup_aliases, **dict(content)
    )
    write_file(directory / PRIVATE_PAGE, private_html)
    refresh_report(directory)


def refresh_report(directory: Path) -> None:
    """Write `report.html` and its tables and figures again from the stored page."""
    thumbnails = chain.from_iterable(_read_shareable_page(directory).galleries.values())
    stored_pdfs = {thumbnail["uri"]: thumbnail["pdf"] for thumbnail in thumbnails if "pdf" in thumbnail}
    write_report(directory, lambda: render_stored_report(directory), stored_pdfs)


def render_stored_report(directory: Path, *, show_samples: bool = True) -> str:
    """Return the shareable page of `directory`, including the reader study's results if there are any."""
    page = _read_shareable_page(directory)
    readers = _read_reader_results(directory)
    return _render_report(page.content, page.galleries, readers, show_samples=show_samples, show_methods=True)


def read_galleries(directory: Path) -> tuple[Galleries, Galleries]:
    """Return the galleries of the shareable page and of the private page."""
    private_page = read_record(directory / _PRIVATE_PAGE_FILE, _PrivatePage)
    return _read_shareable_page(directory).galleries, private_page.galleries


def read_credits(directory: Path) -> list[str]:
    return _read_shareable_page(directory).content.credits


def list_conclusions(content: ReportContent, readers: JsonObject | None = None) -> list[Conclusion]:
    """Return the answers to the questions that `content` covers. `readers` is the content of `readers.json`."""
    conclusions = []
    if content.audit:
        conclusions += [describe_realism(content.audit), describe_privacy(content.audit)]
    if content.results:
        conclusions.append(describe_usefulness(content.results, content.data))
    if content.command == "run":
        conclusions.append(_describe_reader_study(readers))
    return conclusions


def _describe_reader_study(readers: JsonObject | None) -> Conclusion:
    if readers:
        return describe_reader_study(readers)
    detail = "A blinded reader study answers this: see endosynth readers create."
    return Conclusion(READER_QUESTION, "", "Not tested yet.", detail)


def _render_report(
    redacted: ReportContent,
    galleries: Galleries,
    readers: JsonObject | None,
    *,
    show_samples: bool,
    show_methods: bool,
) -> str:
    return render_template(
        "report.html",
        galleries=galleries,
        readers=readers,
        conclusions=list_conclusions(redacted, readers),
        show_samples=show_samples,
        show_methods=show_methods,
        plot_training_curves=plot_training_curves,
        plot_roc_curve=plot_roc_curve,
        comparison_charts=comparison_charts,
        **dict(redacted),
    )


def _read_shareable_page(directory: Path) -> _ShareablePage:
    return read_record(directory / _SHAREABLE_PAGE_FILE, _ShareablePage)


def _read_reader_results(directory: Path) -> JsonObject | None:
    path = RunDirectory(directory).readers_file
    return read_json(path) if path.exists() else None
