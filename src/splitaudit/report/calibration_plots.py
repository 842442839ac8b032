"""Calibration curves: the measured effect of each planted leak, by metric."""

from collections import defaultdict
from collections.abc import Iterator
from functools import partial
from itertools import cycle
from typing import Any

from splitaudit.report.svg import SERIES_STYLES, render_svg
from splitaudit.results.schema import Report
from splitaudit.results.scores import CalibrationPoint

_METRIC_LABELS = {
    "tokens": "tokens",
    "rare_tokens": "rare tokens",
    "auc": "AUC",
    "document_auc": "AUC",
    "cross_entropy": "nats x 10",
}


def render_calibration_plots(report: Report) -> Iterator[tuple[str, str]]:
    """Yield a title and an SVG for each channel and each leak parameter that has at least two nonzero sizes."""
    for channel, result in report.channels.items():
        for title, points in _group_by_varied_parameter(result.calibration).items():
            if len({point.size for point in points if point.size}) > 1:
                yield f"{channel}, {title}", render_svg(partial(_draw_curves, points), (3.4, 2.3))


def _group_by_varied_parameter(points: list[CalibrationPoint]) -> dict[str, list[CalibrationPoint]]:
    token_points = [point for point in points if "tokens" in point.effects]
    return {
        "by share of rows": [point for point in token_points if point.amplitude == 1 and not point.rotating],
        "by amplitude": [point for point in token_points if point.coverage == 1 and not point.rotating],
        "rotating, by share of rows": [point for point in token_points if point.rotating],
        "by share of documents": [point for point in points if "tokens" not in point.effects],
    }


def _draw_curves(points: list[CalibrationPoint], axes: Any) -> None:
    # By legend label: (leak size in percent, effect, whether it was detected).
    series: dict[str, list[tuple[float, float, bool]]] = defaultdict(list)
    for point in sorted((point for point in points if point.size), key=lambda point: point.size):
        size_percent = 100 * point.coverage * point.amplitude
        for metric, effect in point.effects.items():
            label = _METRIC_LABELS[metric] if "tokens" in point.effects else point.attack
            scale = 10 if metric == "cross_entropy" else 1
            series[label].append((size_percent, scale * effect, metric in point.detected))
    for (label, samples), (marker, line_style, color) in zip(series.items(), cycle(SERIES_STYLES)):
        sizes, effects, _ = zip(*samples, strict=True)
        axes.plot(sizes, effects, marker=marker, ls=line_style, color=color, lw=1, ms=4, label=label)
        if undetected := [(size, effect) for size, effect, is_detected in samples if not is_detected]:
            axes.plot(*zip(*undetected, strict=True), marker=marker, ls="", ms=4, mec=color, mfc="white")
    axes.set(xscale="log", xlabel="dose, %", ylabel="effect, points")
    axes.set_yscale("symlog", linthresh=1, linscale=0.5)
    for axis in (axes.xaxis, axes.yaxis):
        axis.set_major_formatter("{x:g}")
    axes.legend(frameon=False, fontsize=8, handlelength=2.6)
