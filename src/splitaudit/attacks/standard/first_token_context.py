"""Infer a first token from the rows after it. Noise in proportion to a row's norm hides the large first row."""

import math

import torch
from torch import Tensor
from torch.nn.functional import normalize

from splitaudit.attacks.base import Knowledge
from splitaudit.attacks.linear import compute_whitening_matrix, normalize_rows, normalize_trace
from splitaudit.attacks.standard.first_token_prior import SEQUENCES_PER_BATCH, FirstTokenPrior
from splitaudit.attacks.standard.likelihood import MIN_ERROR
from splitaudit.attacks.standard.precompute import get_first_rows, get_second_row_index
from splitaudit.attacks.standard.settings import FirstTokenSettings
from splitaudit.attacks.standard.state import NORMAL_MEDIAN_DEVIATION, ReconstructionState
from splitaudit.models.candidate_forward import RaggedLayout


def infer_first_tokens_from_context(
    state: ReconstructionState, sequence_mask: Tensor, confidence: Tensor, knowledge: Knowledge
) -> tuple[Tensor, Tensor]:
    """Return the first token id and its confidence, for each sequence in the `[sequence_count]` mask.

    Args:
        confidence: `[sequence_count]`, that of each current first token.
    """
    layout, settings = state.layout, state.settings.first_token
    # Hidden first rows all look up the same few tokens, which must not count.
    confidence = confidence * (confidence >= settings.min_confidence)
    prior = FirstTokenPrior(knowledge, layout, state.token_ids, confidence, settings)
    search = _ContextSearch(state, knowledge)
    sequences = sequence_mask.nonzero()[:, 0]
    results = [search.find_finalists(batch, prior) for batch in sequences.split(SEQUENCES_PER_BATCH)]
    candidate_ids, residuals = (torch.cat(part) for part in zip(*results, strict=True))
    token_ids = state.token_ids.clone()
    log_peaks = _compute_log_peaks(state.activation[layout.starts[sequences]])
    peak_residuals = log_peaks[:, None] - _compute_log_peaks(get_first_rows(knowledge)[candidate_ids])
    # Drift can imitate another first token in every later row, so the first choice rests on the second row alone.
    evidence = search.score_residuals(sequences, residuals[:, :, :1]) * settings.initial_evidence_scale
    for _ in range(settings.context_drift_iteration_count):
        probability, best_indices = (evidence + prior.score_candidates(sequences, candidate_ids)).softmax(1).max(1)
        best = (torch.arange(len(sequences), device=sequences.device), best_indices)
        best_ids = candidate_ids[best]
        token_ids[layout.starts[sequences]], confidence[sequences] = best_ids, probability
        prior = FirstTokenPrior(knowledge, layout, token_ids, confidence, settings)
        drift = estimate_position_drift(residuals[best], best_ids, settings.drift_smoothing)
        evidence = search.score_residuals(sequences, (residuals - drift[:, None]) * residuals.any(-1, keepdim=True))
        evidence += score_peak_residuals(peak_residuals, best_indices, best_ids, settings)
    return best_ids, settings.max_context_confidence * probability


def score_peak_residuals(residuals: Tensor, indices: Tensor, first_ids: Tensor, settings: FirstTokenSettings) -> Tensor:
    """Return nats for `[sequence_count, candidate_count]` errors in the logarithm of a first row's largest entry.

    A quantizer keeps that entry as its scale. The errors' center and spread are those of the current candidates, which
    have the `[sequence_count]` `indices` and `first_ids`. Each distinct token counts once.
    """
    _, inverse_indices, counts = first_ids.unique(return_inverse=True, return_counts=True)
    current = residuals.gather(1, indices[:, None])[:, 0]
    order = inverse_indices.argsort(stable=True)
    sample = current[order[counts.cumsum(0) - counts]]
    if len(sample) < settings.min_peak_token_count:
        return torch.zeros_like(residuals)
    deviation = (sample - sample.median()).abs().median() / NORMAL_MEDIAN_DEVIATION + settings.min_peak_deviation
    degrees = settings.peak_degrees_of_freedom
    return -(degrees + 1) / 2 * (((residuals - sample.median()) / deviation).square() / degrees).log1p()


def _compute_log_peaks(rows: Tensor) -> Tensor:
    return rows.abs().amax(-1).float().clamp_min(1e-30).log()


def estimate_position_drift(residuals: Tensor, first_ids: Tensor, smoothing: float) -> Tensor:
    """Average `[sequence_count, position_count, width]` residuals over the sequences with *other* `first_ids`.

    A token's own sequences are left out, so that an error cannot confirm itself. The result has the same shape.
    """
    _, inverse_indices, counts = first_ids.unique(return_inverse=True, return_counts=True)
    sums = residuals.new_zeros(len(counts), *residuals.shape[1:]).index_add_(0, inverse_indices, residuals)
    weights = counts.sqrt()[:, None, None]
    sums /= weights
    return ((sums.sum(0) - sums) / (weights.sum() - weights + smoothing))[inverse_indices]


