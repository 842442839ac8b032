"""Render a matplotlib plot as SVG for inline use in HTML."""

import io
import re
from collections.abc import Callable
from itertools import cycle
from typing import Any

_COLORS = ("#1b1b1b", "#1f5fa8", "#a8551f", "#4d7a3a", "#7a3a86")
# (marker, line style, color). The first two distinguish the series in a monochrome print.
SERIES_STYLES = list(zip("os^DvP<X>*hp", cycle(("-", "--", ":", "-.")), cycle(_COLORS)))
# Math parsing is off, so that a user's label with a dollar sign is rendered literally.
_RC_PARAMS: Any = {"svg.fonttype": "none", "font.size": 9, "svg.hashsalt": "fixed", "text.parse_math": False}
# Inline SVG needs no prolog and no namespaces, and its style sheet would apply to the whole page.
_STANDALONE_MARKUP = re.compile(r'\A.*?(?=<svg)| xmlns\S*="[^"]*"|<style.*?</style>', re.DOTALL)


def render_svg(draw: Callable[[Any], None], size_inches: tuple[float, float]) -> str:
    """Return the `<svg>` element of a plot.

    Args:
        draw: Draws on the matplotlib axes that it receives.
        size_inches: The figure's width and height.
    """
    from matplotlib import rc_context
    from matplotlib.figure import Figure

    buffer = io.StringIO()
    with rc_context(_RC_PARAMS):
        figure = Figure(size_inches, layout="constrained")
        axes = figure.subplots()
        draw(axes)
        axes.minorticks_off()
        axes.spines[["top", "right"]].set_visible(False)
        figure.savefig(buffer, format="svg", metadata=dict.fromkeys(("Date", "Creator", "Format", "Type")))
    return _STANDALONE_MARKUP.sub("", buffer.getvalue())
