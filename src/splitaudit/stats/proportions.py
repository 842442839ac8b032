"""Confidence bounds on a hit rate, where the trials come in correlated clusters."""

import numpy as np
from statsmodels.stats.proportion import proportion_confint


def compute_wilson_interval(rate: float, sample_size: float, alpha: float) -> tuple[float, float]:
    """Compute Wilson's lower and upper bounds on `rate`, each with the one-sided error rate `alpha`.

    Raises:
        ValueError: `rate` is outside [0, 1], `sample_size` is not positive, or `alpha` is outside (0, 0.5).
    """
    if not (0 <= rate <= 1 and sample_size > 0 and 0 < alpha < 0.5):
        raise ValueError(
            f"need 0 <= rate <= 1, sample_size > 0 and 0 < alpha < 0.5, not {rate}, {sample_size} and {alpha}"
        )
    low, high = proportion_confint(rate * sample_size, sample_size, alpha=2 * alpha, method="wilson")
    return min(float(low), rate), max(float(high), rate)


def compute_detection_bound(rate: float, effective_size: float, alpha: float, trial_count: float) -> float:
    """Compute a lower bound on `rate` that is robust to one or two chance hits.

    Wilson's bound is too high for so few hits, so the exact (Clopper-Pearson) bound caps it. That bound is too
    conservative for a few clusters that are each fully recovered, so it uses a sample size of at least 10, if there
    were that many trials.

    Args:
        effective_size: From `compute_effective_size`.
        alpha: The one-sided error rate.
        trial_count: The number of trials, ignoring their correlation.
    """
    sample_size = max(effective_size, min(10, trial_count))
    exact_bound, _ = proportion_confint(rate * sample_size, sample_size, alpha=2 * alpha, method="beta")
    wilson_bound, _ = compute_wilson_interval(rate, effective_size, alpha)
    return min(wilson_bound, float(exact_bound))


def compute_effective_size(hit_counts: np.ndarray, trial_counts: np.ndarray, scale: float = 1) -> float:
    """Compute the number of independent trials that would estimate the rate as precisely as these clusters do.

    Two pseudo-clusters are added, one of only hits and one of only misses. Without them, a leak of a few whole
    documents would be ruled out by every sample that happens to contain none of those documents.

    Args:
        hit_counts: `[cluster_count]`.
        trial_counts: `[cluster_count]`.
        scale: Extrapolate to a sample of the same distribution that is this many times as large.

    Returns:
        The effective sample size, at most `scale * trial_counts.sum()`.
    """
    mean_trial_count = trial_counts.mean()
    max_size = scale * trial_counts.sum()
    weights = np.append(np.full(len(hit_counts), scale), [1, 1])
    hit_counts = np.append(hit_counts, [mean_trial_count, 0])
    trial_counts = np.append(trial_counts, [mean_trial_count, mean_trial_count])
    total_trials = weights @ trial_counts
    rate = (weights @ hit_counts) / total_trials
    variance = weights @ np.square(hit_counts - rate * trial_counts) / total_trials**2
    return float(min(rate * (1 - rate) / variance, max_size))


def compute_published_gate(best_hits: int, trial_count: int, baseline_hits: int, attack_count: int) -> float:
    """Compute G in percentage points as the decoy study defines it, with every token counted as independent.

    Args:
        best_hits: The hits of the best attack.
        baseline_hits: The hits of the baseline, on the same `trial_count` tokens.
        attack_count: The number of attacks, for the Bonferroni correction.
    """
    _, upper_bound = compute_wilson_interval(best_hits / trial_count, trial_count, 0.05 / attack_count)
    return 100 * (upper_bound - baseline_hits / trial_count)