class _ContextSearch:
    """Compares rows by the covariance of the traffic's residuals. The match score suppresses context instead."""

    def __init__(self, state: ReconstructionState, knowledge: Knowledge) -> None:
        self.state, self.settings = state, state.settings.first_token
        self.index = get_second_row_index(knowledge)
        residuals = state.residual[~state.first_mask]
        # Drift depends on the token. Rows near a start are left out, as they hold the error of its first token.
        is_far = state.layout.index_in_sequence > self.settings.context_position_count
        unique_ids, inverse_indices = state.token_ids.unique(return_inverse=True)
        sums = (self.settings.token_drift_smoothing * residuals.mean(0)).repeat(len(unique_ids), 1)
        sums.index_add_(0, inverse_indices[is_far], state.residual[is_far])
        counts = inverse_indices[is_far].bincount(minlength=len(unique_ids)) + self.settings.token_drift_smoothing
        self.targets = state.observed / state.signal_scale - (sums / counts[:, None])[inverse_indices]
        residuals = normalize(residuals - residuals.mean(0))
        covariance = residuals.T @ residuals
        covariance.diagonal().add_(self.settings.covariance_smoothing)
        self.whitening = compute_whitening_matrix(normalize_trace(covariance))
        # Sequences that continue alike share their drift, so together they are worth about one observation.
        sequences = torch.arange(len(state.layout.lengths), device=residuals.device)
        rows = self._get_prefix_rows(sequences, self.settings.context_position_count)[:, 1:]
        _, prefix_indices, prefix_counts = state.token_ids[rows].unique(dim=0, return_inverse=True, return_counts=True)
        repeat_counts = prefix_counts[prefix_indices].clamp_max(self.settings.max_repeat_count)
        self.evidence_weights = self.settings.context_evidence_weight / repeat_counts

    def find_finalists(self, sequences: Tensor, prior: FirstTokenPrior) -> tuple[Tensor, Tensor]:
        """Return `[len(sequences), finalist_count]` first token ids, and their `compute_residuals`."""
        state, settings, keys = self.state, self.settings, self.index.keys
        starts = state.layout.starts[sequences]
        log_prior = prior.compute_log_prior(sequences) + prior.compute_bigram_scores(sequences)
        second_rows = normalize_rows(state.activation[starts + 1])
        candidate_ids = reference_ids = log_prior.topk(settings.context_prior_count).indices
        scores = self.score_residuals(sequences, self.compute_residuals(sequences, candidate_ids, 1))
        scores += log_prior.gather(1, candidate_ids)
        # Each iteration looks up the difference between the second row and its value after the reference tokens.
        for _ in range(settings.context_iteration_count):
            reference = normalize_rows(self.predict_rows(sequences, reference_ids, 1)[:, :, 0]).mean(1)
            overlap = (second_rows * reference).sum(-1, keepdim=True)
            difference = second_rows - reference * overlap / reference.square().sum(-1, keepdim=True)
            reference_key = keys[reference_ids].float().mean(1)
            queries = self.index.project_rows(difference) + settings.context_reference_weight * reference_key
            pool_scores = log_prior + settings.context_key_weight * (queries.to(keys.dtype) @ keys.T).float()
            count = min(settings.context_candidate_count, len(keys) - candidate_ids.shape[1])
            new_ids = pool_scores.scatter_(1, candidate_ids, -math.inf).topk(count).indices
            new_scores = self.score_residuals(sequences, self.compute_residuals(sequences, new_ids, 1))
            new_scores += log_prior.gather(1, new_ids)
            candidate_ids, scores = torch.cat([candidate_ids, new_ids], 1), torch.cat([scores, new_scores], 1)
            reference_ids = candidate_ids.gather(1, scores.topk(2).indices)
        scores[:, 0] = math.inf
        candidate_ids = candidate_ids.gather(1, scores.topk(settings.context_finalist_count).indices)
        return candidate_ids, self.compute_residuals(sequences, candidate_ids, settings.context_position_count)

    def predict_rows(self, sequences: Tensor, first_ids: Tensor, count: int) -> Tensor:
        """Return `[*first_ids.shape, count, hidden_size]`: the rows after `[len(sequences), candidate_count]` ids."""
        layout = self.state.layout
        rows = self._get_prefix_rows(sequences, count)[:, None].expand(-1, first_ids.shape[1], -1)
        token_ids = self.state.token_ids[rows]
        token_ids[..., 0] = first_ids
        prefixes = RaggedLayout(torch.full_like(first_ids.flatten(), count + 1), layout.positions[rows].flatten())
        return self.state.scorer.forward(prefixes, token_ids.flatten()).unflatten(0, token_ids.shape)[:, :, 1:]

    def compute_residuals(self, sequences: Tensor, first_ids: Tensor, count: int) -> Tensor:
        """Return `[*first_ids.shape, count, width]`: the whitened residuals of the later rows, or 0 for padding."""
        state = self.state
        rows = self._get_prefix_rows(sequences, count)[:, None, 1:]
        predicted = state.match_score.project_rows(self.predict_rows(sequences, first_ids, count))
        residuals = (self.targets[rows] - predicted) @ self.whitening
        return residuals * ~state.first_mask[rows, None]

    def score_residuals(self, sequences: Tensor, residuals: Tensor) -> Tensor:
        """Map `[len(sequences), candidate_count, position_count, width]` to each candidate's log-likelihood."""
        width = residuals.shape[-1]
        inverse_temperature = self.evidence_weights[sequences, None] * width / 2
        return -inverse_temperature * (residuals.square().sum(-1) + MIN_ERROR * width).log().sum(-1)

    def _get_prefix_rows(self, sequences: Tensor, count: int) -> Tensor:
        """Return `[len(sequences), count + 1]` row indices. A shorter sequence is padded with its first row."""
        layout = self.state.layout
        offsets = torch.arange(count + 1, device=sequences.device)
        return layout.starts[sequences, None] + offsets * (offsets < layout.lengths[sequences, None])
