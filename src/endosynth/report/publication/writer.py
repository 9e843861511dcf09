"""Writing a shareable report together with its tables, figures and references."""

import base64
import re
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping
from pathlib import Path

from endosynth.io.atomic import write_file
from endosynth.report.charts.style import collect_chart_pdfs
from endosynth.report.publication.page_parser import SVG_URI_PREFIX, parse_page
from endosynth.report.publication.references import format_references
from endosynth.report.publication.tables import format_csv, format_latex
from endosynth.report.result import REPORT_PAGE

TABLES_DIRECTORY = "tables"
FIGURES_DIRECTORY = "figures"
REFERENCES_FILE = "references.bib"
_MAX_STEM_LENGTH = 60


def write_report(directory: Path, render_page: Callable[[], str], stored_pdfs: Mapping[str, str] | None = None) -> None:
    """Write `report.html`, `tables/`, `figures/` and `references.bib` into `directory`.

    Args:
        directory: The output directory.
        render_page: Returns the shareable page.
        stored_pdfs: For charts that were plotted before `render_page` runs, the base64 PDF by SVG data URI.
    """
    with collect_chart_pdfs() as pdfs:
        html = render_page()
    pdfs |= stored_pdfs or {}
    page = parse_page(html)
    for table, stem in zip(page.tables, _make_file_stems(table.title for table in page.tables), strict=True):
        write_file(directory / TABLES_DIRECTORY / f"{stem}.csv", format_csv(table))
        write_file(directory / TABLES_DIRECTORY / f"{stem}.tex", format_latex(table, label=stem))
    for chart, stem in zip(page.charts, _make_file_stems(chart.title for chart in page.charts), strict=True):
        svg = base64.b64decode(chart.svg_uri.removeprefix(SVG_URI_PREFIX))
        write_file(directory / FIGURES_DIRECTORY / f"{stem}.svg", svg)
        if chart.svg_uri in pdfs:  # pages of format version 1 have no stored PDF
            write_file(directory / FIGURES_DIRECTORY / f"{stem}.pdf", base64.b64decode(pdfs[chart.svg_uri]))
    references = format_references(page.text)
    if references:
        write_file(directory / REFERENCES_FILE, references)
    write_file(directory / REPORT_PAGE, html)


def _make_file_stems(titles: Iterable[str]) -> Iterator[str]:
    """Yield a distinct ASCII file stem for each title."""
    counts: Counter[str] = Counter()
    for title in titles:
        stem = "-".join(re.findall(r"[a-z0-9]+", title.lower()))[:_MAX_STEM_LENGTH].strip("-") or "untitled"
        counts[stem] += 1
        yield stem if counts[stem] == 1 else f"{stem}_{counts[stem]}"
