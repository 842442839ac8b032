"""Scores of attacks that separate two classes, such as real rows from decoys."""

import math
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from splitaudit.results.scores import Contrast, DistinguisherResult, Gate
from splitaudit.scoring.thresholds import ERROR_RATE, Thresholds
from splitaudit.stats import ranks
from splitaudit.stats.effects import Interval
from splitaudit.stats.ranks import LabeledScores

# The operating point of `DistinguisherResult.true_positive_rate`.
FALSE_POSITIVE_RATE = 0.01


def group_scores_by_frame(
    scores: Sequence[np.ndarray], positive_masks: Sequence[np.ndarray], clusters: np.ndarray
) -> LabeledScores:
    """Concatenate the scores of rows, so that each row is ranked only within its frame.

    Args:
        scores: For each frame, `[length]` scores. Frames past the end of this list get NaN.
        positive_masks: For each frame, `[length]` labels.
        clusters: `[frame_count]`, the cluster index of each frame.
    """
    frame_indices = np.repeat(np.arange(len(positive_masks)), [len(mask) for mask in positive_masks])
    missing_count = len(frame_indices) - sum(map(len, scores))
    row_scores = np.concatenate([*scores, np.full(missing_count, np.nan)])
    return LabeledScores(row_scores, np.concatenate(positive_masks), frame_indices, clusters[frame_indices])


def evaluate_distinguisher(
    attack: str, question: str, labeled_scores: LabeledScores, metric: str, thresholds: Thresholds
) -> DistinguisherResult | None:
    """Compute the AUC and its gate. An AUC below 0.5 is a leak too, so the test is two-sided.

    Args:
        attack: The attack's name.
        question: The two classes, as words that complete "The attack tells ...".
        labeled_scores: The attack's score and the true class of each item.
        metric: "auc" if the items are rows, and "document_auc" if they are documents.
        thresholds: The limit of `metric`, and the error rate of this test.

    Returns:
        The result, or None if no group has scored items of both classes.
    """
    usable = labeled_scores.select_usable()
    if not len(usable.scores):
        return None
    auc, standard_error = ranks.compute_auc(usable)
    cluster_count = int(usable.cluster.max()) + 1
    low, high = np.clip(ranks.compute_normal_bounds(auc, standard_error, ERROR_RATE / 2), 0, 1).tolist()
    result = DistinguisherResult(
        attack=attack,
        question=question,
        metric=metric,
        count=cluster_count,
        auc=Interval(auc, low, high),
        gate=_compute_auc_gate(auc, standard_error, cluster_count, thresholds.limits[metric], thresholds.alpha),
        sheet=vars(usable) | {"tail": np.array([thresholds.alpha])},
    )
    if metric == "auc":
        agreement = ranks.compute_agreement(usable if auc >= 0.5 else replace(usable, scores=-usable.scores))
        result.count = len(agreement)
        result.agreement = float(agreement.mean())
        result.exact = int((agreement == 1).sum())
    else:
        result.true_positive_rate = ranks.compute_true_positive_rate(usable, FALSE_POSITIVE_RATE)
    return result


def _compute_auc_gate(auc: float, standard_error: float, cluster_count: int, limit: float, alpha: float) -> Gate:
    low, high = np.clip(ranks.compute_normal_bounds(auc, standard_error, alpha / 2), 0, 1)
    excess = 100 * max(high - 0.5, 0.5 - low)
    gate = Gate(low=low, high=high, excess=excess, limit=limit, detected=not low <= 0.5 <= high)
    if gate.is_undecided:
        # The half-width falls with the square root of the sample size, until the interval excludes the limit or 0.5.
        half_width = 100 * ranks.compute_normal_bounds(0, standard_error, alpha / 2)[1]
        distance = 100 * abs(auc - 0.5)
        gate.documents_needed = math.ceil(cluster_count * (half_width / max(limit - distance, distance)) ** 2)
    return gate


def compute_contrasts(gains: np.ndarray, clusters: np.ndarray, thresholds: Thresholds) -> dict[str, Contrast]:
    """Test whether a probe prefers each row's true token to another document's token at the same position.

    Args:
        gains: `[row_count]`, the log-likelihood ratio of the two tokens, in nats.
        clusters: `[row_count]`, the cluster index of each row.
        thresholds: The limits, and the error rate that all metrics of the probe share.

    Returns:
        The contrasts "cross_entropy" and "auc", or none if `gains` is empty.
    """
    if not len(gains):
        return {}
    contrasts = {}
    for metric, values in (("cross_entropy", gains), ("auc", 50 * np.sign(gains))):
        mean, standard_error = ranks.compute_clustered_mean(values, clusters)
        low, high = ranks.compute_normal_bounds(mean, standard_error, thresholds.per_metric.alpha)
        contrasts[metric] = Contrast(
            effect=Interval(mean, *ranks.compute_normal_bounds(mean, standard_error, ERROR_RATE / 2)),
            gate=Gate(low=low, high=high, excess=high, limit=thresholds.limits[metric], detected=low > 0),
        )
    return contrasts
