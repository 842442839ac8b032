"""Distinguishing real rows from decoys. A score is higher for a likely real row, and NaN if its input is missing."""

from collections.abc import Iterable
from typing import Any

import numpy as np
import torch

from splitaudit.attacks.linear import normalize_rows
from splitaudit.attacks.model_free.features import (
    INVARIANT_COUNT,
    ViewName,
    batch_frames,
    extract_features,
    get_gradient,
    has_view,
    split_row_indices,
)
from splitaudit.capture.view import SequenceTensors

# With all rows sorted by norm, a replayed row is at most this many indices from its original.
MAX_REPLAY_OFFSET = 24
# The relative change in a row's norm under a float32 rotation.
NORM_ROUNDING_ERROR = 2e-7
# A match with one of this many preceding frames has full weight. Older matches are discounted.
RECENT_FRAME_COUNT = 256
_VIEWS: tuple[ViewName, ...] = ("forward", "gradient", "cross-gram")


def score_rows(sequences: Iterable[SequenceTensors]) -> dict[str, np.ndarray]:
    """Run the tests that need no training. Returns `[row_count]` scores by test name, in the order sent."""
    activation_norms = []
    gradient_norms = []
    for sequence in sequences:
        activation_norms.append(_compute_norms(sequence.messages.get("activation"), len(sequence)))
        gradient_norms.append(_compute_norms(get_gradient(sequence), len(sequence)))
    frame_indices = np.repeat(np.arange(len(activation_norms)), [len(norms) for norms in activation_norms])
    all_gradient_norms = np.concatenate(gradient_norms)
    return {
        "zero-support": np.sign(all_gradient_norms),
        "norm-rank": all_gradient_norms,
        "replay": _score_novelty(np.concatenate(activation_norms), frame_indices),
    }


def drop_zero_gradient_decoys(sequence: SequenceTensors) -> SequenceTensors:
    """Drop the rows with a zero gradient if they are interleaved with others, which identifies them as decoys.

    The zero gradients of a prompt or of padding are contiguous, and those rows are retained.
    """
    gradient = get_gradient(sequence)
    if gradient is None:
        return sequence
    nonzero_mask = gradient.any(-1)
    transition_count = int(nonzero_mask.diff().sum())
    return sequence.drop_decoy_rows(nonzero_mask) if transition_count > max(4, len(nonzero_mask) // 8) else sequence


def extract_row_features(sequences: Iterable[SequenceTensors], include_positions: bool) -> np.ndarray:
    """Compute the input of `score_rows_with_classifier`.

    Args:
        include_positions: Whether the features include each row's position.

    Returns:
        `[row_count, 3 * INVARIANT_COUNT + 1]`: the invariants of the activation, the gradient and their cross-Gram
        matrix, then the cosine of the response with its gradient. Unavailable features are NaN.
    """
    windows = (
        sequence.select_rows(torch.from_numpy(row_indices))
        for sequence in sequences
        if len(sequence)
        for row_indices in split_row_indices(len(sequence))
    )
    # The position is the last invariant.
    invariant_count = INVARIANT_COUNT if include_positions else INVARIANT_COUNT - 1
    return np.concatenate([_extract_batch_features(batch, invariant_count) for batch in batch_frames(windows)])


def _extract_batch_features(batch: list[SequenceTensors], invariant_count: int) -> np.ndarray:
    columns = torch.full((sum(map(len, batch)), len(_VIEWS) * INVARIANT_COUNT + 1), torch.nan)
    for index, view in enumerate(_VIEWS):
        if has_view(batch[0], view):
            features = extract_features(batch, view)
            start = index * INVARIANT_COUNT
            columns[:, start : start + invariant_count] = features.invariants[features.mask][:, :invariant_count]
    if {"response", "response_grad"} <= batch[0].messages.keys():
        products = (
            normalize_rows(sequence.messages["response"]) * normalize_rows(sequence.messages["response_grad"])
            for sequence in batch
        )
        columns[:, -1] = torch.cat([product.sum(-1) for product in products])
    return columns.numpy()


def score_rows_with_classifier(features: np.ndarray, training_mask: np.ndarray, is_real: np.ndarray) -> np.ndarray:
    """Fit gradient-boosted trees on the training rows, and score the other rows.

    Args:
        features: `[row_count, feature_count]`, from `extract_row_features`.
        training_mask: `[row_count]`, true for the rows whose label the attacker knows.
        is_real: `[training_mask.sum()]`, those labels.

    Returns:
        `[row_count]` scores, NaN for the training rows.
    """
    from sklearn.ensemble import HistGradientBoostingClassifier

    features = features[:, ~np.isnan(features[training_mask]).all(0)]
    classifier = HistGradientBoostingClassifier(learning_rate=0.15, max_depth=4, max_bins=63, random_state=0)
    return _score_held_out(classifier, features, training_mask, is_real)


def score_documents_with_classifier(features: np.ndarray, training_mask: np.ndarray, labels: np.ndarray) -> np.ndarray:
    """Score a binary property of documents. They are too few for trees, so this fits a ridge classifier."""
    from sklearn.linear_model import RidgeClassifierCV

    return _score_held_out(RidgeClassifierCV(np.logspace(-3, 2, 6)), features, training_mask, labels)


def _score_held_out(classifier: Any, features: np.ndarray, training_mask: np.ndarray, labels: np.ndarray) -> np.ndarray:
    classifier.fit(features[training_mask], labels)
    scores = np.full(len(features), np.nan)
    scores[~training_mask] = classifier.decision_function(features[~training_mask])
    return scores


def _compute_norms(rows: torch.Tensor | None, row_count: int) -> np.ndarray:
    return np.full(row_count, np.nan) if rows is None else rows.double().norm(dim=-1).numpy()


def _score_novelty(norms: np.ndarray, frame_indices: np.ndarray) -> np.ndarray:
    """Detect replayed rows by their norm, which a rotation preserves.

    Returns:
        `[row_count]` scores, lower if an earlier frame has a row with a closer norm, and if that frame is recent.
    """
    order = norms.argsort(kind="stable")
    log_norms = np.log(norms[order] + 1e-300)
    frame_indices = frame_indices[order]
    min_costs = np.full(len(norms), 1e30)
    for offset in range(1, min(MAX_REPLAY_OFFSET + 1, len(norms))):
        norm_differences = log_norms[offset:] - log_norms[:-offset] + NORM_ROUNDING_ERROR
        frame_differences = frame_indices[offset:] - frame_indices[:-offset]
        for row_slice, ages in ((slice(offset, None), frame_differences), (slice(-offset), -frame_differences)):
            costs = np.where(ages > 0, norm_differences * np.maximum(ages, RECENT_FRAME_COUNT) ** 2, np.inf)
            min_costs[row_slice] = np.fmin(min_costs[row_slice], costs)
    return np.where(np.isnan(norms), np.nan, np.log(min_costs)[order.argsort()])
