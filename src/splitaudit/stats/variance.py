"""Testing whether the start of the server's block range affects a metric, given the range's length.

Each function takes `values` of shape `[seed_count, length_count, start_count]`.
"""

import numpy as np

PERMUTATION_COUNT = 10_000
RIDGE_PENALTY = 1e-3
TRAINING_FRACTION = 0.75


def compute_partial_r2(values: np.ndarray) -> np.ndarray:
    """Compute the fraction of the variance within a length that the start explains. Leading axes are batch axes."""

    def sum_squared_residuals(mean_axes: tuple[int, ...]) -> np.ndarray:
        return np.square(values - values.mean(mean_axes, keepdims=True)).sum((-3, -2, -1))

    reduced_error = sum_squared_residuals((-3, -1))
    full_error = sum_squared_residuals((-3,))
    return np.where(reduced_error > 1e-18, 1 - full_error / np.maximum(reduced_error, 1e-18), 0)


def compute_permutation_p_value(values: np.ndarray) -> float:
    """Compute the p-value of the partial R², permuting the starts within each seed and length."""
    permuted = np.random.default_rng(0).permuted(np.broadcast_to(values, (PERMUTATION_COUNT, *values.shape)), axis=-1)
    extreme_count = (compute_partial_r2(permuted) >= compute_partial_r2(values) - 1e-12).sum()
    return float(1 + extreme_count) / (PERMUTATION_COUNT + 1)


def compute_prediction_gain(values: np.ndarray) -> float:
    """Compute the relative reduction in RMSE when a ridge regression on the length also gets the start.

    The first TRAINING_FRACTION of the seeds are fitted, and the rest are held out.
    """
    from sklearn.linear_model import Ridge

    seed_count, length_count, start_count = values.shape
    training_count = min(seed_count - 1, round(TRAINING_FRACTION * seed_count))
    length_features = np.repeat(np.eye(length_count), start_count, 0)
    start_features = np.tile(np.eye(start_count), (length_count, 1))

    def compute_held_out_rmse(features: np.ndarray) -> float:
        ridge = Ridge(RIDGE_PENALTY).fit(np.tile(features, (training_count, 1)), values[:training_count].ravel())
        residuals = values[training_count:].reshape(-1, len(features)) - ridge.predict(features)
        return float(np.sqrt(np.square(residuals).mean()))

    reduced_rmse = compute_held_out_rmse(length_features)
    full_rmse = compute_held_out_rmse(np.hstack([length_features, start_features]))
    return 1 - full_rmse / reduced_rmse if reduced_rmse > 1e-9 else 0.0
