"""The plots of a sweep: leakage by cut, and the Pareto frontier of privacy and utility."""

import textwrap
from collections import defaultdict
from functools import partial
from itertools import cycle
from math import inf
from typing import Any

from splitaudit.common.wire import Cut
from splitaudit.report.svg import SERIES_STYLES, render_svg
from splitaudit.sweeps.results import Sweep, System

# A longer legend label, such as the path of a user's defense, would leave no width for the axes.
MAX_LEGEND_COLUMNS = 40
_LEAK_AXIS_LABEL = "leak, points of tokens above the floor"
# (marker, color) by status.
_STATUS_STYLES = {
    "fail": ("X", "#b3261e"),
    "inconclusive": ("s", "#8a5300"),
    "holds": ("D", "#1f5a8a"),
    "pass": ("o", "#1a6b35"),
}

Point = tuple[float, float]


def render_cut_plot(sweep: Sweep) -> str | None:
    """Return an SVG of the leak by cut, or None if no system has both."""
    cut_by_system = {cell.system: cell.cut for cell in sweep.cells}
    series: dict[str, dict[str, System]] = defaultdict(dict)
    for system in sweep.systems:
        if "leak" in system.figures and (cut := cut_by_system[system.id]):
            series_name = ", ".join(label for axis, label in system.labels.items() if axis != "cut")
            series[series_name][cut] = system
    return render_svg(partial(_draw_leak_by_cut, series), (8, 3.4)) if series else None


def render_frontier_plot(sweep: Sweep) -> str | None:
    """Return an SVG of the added loss against the leak, or None if no system has both."""
    systems = {
        number: system
        for number, system in enumerate(sweep.systems, 1)
        if {"leak", "added_loss"} <= system.figures.keys()
    }
    return render_svg(partial(_draw_frontier, systems, sweep.utility_limit), (8, 4.2)) if systems else None


def compute_pareto_frontier(points: list[Point]) -> list[Point]:
    """Return the non-dominated points in ascending order. Lower is better in both coordinates."""
    frontier: list[Point] = []
    for point in sorted(points):
        if not frontier or point[1] < frontier[-1][1]:
            frontier.append(point)
    return frontier


def _draw_leak_by_cut(series: dict[str, dict[str, System]], axes: Any) -> None:
    """Draw one line for each item of `series`, which maps a legend label to the systems by cut."""
    cuts = sorted({cut for systems in series.values() for cut in systems}, key=_get_cut_sort_key)
    for (name, systems), (marker, line_style, color) in zip(series.items(), cycle(SERIES_STYLES)):
        points = {
            (index, systems[cut].figures["leak"]): systems[cut] for index, cut in enumerate(cuts) if cut in systems
        }
        # The legend would omit a label that starts with an underscore.
        label = " " + textwrap.fill(name, MAX_LEGEND_COLUMNS)
        axes.plot(*zip(*points, strict=True), marker=marker, ls=line_style, color=color, lw=1, ms=5, label=label)
        for point, system in points.items():
            if system.standing == "inconclusive":
                axes.annotate("?", point, (5, 3), textcoords="offset points", color=color)
    axes.set_xticks(range(len(cuts)), cuts)
    axes.set(xlabel="cut", ylabel=_LEAK_AXIS_LABEL, ylim=(-4, 104), xlim=(-0.5, len(cuts) - 0.5))
    if any(series):
        axes.legend(frameon=False, fontsize=8, handlelength=2.6, loc="upper left", bbox_to_anchor=(1, 1))


def _get_cut_sort_key(cut_text: str) -> tuple[float, int]:
    cut = Cut.parse(cut_text)
    block_count = cut.stop - cut.start if cut.stop else inf
    return block_count, cut.start


def _draw_frontier(systems: dict[int, System], utility_limit: float, axes: Any) -> None:
    """Draw `systems`, which are keyed by their row number in the systems table."""
    points = {number: (system.figures["leak"], system.figures["added_loss"]) for number, system in systems.items()}
    # An inconclusive measurement must not appear as the best trade-off.
    conclusive_points = [point for number, point in points.items() if systems[number].standing != "inconclusive"]
    if frontier := compute_pareto_frontier(conclusive_points):
        axes.plot(*zip(*frontier, strict=True), drawstyle="steps-post", color="#777", lw=1, label="frontier")
    axes.axhline(utility_limit, color="#777", ls=":", lw=1, label="utility limit")
    for status, (marker, color) in _STATUS_STYLES.items():
        if numbers := [number for number, system in systems.items() if system.standing == status]:
            leaks, added_losses = zip(*(points[number] for number in numbers), strict=True)
            sizes = [16 + 2 * systems[number].figures["server_share"] for number in numbers]
            axes.scatter(leaks, added_losses, sizes, color, marker=marker, alpha=0.7, lw=0, label=status)
    axes.scatter(0, 0, 110, "#1b1b1b", marker="*", label="all local")
    axes.set_yscale("symlog", linthresh=0.2)
    axes.set(xlabel=_LEAK_AXIS_LABEL, ylabel="held-out loss over the all-local run, nats", xlim=(-4, 112))
    axes.margins(y=0.1)
    _annotate_points(points, axes)
    axes.yaxis.set_major_formatter("{x:g}")
    axes.legend(frameon=False, fontsize=8, loc="upper left", bbox_to_anchor=(1, 1))


def _annotate_points(points: dict[int, Point], axes: Any) -> None:
    """Label each point with its number. Points in one bin of a 16 x 22 grid share a label, to avoid overlaps."""
    bins: dict[tuple[int, int], list[int]] = defaultdict(list)
    for number, point in points.items():
        x, y = axes.transLimits.transform(axes.transScale.transform(point))
        bins[round(x * 16), round(y * 22)].append(number)
    for numbers in bins.values():
        label = ",".join(map(str, numbers[:3])) + ("…" if len(numbers) > 3 else "")
        axes.annotate(label, points[numbers[0]], (6, 3), textcoords="offset points", fontsize=7)
