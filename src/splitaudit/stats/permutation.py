"""A permutation test of the correlation between paired feature vectors, within blocks of exchangeable items."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

# A feature that varies less than this within a block is constant, apart from rounding.
MIN_FEATURE_SPREAD = 1e-5
PERMUTATIONS_PER_BATCH = 4096


@dataclass(frozen=True)
class BlockCorrelations:
    """The correlations between the observed and the reference features of one block.

    Attributes:
        products: `[item_count, item_count]`, the inner product of each item's standardized observed features with
            each item's standardized reference features. Its trace is the sum of the features' Pearson correlations.
        feature_count: The number of reference features that are not constant.
    """

    products: np.ndarray
    feature_count: int

    @classmethod
    def from_features(cls, observed: np.ndarray, reference: np.ndarray) -> "BlockCorrelations":
        """Both are `[item_count, feature_count]`, with values of order 1 or less. A non-finite value is missing."""
        reference = _standardize_features(reference)
        return cls(_standardize_features(observed) @ reference.T, int(reference.any(0).sum()))


def compute_mean_correlation(blocks: Sequence[BlockCorrelations]) -> float:
    """Return the mean Pearson correlation over all blocks and features, or 0 if every feature is constant."""
    feature_count = sum(block.feature_count for block in blocks)
    return float(sum(block.products.trace() for block in blocks)) / max(1, feature_count)


def is_correlation_significant(blocks: Sequence[BlockCorrelations], alpha: float, seed: int = 0) -> bool:
    """Return whether the true pairing correlates more than each of `1 / alpha` random pairings within the blocks.

    If the observed items of each block are exchangeable given the references, that has a probability below `alpha`.
    """
    generator = np.random.default_rng(seed)
    # The margin makes a pairing that differs only by rounding a tie.
    threshold = sum(block.products.trace() for block in blocks) - 1e-6
    permutation_count = math.ceil(1 / alpha)
    for start in range(0, permutation_count, PERMUTATIONS_PER_BATCH):
        totals = np.zeros(min(PERMUTATIONS_PER_BATCH, permutation_count - start))
        for block in blocks:
            items = np.arange(len(block.products))
            pairings = generator.permuted(np.tile(items, (len(totals), 1)), axis=1)
            totals += block.products[items, pairings].sum(1)
        if totals.max() >= threshold:
            return False
    return True


def _standardize_features(features: np.ndarray) -> np.ndarray:
    """Give each column a mean of 0 and a norm of 1. Missing values and constant columns become 0."""
    is_present = np.isfinite(features)
    values = np.where(is_present, features, 0).astype(float)
    centered = (values - values.sum(0) / is_present.sum(0).clip(min=1)) * is_present
    norms = np.linalg.norm(centered, axis=0)
    return centered / np.where(norms > MIN_FEATURE_SPREAD, norms, np.inf)
