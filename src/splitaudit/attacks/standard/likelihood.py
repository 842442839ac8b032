"""From the angle between an observed row and a predicted one to a log-likelihood and a confidence."""

import math

import torch
from torch import Tensor

from splitaudit.attacks.standard.token_index import compute_key_cosines

# A smaller error is only rounding.
MIN_ERROR = 1e-4


def compute_angular_error(cosine: Tensor) -> Tensor:
    """Return the squared sine: the fraction of a row that the prediction leaves unexplained."""
    return 1 - cosine.clamp(0, 1).square() + MIN_ERROR


def compute_chance_cosine(keys: Tensor) -> float:
    """Return the expected cosine of pure noise with the nearest of `[..., key_count, width]` keys."""
    return math.sqrt(2 * math.log(keys.shape[-2]) / keys.shape[-1])


def compute_log_likelihood_ratio(error: Tensor, inverse_temperature: float) -> Tensor:
    """The ratio is against an unrelated row. The noise level is integrated out, so the tails are heavy."""
    return -inverse_temperature * error.log()


def compute_confidence(margin: Tensor, log_likelihood: Tensor, hypothesis_count: int) -> Tensor:
    """Return the best token's probability against the runner-up, and against a chance match among the hypotheses."""
    return 1 / (1 + (-margin).exp() + (math.log(hypothesis_count) - log_likelihood).exp())


def select_best_candidate(
    candidate_ids: Tensor, cosines: Tensor, keys: Tensor, log_prior: Tensor | float = 0.0
) -> tuple[Tensor, Tensor]:
    """Choose among `[row_count, candidate_count]` candidates by their `cosines` with `keys` alone.

    Returns:
        The token ids and their confidences, each `[row_count]`.
    """
    log_likelihoods = compute_log_likelihood_ratio(compute_angular_error(cosines), keys.shape[1] / 6)
    top = (log_likelihoods + log_prior).masked_fill(mark_duplicates(candidate_ids), -math.inf).topk(2)
    best_indices = top.indices[:, :1]
    margin = top.values[:, 0] - top.values[:, 1]
    confidence = compute_confidence(margin, log_likelihoods.gather(1, best_indices)[:, 0], len(keys))
    return candidate_ids.gather(1, best_indices)[:, 0], confidence


def compute_residual_alignment(
    keys: Tensor, observed: Tensor, residual: Tensor, token_ids: Tensor, candidate_ids: Tensor, residual_scale: float
) -> Tensor:
    """Measure how strongly each row's residual points from its token's key to each candidate's.

    The main term is the geometric mean of the residual's cosine with that step and the fraction of the step that it
    covers. The second term penalizes candidates that are far from the row itself.

    Args:
        observed: `[row_count, feature_count]`, like `residual`.
        token_ids: `[row_count]`, the current tokens.
        candidate_ids: `[row_count, candidate_count]`, which is also the shape of the result.
        residual_scale: Discounts the residual's norm under noise, which points toward no candidate.
    """
    queries = torch.stack([keys[token_ids].float(), residual, observed], 1)
    cosines = compute_key_cosines(keys, queries, torch.cat([token_ids[:, None], candidate_ids], 1))
    key_gain, residual_gain, row_gain = (cosines[..., 1:] - cosines[..., :1]).unbind(1)
    step_length = (-2 * key_gain).clamp_min(1e-3).sqrt()
    residual_norm = residual_scale * residual.norm(dim=-1, keepdim=True).clamp_min(1e-6)
    alignment = residual_gain / (step_length**3 * residual_norm).sqrt() + 0.3 * row_gain / step_length**2
    return alignment.masked_fill(candidate_ids == token_ids[:, None], -math.inf)


def mark_duplicates(token_ids: Tensor) -> Tensor:
    """Mark each entry of `[row_count, candidate_count]` that also occurs earlier in its row."""
    values, order = token_ids.sort(stable=True)
    is_repeat = torch.cat([torch.zeros_like(values[:, :1], dtype=torch.bool), values.diff() == 0], 1)
    return torch.empty_like(is_repeat).scatter_(1, order, is_repeat)
