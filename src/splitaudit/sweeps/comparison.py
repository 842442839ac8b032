"""Tables that compare a sweep's metrics with those of a published study."""

from collections import defaultdict
from collections.abc import Iterator
from itertools import combinations
from statistics import fmean

import numpy as np

from splitaudit.report.tables import TableData
from splitaudit.scoring.thresholds import ERROR_RATE
from splitaudit.stats.effects import FINE_RESAMPLES, compute_bootstrap_interval
from splitaudit.stats.variance import compute_partial_r2, compute_prediction_gain
from splitaudit.sweeps.design import Comparison, PublishedStudy
from splitaudit.sweeps.placement import build_placement_array
from splitaudit.sweeps.results import CellResult

# The cell's labels, followed by a channel.
Condition = tuple[str, ...]
# By seed: a metric's value for each held-out document.
DocumentValues = dict[int, list[float]]


def build_comparison_tables(published: PublishedStudy, cells: list[CellResult]) -> Iterator[TableData]:
    """Yield each table of `published.compare` that has a measured value, and then the table of contrasts."""
    for comparison in published.compare:
        rows = []
        for row_name, published_value in comparison.rows.items():
            values = [_format_statistic(comparison, row_name, metric, cells) for metric in comparison.columns.values()]
            # The small scale omits some of the study's rows.
            if any(values):
                rows.append([row_name, published_value, *values])
        if rows:
            yield TableData(comparison.title, ["", "published", *comparison.columns], rows)
    if published.contrasts:
        yield _build_contrast_table(published.contrasts, published.family, cells)


def _format_statistic(comparison: Comparison, row_name: str, metric_template: str, cells: list[CellResult]) -> str:
    """Return one entry of a comparison table, or an empty string if the cells lack the metric."""
    required_labels = set(comparison.where.split(", "))
    if "{row}" not in metric_template:
        required_labels.update(row_name.split(", "))
    required_labels.discard("")
    matching_cells = [cell for cell in cells if required_labels <= set(cell.labels.values())]
    if any(cell.error for cell in matching_cells):
        return "failed to run"
    metric = metric_template.replace("{row}", row_name)
    if comparison.statistic == "mean":
        values = [cell.figures[metric] for cell in matching_cells if metric in cell.figures]
        return f"{fmean(values):.{comparison.digits}f}" if values else ""
    if (placement_array := build_placement_array(matching_cells, metric)) is None:
        return ""
    if comparison.statistic == "partial_r2":
        return f"{compute_partial_r2(placement_array):.4f}"
    return f"{compute_prediction_gain(placement_array):+.0%}"


def _build_contrast_table(attack: str, min_family_size: int, cells: list[CellResult]) -> TableData:
    """Compare every two conditions that differ in exactly one label or in the channel, with a Bonferroni correction."""
    cells_by_condition: dict[Condition, dict[int, CellResult]] = defaultdict(dict)
    for cell in cells:
        for name in cell.by_document:
            if name.endswith(f"/{attack}/tokens"):
                channel = name.partition("/")[0]
                cells_by_condition[*cell.labels.values(), channel][cell.seed] = cell

    def get_values(condition: Condition, metric: str) -> DocumentValues:
        name = f"{condition[-1]}/{attack}/{metric}"
        return {seed: cell.by_document[name] for seed, cell in cells_by_condition[condition].items()}

    pairs = [pair for pair in combinations(cells_by_condition, 2) if _count_differences(*pair) == 1]
    family_size = max(min_family_size, 2 * len(pairs))
    alpha = ERROR_RATE / family_size
    rows = []
    for baseline, treatment in pairs:
        labels = [old if old == new else f"{new} less {old}" for old, new in zip(baseline, treatment, strict=True)]
        differences = [
            _format_paired_difference(get_values(baseline, metric), get_values(treatment, metric), alpha)
            for metric in ("tokens", "documents")
        ]
        rows.append([", ".join(labels), *differences])
    title = f"Differences in points for {attack}, with intervals at an error rate of {ERROR_RATE}/{family_size}"
    return TableData(title, ["", "tokens", "whole documents"], rows)


def _count_differences(first: Condition, second: Condition) -> int:
    return sum(first_label != second_label for first_label, second_label in zip(first, second, strict=True))


def _format_paired_difference(baseline: DocumentValues, treatment: DocumentValues, alpha: float) -> str:
    """Format the mean of `treatment - baseline` with its bootstrap interval, and a `*` if that excludes zero."""
    differences = [
        np.subtract(treatment[seed], baseline[seed])
        for seed in sorted(baseline.keys() & treatment.keys())
        if len(treatment[seed]) == len(baseline[seed])
    ]
    if not differences:
        return ""
    interval = compute_bootstrap_interval(differences, alpha, FINE_RESAMPLES)
    marker = "" if interval.low <= 0 <= interval.high else " *"
    return f"{interval.value:+.2f} ({interval.low:+.2f} to {interval.high:+.2f}){marker}"
