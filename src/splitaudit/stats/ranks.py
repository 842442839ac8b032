"""Rank statistics that measure how well a score separates two classes."""

from dataclasses import dataclass, replace

import numpy as np
from scipy.stats import norm, rankdata


@dataclass(frozen=True)
class LabeledScores:
    """Scores with binary labels. Each field is `[item_count]`, and its name is a key of the stored predictions.

    Attributes:
        scores: Higher for an item that is predicted to be positive.
        marked: True for a positive item.
        group: Items are compared only within their group.
        cluster: Items of one cluster are not independent.
    """

    scores: np.ndarray
    marked: np.ndarray
    group: np.ndarray
    cluster: np.ndarray

    @classmethod
    def from_scores(cls, scores: np.ndarray, is_positive: np.ndarray) -> "LabeledScores":
        """Treat all items as independent and as one group."""
        item_count = len(is_positive)
        return cls(np.asarray(scores, float), is_positive, np.zeros(item_count, int), np.arange(item_count))

    def select_usable(self) -> "LabeledScores":
        """Select the finite scores in groups that have both classes, and renumber groups and clusters from 0."""
        finite_mask = np.isfinite(self.scores)
        usable_groups = np.intersect1d(self.group[finite_mask & self.marked], self.group[finite_mask & ~self.marked])
        keep_mask = finite_mask & np.isin(self.group, usable_groups)
        _, group = np.unique(self.group[keep_mask], return_inverse=True)
        _, cluster = np.unique(self.cluster[keep_mask], return_inverse=True)
        return LabeledScores(self.scores[keep_mask], self.marked[keep_mask], group, cluster)

    def shuffle_labels(self) -> "LabeledScores":
        """Permute the labels within each group, with a fixed seed."""
        labels = np.empty_like(self.marked)
        permutation = np.lexsort((np.random.default_rng(0).random(len(labels)), self.group))
        labels[self.group.argsort(kind="stable")] = self.marked[permutation]
        return replace(self, marked=labels)


def compute_auc(items: LabeledScores) -> tuple[float, float]:
    """Compute the probability that a positive item outranks a negative one, averaged over groups. A tie counts half.

    Args:
        items: Every group must have both classes, as after `select_usable`.

    Returns:
        The AUC and its standard error. That is DeLong's by cluster, but at least the error under random labels, so
        that a few items cannot give a narrow interval.
    """
    group = items.group
    is_positive = items.marked
    group_sizes = np.bincount(group)
    positive_counts = np.bincount(group, is_positive)
    negative_counts = group_sizes - positive_counts
    ranks = _rank_within_groups(items.scores, group)
    # For each item, the number of items of the other class with a lower score.
    lower_counts = ranks - _rank_within_groups(items.scores, 2 * group + is_positive)
    placements = np.where(is_positive, lower_counts / negative_counts[group], 1 - lower_counts / positive_counts[group])
    group_aucs = np.bincount(group, placements * is_positive) / positive_counts

    class_sizes = np.where(is_positive, positive_counts[group], negative_counts[group])
    within_group_terms = (placements - group_aucs[group]) / class_sizes
    between_group_terms = ((group_aucs - group_aucs.mean()) / group_sizes)[group]
    cluster_variance = np.square(np.bincount(items.cluster, within_group_terms + between_group_terms)).sum()
    rank_sums_of_squares = np.bincount(group, np.square(ranks - (group_sizes[group] + 1) / 2))
    null_variance = (rank_sums_of_squares / (group_sizes * (group_sizes - 1) * positive_counts * negative_counts)).sum()
    return float(group_aucs.mean()), float(np.sqrt(max(cluster_variance, null_variance)) / len(group_aucs))


def compute_agreement(items: LabeledScores) -> np.ndarray:
    """Compute each group's accuracy when its k highest scores are predicted positive, where k items are positive."""
    order = np.lexsort((-items.scores, items.group))
    sorted_group = items.group[order]
    group_sizes = np.bincount(items.group)
    index_in_group = np.arange(len(order)) - (group_sizes.cumsum() - group_sizes)[sorted_group]
    predictions = index_in_group < np.bincount(items.group, items.marked)[sorted_group]
    return np.bincount(sorted_group, predictions == items.marked[order]) / group_sizes


def compute_true_positive_rate(items: LabeledScores, false_positive_rate: float) -> float:
    """Compute the true positive rate at a threshold that gives at most `false_positive_rate`, ignoring groups."""
    threshold = np.quantile(items.scores[~items.marked], 1 - false_positive_rate, method="higher")
    return float((items.scores[items.marked] > threshold).mean())


def compute_clustered_mean(values: np.ndarray, cluster_indices: np.ndarray) -> tuple[float, float]:
    """Compute the mean of `[item_count]` values, and its clustered standard error if the true mean is 0.

    Under that null hypothesis, a few clusters that agree by chance do not give a small error.
    """
    variance = max(np.square(np.bincount(cluster_indices, values)).sum(), np.square(values).sum())
    return float(values.mean()), float(np.sqrt(variance) / len(values))


def compute_normal_bounds(estimate: float, standard_error: float, alpha: float) -> tuple[float, float]:
    """Compute normal lower and upper bounds, each with the one-sided error rate `alpha`."""
    half_width = float(norm.isf(alpha)) * standard_error
    return estimate - half_width, estimate + half_width


def _rank_within_groups(scores: np.ndarray, group: np.ndarray) -> np.ndarray:
    """Rank from 1 within each group. Ties get their mean rank."""
    group_sizes = np.bincount(group)
    global_ranks = rankdata(group * (len(scores) + 1) + rankdata(scores, "dense"))
    return global_ranks - (group_sizes.cumsum() - group_sizes)[group]
