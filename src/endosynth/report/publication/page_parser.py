"""Extracting the tables, charts and text of a rendered shareable page.

The exported files are derived from the page itself, so they contain exactly what the page displays, after redaction.
"""

from dataclasses import dataclass, field
from html.parser import HTMLParser

_HEADING_TAGS = ("h1", "h2", "h3", "summary")
_CELL_TAGS = ("td", "th")
SVG_URI_PREFIX = "data:image/svg+xml;base64,"


@dataclass
class Cell:
    text: str = ""
    detail: str = ""  # the content of a `small` element, such as a confidence interval


@dataclass
class Table:
    title: str
    rows: list[list[Cell]] = field(default_factory=list)  # the first row is the header


@dataclass(frozen=True)
class Chart:
    title: str
    svg_uri: str


@dataclass
class Page:
    tables: list[Table] = field(default_factory=list)
    charts: list[Chart] = field(default_factory=list)
    text: str = ""


def parse_page(html: str) -> Page:
    """Parse a page. A table or chart is titled by its `data-title` attribute, or else by the preceding heading."""
    parser = _PageParser()
    parser.feed(html)
    for table in parser.page.tables:
        for row in table.rows:
            row[:] = [Cell(_collapse_whitespace(cell.text), _collapse_whitespace(cell.detail)) for cell in row]
    return parser.page


class _PageParser(HTMLParser):
    def __init__(self) -> None:
        super().__init__()
        self.page = Page()
        self._heading = ""
        self._is_in_heading = False
        self._is_in_detail = False
        self._cell: Cell | None = None

    def handle_starttag(self, tag: str, attrs: list[tuple[str, str | None]]) -> None:
        attributes = {name: value or "" for name, value in attrs}
        title = attributes.get("data-title") or _collapse_whitespace(self._heading)
        if tag in _HEADING_TAGS:
            self._heading = ""
            self._is_in_heading = True
        elif tag == "table":
            self.page.tables.append(Table(title))
        elif tag == "tr":
            self.page.tables[-1].rows.append([])
        elif tag in _CELL_TAGS:
            self._cell = Cell()
            self.page.tables[-1].rows[-1].append(self._cell)
        elif tag == "small":
            self._is_in_detail = True
        elif tag == "br":
            self.handle_data("; ")
        elif tag == "img" and attributes.get("src", "").startswith(SVG_URI_PREFIX):
            self.page.charts.append(Chart(title, attributes["src"]))

    def handle_endtag(self, tag: str) -> None:
        if tag in _HEADING_TAGS:
            self._is_in_heading = False
        elif tag in _CELL_TAGS:
            self._cell = None
        elif tag == "small":
            self._is_in_detail = False

    def handle_data(self, data: str) -> None:
        self.page.text += data
        if self._is_in_heading:
            self._heading += data
        elif self._cell and self._is_in_detail:
            self._cell.detail += data
        elif self._cell:
            self._cell.text += data


def _collapse_whitespace(text: str) -> str:
    return " ".join(text.split())
