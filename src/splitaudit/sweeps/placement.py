"""The beam study's placement analysis, for any sweep whose cuts combine several starts with one or more lengths."""

import math
from collections import defaultdict
from collections.abc import Iterator
from itertools import product

import numpy as np

from splitaudit.common.wire import Cut
from splitaudit.report.tables import TableData
from splitaudit.stats.variance import compute_partial_r2, compute_permutation_p_value, compute_prediction_gain
from splitaudit.sweeps.results import CellResult

# The study's thresholds.
MIN_PARTIAL_R2 = 0.10
SIGNIFICANCE_LEVEL = 0.0125
MIN_PREDICTION_GAIN = 0.10
_METRIC_LABELS = {"added_loss": "added loss", "leak": "leak", "published_leak": "leak, as published"}


def build_placement_array(cells: list[CellResult], metric: str) -> np.ndarray | None:
    """Arrange a metric by seed, by the server's block count and by its first block.

    Returns:
        An array of shape `[seed_count, length_count, start_count]`. None unless every combination has exactly one
        value, and there are at least 2 seeds and 2 starts.
    """
    values: dict[tuple[int, ...], float] = {}
    for cell in cells:
        if cell.cut and metric in cell.figures and (cut := Cut.parse(cell.cut)).stop:
            key = (cell.seed, cut.stop - cut.start, cut.start)
            if key in values:
                return None
            values[key] = cell.figures[metric]
    seeds, lengths, starts = (sorted({key[axis] for key in values}) for axis in range(3))
    shape = (len(seeds), len(lengths), len(starts))
    if len(seeds) < 2 or len(starts) < 2 or len(values) != math.prod(shape):
        return None
    return np.array([values[key] for key in product(seeds, lengths, starts)]).reshape(shape)


def build_placement_tables(cells: list[CellResult]) -> Iterator[TableData]:
    """Yield one table, or none if no group of cells that differ only in cut and seed can be analyzed."""
    groups: dict[str, list[CellResult]] = defaultdict(list)
    for cell in cells:
        groups[", ".join(label for axis, label in cell.labels.items() if axis != "cut")].append(cell)
    rows = []
    for group_name, group_cells in groups.items():
        for metric, metric_label in _METRIC_LABELS.items():
            if (values := build_placement_array(group_cells, metric)) is not None:
                rows.append([group_name, metric_label, *_format_statistics(values)])
    if rows:
        header = ["", "of", "partial R²", "p", "matters", "fall in held-out error", "predicts"]
        yield TableData("Does the start of the server's blocks matter, given their number?", header, rows)


def _format_statistics(values: np.ndarray) -> list[str]:
    """Return the statistics columns for `values` of shape `[seed_count, length_count, start_count]`."""
    partial_r2 = float(compute_partial_r2(values))
    p_value = compute_permutation_p_value(values)
    prediction_gain = compute_prediction_gain(values)
    seed_count, length_count, start_count = values.shape
    min_attainable_p_value = math.factorial(start_count) ** (1 - seed_count * length_count)
    if min_attainable_p_value >= SIGNIFICANCE_LEVEL:
        significance = "too few seeds"
    else:
        significance = "yes" if partial_r2 >= MIN_PARTIAL_R2 and p_value < SIGNIFICANCE_LEVEL else "no"
    predictiveness = "yes" if prediction_gain >= MIN_PREDICTION_GAIN else "no"
    return [f"{partial_r2:.3f}", f"{p_value:.4f}", significance, f"{prediction_gain:+.0%}", predictiveness]
