"""Formatting a report's table as CSV and as LaTeX."""

import csv
import io
import re
from collections.abc import Sequence
from itertools import zip_longest

from endosynth.io.spreadsheets import escape_formula
from endosynth.report.publication.page_parser import Cell, Table

_NUMBER = r"[+−-]?\d[\d,]*(?:\.\d+)?%?"
_INTERVAL_PATTERN = re.compile(rf"({_NUMBER}) to ({_NUMBER})")
_LATEX_ESCAPES = str.maketrans(
    {
        **{character: "\\" + character for character in "&%$#_{}"},
        "\\": r"\textbackslash{}",
        "~": r"\textasciitilde{}",
        "^": r"\textasciicircum{}",
        "<": "$<$",
        ">": "$>$",
        "|": "$|$",
        "[": "{[}",  # after a row break, a bracket or an asterisk would be parsed as an argument
        "*": "{*}",
        "−": "$-$",
        "×": r"$\times$",
        "≤": r"$\leq$",
        "≥": r"$\geq$",
    }
)


def format_csv(table: Table) -> str:
    """Return CSV with plain numbers. A column of estimates becomes three columns: the value and its 95% CI."""
    columns = [part for column in _list_columns(table) for part in _split_column(column)]
    buffer = io.StringIO()
    csv.writer(buffer, lineterminator="\n").writerows(zip(*columns, strict=True))
    return buffer.getvalue()


def format_latex(table: Table, label: str) -> str:
    """Return a `table` environment that needs the packages booktabs and graphicx."""
    columns = _list_columns(table)
    header, *rows = (" & ".join(map(_format_latex_cell, row)) + r" \\" for row in zip(*columns, strict=True))
    alignment = "".join("r" if any(_is_number(cell.text) for cell in column[1:]) else "l" for column in columns)
    caption = table.title.translate(_LATEX_ESCAPES)
    if any(_has_intervals(column) for column in columns):
        caption += r" (95\% CIs in parentheses)"
    lines = [
        r"% \usepackage{booktabs,graphicx}",
        r"\begin{table}",
        r"\centering",
        rf"\caption{{{caption}}}",
        rf"\label{{tab:{label}}}",
        r"\resizebox{\ifdim\width>\linewidth\linewidth\else\width\fi}{!}{%",  # shrinks only a table that is too wide
        rf"\begin{{tabular}}{{{alignment}}}",
        r"\toprule",
        header,
        r"\midrule",
        *rows,
        r"\bottomrule",
        r"\end{tabular}}",
        r"\end{table}",
    ]
    return "\n".join(lines) + "\n"


def _list_columns(table: Table) -> list[Sequence[Cell]]:
    return list(zip_longest(*table.rows, fillvalue=Cell()))


def _has_intervals(column: Sequence[Cell]) -> bool:
    return any(_INTERVAL_PATTERN.fullmatch(cell.detail) for cell in column)


def _split_column(column: Sequence[Cell]) -> list[list[str]]:
    heading = column[0].text
    cells = column[1:]
    parts = [[heading, *(cell.text for cell in cells)]]
    if _has_intervals(column):
        intervals = [_INTERVAL_PATTERN.fullmatch(cell.detail) for cell in cells]
        parts.append([f"{heading} (95% CI low)", *(interval[1] if interval else "" for interval in intervals)])
        parts.append([f"{heading} (95% CI high)", *(interval[2] if interval else "" for interval in intervals)])
    elif any(cell.detail for cell in cells):
        parts.append([f"{heading} (detail)", *(cell.detail for cell in cells)])
    return [[_format_csv_value(text) for text in part] for part in parts]


def _format_csv_value(text: str) -> str:
    if _is_number(text):
        return text.replace("−", "-").replace(",", "").removeprefix("+").removesuffix("%")
    return "" if text == "–" else escape_formula(text)


def _is_number(text: str) -> bool:
    return re.fullmatch(_NUMBER, text) is not None


def _format_latex_cell(cell: Cell) -> str:
    text = f"{cell.text} ({cell.detail})" if cell.detail else cell.text
    return text.translate(_LATEX_ESCAPES)
