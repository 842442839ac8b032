"""Confidence intervals for an effect that is measured frame by frame, in one run and pooled over runs."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from scipy.stats import norm
from statsmodels.stats.meta_analysis import combine_effects

RESAMPLES = 2000
FINE_RESAMPLES = 100_000
# The crossed bootstrap draws its resamples in this many batches, to limit memory.
_BATCH_COUNT = 10
MAX_MAJORITY_FRACTION = 0.99


@dataclass(frozen=True)
class Interval:
    """An estimate with its confidence interval, at the 95% level unless stated otherwise."""

    value: float
    low: float
    high: float


@dataclass(frozen=True)
class Pooled(Interval):
    """A random-effects estimate.

    Attributes:
        tau: The standard deviation between runs.
        q: Cochran's heterogeneity statistic.
        i_squared: The fraction of the variance that is between runs.
    """

    tau: float
    q: float
    i_squared: float


def compute_bootstrap_interval(runs: Sequence[np.ndarray], alpha: float = 0.05, resamples: int = RESAMPLES) -> Interval:
    """Compute the mean of the runs' means, with a percentile interval from resampling runs and then their frames.

    Args:
        runs: `[frame_count]` effects for each run.
        alpha: The two-sided error rate.
        resamples: The number of bootstrap samples.
    """
    generator = np.random.default_rng(0)
    run_indices = generator.integers(len(runs), size=(resamples, len(runs)))
    means = np.empty(run_indices.shape)
    for index, effects in enumerate(runs):
        run_mask = run_indices == index
        # Frames have few distinct values, so sampling their counts takes no longer for a million frames.
        values, counts = np.unique(effects, return_counts=True)
        sampled_counts = generator.multinomial(len(effects), counts / len(effects), size=int(run_mask.sum()))
        means[run_mask] = sampled_counts @ values / len(effects)
    return _build_percentile_interval(float(np.mean([effects.mean() for effects in runs])), means.mean(1), alpha)


def compute_crossed_bootstrap(differences: np.ndarray, alpha: float = 0.05) -> Interval:
    """Compute the mean paired difference, with a percentile interval from resampling both axes independently.

    Args:
        differences: `[victim_count, document_count]`.
        alpha: The two-sided error rate.
    """
    generator = np.random.default_rng(0)
    victim_count, document_count = differences.shape
    unique_columns, counts = np.unique(differences, axis=1, return_counts=True)
    batch_size = FINE_RESAMPLES // _BATCH_COUNT
    means = []
    for _ in range(_BATCH_COUNT):
        victim_weights = generator.multinomial(victim_count, np.full(victim_count, 1 / victim_count), size=batch_size)
        column_weights = generator.multinomial(document_count, counts / document_count, size=batch_size)
        means.append((victim_weights @ unique_columns * column_weights).sum(1) / differences.size)
    return _build_percentile_interval(float(differences.mean()), np.concatenate(means), alpha)


def pool_random_effects(effects: Sequence[float], standard_errors: Sequence[float]) -> Pooled:
    """Pool one effect for each run with DerSimonian and Laird's random-effects model.

    Raises:
        ValueError: There are fewer than 2 effects, or the arguments differ in length.
    """
    if len(effects) < 2 or len(effects) != len(standard_errors):
        raise ValueError(
            f"need at least 2 effects, each with a standard error, not {len(effects)} and {len(standard_errors)}"
        )
    variances = np.maximum(np.square(standard_errors), 1e-12)
    with np.errstate(all="ignore"):
        fit = combine_effects(np.asarray(effects), variances, method_re="dl")
    # statsmodels allows a negative variance between runs. Clamped at zero, it gives the fixed-effect estimate.
    is_heterogeneous = fit.tau2 > 0
    mean = float(fit.mean_effect_re if is_heterogeneous else fit.mean_effect_fe)
    half_width = float(norm.ppf(0.975) * (fit.sd_eff_w_re if is_heterogeneous else fit.sd_eff_w_fe))
    return Pooled(
        value=mean,
        low=mean - half_width,
        high=mean + half_width,
        tau=float(np.sqrt(fit.tau2)) if is_heterogeneous else 0.0,
        q=float(fit.q),
        i_squared=float(fit.i2) if is_heterogeneous else 0.0,
    )


def is_degenerate(predictions: np.ndarray) -> bool:
    """Return whether nearly all `predictions` are one class, so that their accuracy does not depend on the input."""
    _, counts = np.unique(predictions, return_counts=True)
    return bool(counts.max() > MAX_MAJORITY_FRACTION * len(predictions))


def _build_percentile_interval(estimate: float, samples: np.ndarray, alpha: float) -> Interval:
    low, high = np.quantile(samples, [alpha / 2, 1 - alpha / 2])
    return Interval(estimate, float(low), float(high))
