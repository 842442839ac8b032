"""Recover each sequence's first token, whose row has no context and so can be looked up in a table.

Fine-tuning can shift all first rows by more than tokens differ. The shift is estimated from the sequences that start
with *other* tokens, so no error confirms itself, and documents that all start alike keep their signal. Later rows do
not help: they drift in the way that another first token would move them.
"""

import torch
from torch import Tensor
from torch.nn.functional import normalize, one_hot

from splitaudit.attacks.nearest import find_nearest_tokens
from splitaudit.attacks.standard.likelihood import select_best_candidate
from splitaudit.attacks.standard.settings import FirstTokenSettings
from splitaudit.attacks.standard.token_index import MatchScore, compute_key_cosines

# Estimating the shift takes time cubic in the number of rows.
MAX_ROWS_PER_ESTIMATE = 512


def recover_first_tokens(
    activation: Tensor, index: MatchScore, case_classes: Tensor, settings: FirstTokenSettings
) -> tuple[Tensor, Tensor]:
    """Return the token ids and the confidences of `[sequence_count, hidden_size]` first rows.

    Args:
        case_classes: `[vocabulary_size]`, each token's class by its leading space and letter case.
    """
    chunks = activation.chunk(-(-len(activation) // MAX_ROWS_PER_ESTIMATE))
    results = [_recover_chunk(index.project_rows(chunk), index.keys, case_classes, settings) for chunk in chunks]
    return torch.cat([token_ids for token_ids, _ in results]), torch.cat([confidence for _, confidence in results])


def find_sink_drift(
    projections: Tensor, activation: Tensor, first_mask: Tensor, settings: FirstTokenSettings
) -> tuple[Tensor, Tensor]:
    """A later row that is an attention sink has the first rows' shift, which would hide its token.

    Returns:
        The `[row_count]` mask of those rows, and an orthonormal `[direction_count, feature_count]` basis of the shift.
    """
    max_entries = activation.float().abs().amax(-1)
    sink_mask = (max_entries > settings.min_sink_ratio * max_entries[~first_mask].median()) & ~first_mask
    if not sink_mask.any():
        return sink_mask, projections[:0]
    return sink_mask, torch.linalg.svd(projections[first_mask], full_matrices=False).Vh[:2]


def compute_case_prior(case_classes: Tensor, unique_tokens: Tensor, weights: Tensor) -> Tensor:
    """Return `[len(unique_tokens), class_count]` log-odds of each class, estimated from the other first tokens.

    Documents tend to start alike in spacing and case, which is all that distinguishes "In" from " In".
    """
    frequencies = (case_classes.bincount() / len(case_classes)).clamp_min(1e-9)
    counts = one_hot(case_classes[unique_tokens], len(frequencies)) * weights[:, None]
    return ((counts.sum(0) - counts) / frequencies + 2).log()


def _recover_chunk(
    projections: Tensor, keys: Tensor, case_classes: Tensor, settings: FirstTokenSettings
) -> tuple[Tensor, Tensor]:
    nearest_ids = find_nearest_tokens(projections, keys, settings.shortlist_size)
    centered_ids = find_nearest_tokens(projections - projections.mean(0), keys, settings.shortlist_size // 4)
    candidate_ids = torch.cat([nearest_ids, centered_ids], 1)
    cosines = compute_key_cosines(keys, projections, candidate_ids)
    token_ids, confidence = select_best_candidate(candidate_ids, cosines, keys)
    for _ in range(settings.iteration_count):
        # Each distinct token counts once, weighted by its confidence.
        unique_tokens, inverse_indices = token_ids.unique(return_inverse=True)
        averaging = one_hot(inverse_indices).T / inverse_indices.bincount()[:, None]
        weights = (averaging @ confidence.square()).clamp_min(1e-3)
        token_keys = keys[token_ids].float()
        residuals = projections - token_keys * (projections * token_keys).sum(-1, keepdim=True)
        shift = _predict_shift(normalize(averaging @ projections), averaging @ residuals, weights, settings)
        class_prior = compute_case_prior(case_classes, unique_tokens, weights)[inverse_indices]
        log_prior = settings.case_prior_weight * class_prior.gather(1, case_classes[candidate_ids])
        cosines = compute_key_cosines(keys, normalize(projections - shift[inverse_indices]), candidate_ids)
        token_ids, confidence = select_best_candidate(candidate_ids, cosines, keys, log_prior)
    return token_ids, confidence


def _predict_shift(rows: Tensor, residuals: Tensor, weights: Tensor, settings: FirstTokenSettings) -> Tensor:
    """Return each token's residual as a Gaussian process predicts it from the other tokens alone."""
    local_covariance = settings.local_drift_variance * torch.exp(2 * (rows @ rows.T - 1))
    precision = torch.linalg.inv(settings.shared_drift_variance + local_covariance + torch.diag(1 / weights))
    return residuals - precision @ residuals / precision.diagonal()[:, None]
