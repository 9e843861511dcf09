"""Template rendering. Pages are self-contained (styles and images are inline), and all values are HTML-escaped."""

__lazy_modules__ = ["importlib.metadata", "jinja2"]

import base64
from functools import cache
from importlib.metadata import version

from jinja2 import Environment, PackageLoader, StrictUndefined

from endosynth.progress import format_count
from endosynth.report.text import comparison as comparison_text
from endosynth.report.text import methods as methods_text
from endosynth.report.text.formatting import format_estimate, get_group_noun

# The tags that enclose the page content in base.html.
_CONTENT_START = '<main class="page">'
_CONTENT_END = "</main>"


def encode_data_uri(media_type: str, content: bytes) -> str:
    return f"data:{media_type};base64,{base64.b64encode(content).decode()}"


def render_template(template_name: str, **values: object) -> str:
    """Render a template of `report/templates`. Full pages extend `base.html`."""
    return _get_environment().get_template(template_name).render(**values)


def render_notebook_fragment(page: str) -> str:
    """Convert a full page into an HTML fragment whose styles do not affect the rest of a notebook."""
    _, _, remainder = page.partition(_CONTENT_START)
    content, _, _ = remainder.rpartition(_CONTENT_END)
    return render_template("notebook.html", body=content)


@cache
def _get_environment() -> Environment:
    environment = Environment(
        loader=PackageLoader("endosynth.report"),
        autoescape=True,
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.globals |= {
        "version": version("endosynth"),
        "format_count": format_count,
        "format_estimate": format_estimate,
        "get_group_noun": get_group_noun,
        "comparison_text": comparison_text,
        "methods_text": methods_text,
    }
    return environment
