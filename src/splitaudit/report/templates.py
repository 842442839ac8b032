"""Render the Jinja templates of this package. Each gives one HTML file that uses no network."""

import re
from html import escape
from typing import Any

from jinja2 import Environment, PackageLoader, StrictUndefined
from markupsafe import Markup

from splitaudit.common.progress import escape_control_characters
from splitaudit.scoring.summary import format_percent


def render_template(template_name: str, **variables: Any) -> str:
    """Render a template with HTML autoescaping.

    Raises:
        jinja2.UndefinedError: If the template uses a variable or attribute that does not exist.
    """
    environment = Environment(loader=PackageLoader(__package__, "."), autoescape=True, undefined=StrictUndefined)
    environment.filters |= {
        "format_percent": format_percent,
        "escape_control_characters": escape_control_characters,
        "format_inline_code": _format_inline_code,
    }
    return environment.get_template(template_name).render(**variables)


def wrap_in_iframe(page: str) -> str:
    """Isolate an HTML page, so that its styles do not apply to the notebook that displays it."""
    style = "width: 100%; height: 44rem; border: 1px solid #ccc; background: white"
    return f'<iframe sandbox title="splitaudit report" style="{style}" srcdoc="{escape(page)}"></iframe>'


def _format_inline_code(text: str) -> Markup:
    """Escape `text`, and convert its backtick spans to `<code>` elements."""
    return Markup(re.sub(r"`([^`]+)`", r"<code>\1</code>", escape(text)))
