"""Inverting a fixed rotation or scaling of the activations, from known plaintext."""

import torch
from torch import Tensor

from splitaudit.attacks.base import Knowledge, Traffic
from splitaudit.attacks.linear import normalize_rows

# Penalties on the map's deviation from a rotation. The smallest also allows scaling.
RIDGE_PENALTIES = (1e6, 1e-1, 1e-3)
# If the mean cosine on the validation rows does not exceed this value, no fixed map explains the traffic.
MIN_VALIDATION_COSINE = 0.3


def find_alignment(known_traffic: Traffic, token_ids: Tensor, knowledge: Knowledge) -> Tensor | None:
    """Fit the linear map from the observed activations to the public model's coordinates.

    Args:
        known_traffic: Traffic with an `activation` message. Every fourth sequence validates the fit.
        token_ids: `[row_count]`, the plaintext of `known_traffic`.

    Returns:
        A `[width, width]` matrix, or None if there are no validation rows or no map fits them.
    """
    layout = known_traffic.layout
    observed = normalize_rows(known_traffic.messages["activation"])
    expected = normalize_rows(knowledge.scorer.forward(layout, token_ids))
    validation_mask = (layout.sequence % 4 == 1) & (layout.index_in_sequence > 0)
    if not validation_mask.any():
        return None

    def compute_validation_cosine(penalty: float) -> float:
        mapping = _fit_mapping(observed[~validation_mask], expected[~validation_mask], penalty)
        predicted = observed[validation_mask] @ mapping
        reference = expected[validation_mask]
        return float(torch.cosine_similarity(predicted - predicted.mean(0), reference - reference.mean(0)).mean())

    best_cosine, best_penalty = max((compute_validation_cosine(penalty), penalty) for penalty in RIDGE_PENALTIES)
    return _fit_mapping(observed, expected, best_penalty) if best_cosine > MIN_VALIDATION_COSINE else None


def _fit_mapping(observed: Tensor, expected: Tensor, penalty: float) -> Tensor:
    """Solve the orthogonal Procrustes problem, and add a ridge regression on its residual."""
    left, _, right = torch.linalg.svd(observed.T @ expected)
    rotation = left @ right
    gram = observed.T @ observed
    gram.diagonal().add_(penalty * gram.trace() / len(gram) + 1e-12)
    return rotation + torch.linalg.solve(gram, observed.T @ (expected - observed @ rotation))
