"""Selecting the BibTeX entries of the works that a report cites."""

import re
import unicodedata
from importlib.resources import files

# Matches "Lowe, 2004", "Oquab et al., 2023", "Loshchilov and Hutter, 2019" and "Karras et al., 2022 and 2024".
_CITATION_PATTERN = re.compile(r"([A-Z]\w+)(?: et al\.| and [A-Z]\w+)?,? (?:[A-Z]+ )?\(?(\d{4})(?: and (\d{4}))?")


def list_citation_keys(text: str) -> list[str]:
    """Return a key such as `oquab2023` for each author-year citation in `text`."""
    keys = []
    for author, *years in _CITATION_PATTERN.findall(text):
        ascii_author = unicodedata.normalize("NFKD", author).encode("ascii", "ignore").decode().lower()
        keys += [ascii_author + year for year in years if year]
    return list(dict.fromkeys(keys))


def read_bibliography() -> dict[str, str]:
    """Return the bundled BibTeX entries by key."""
    text = (files(__package__) / "references.bib").read_text("utf-8")
    return {entry[entry.index("{") + 1 : entry.index(",")]: entry for entry in text.strip().split("\n\n")}


def format_references(text: str) -> str:
    """Return the entries that `text` cites. Citations in the user's own credits may have no entry."""
    bibliography = read_bibliography()
    return "\n".join(f"{bibliography[key]}\n" for key in list_citation_keys(text) if key in bibliography)
