"""The current guess at every token, and how well its predicted rows match the observed ones."""

import math

import torch
from torch import Tensor
from torch.nn.functional import normalize

from splitaudit.attacks.nearest import find_nearest_tokens
from splitaudit.attacks.standard.first_tokens import find_sink_drift
from splitaudit.attacks.standard.likelihood import (
    compute_angular_error,
    compute_log_likelihood_ratio,
    compute_residual_alignment,
)
from splitaudit.attacks.standard.settings import StandardSettings
from splitaudit.attacks.standard.shortlist import find_shortlist
from splitaudit.attacks.standard.token_index import MatchScore
from splitaudit.models.candidate_forward import CandidateForward, RaggedLayout

TEMPERATURE_SAMPLE_SIZE = 256
# The median absolute value of a standard normal variable.
NORMAL_MEDIAN_DEVIATION = 0.6745


class ReconstructionState:
    """Every tensor has one entry for each row of `activation`, which is `[row_count, hidden_size]`."""

    def __init__(
        self,
        layout: RaggedLayout,
        activation: Tensor,
        scorer: CandidateForward,
        match_score: MatchScore,
        settings: StandardSettings,
    ) -> None:
        self.layout = layout
        self.activation = activation
        self.replace_scorer(scorer)
        self.match_score = match_score
        self.settings = settings
        self.first_mask = layout.index_in_sequence == 0
        projections = match_score.project_rows(activation)
        self._sink_mask, self._sink_basis = find_sink_drift(
            projections, activation, self.first_mask, settings.first_token
        )
        self.observed = self._remove_sink_drift(layout.rows, projections)
        self.shortlist = find_shortlist(self.observed, match_score.keys, settings.search.shortlist_size)
        self.token_ids = self.shortlist[:, 0].clone()
        self.residual = torch.zeros_like(self.observed)
        self.error = self.observed.new_zeros(len(activation))
        # Fine-tuning can make a row worse, so a token keeps the lowest error that any earlier weights gave it.
        self.best_previous_error = torch.full_like(self.error, math.inf)
        # Under noise: the cosine of an observed row with its clean value, and the weight of its evidence.
        self.signal_scale = 1.0
        self.inverse_temperature = settings.likelihood.inverse_temperature
        self.candidate_forward_count = 0

    def replace_scorer(self, scorer: CandidateForward) -> None:
        self.scorer = scorer
        self._trunks = scorer.create_trunk_cache(self.layout)

    @property
    def median_error(self) -> float:
        return float(self.error[~self.first_mask].median())

    @property
    def is_noisy(self) -> bool:
        return self.median_error > self.settings.likelihood.noisy_error

    @property
    def outlier_threshold(self) -> float:
        settings, median = self.settings.likelihood, self.median_error
        threshold = max(settings.outlier_error, settings.min_outlier_factor * median)
        return min(threshold, settings.max_outlier_factor * median, (1 + median) / 2)

    def update_rows(self, row_mask: Tensor) -> None:
        """Predict these rows from the current tokens, and update their residuals and errors."""
        rows = (row_mask & ~self.first_mask).nonzero()[:, 0]
        if len(rows):
            predicted = self._predict_rows(rows, self.token_ids[rows])
            cosine = (self.observed[rows] * predicted).sum(-1)
            self.residual[rows] = self.observed[rows] / self.signal_scale - predicted
            self.error[rows] = compute_angular_error(cosine).minimum(self.best_previous_error[rows])

    def update_all_rows(self) -> None:
        """Update every row, and estimate the noise level again."""
        self.signal_scale = 1.0
        self.inverse_temperature = self.settings.likelihood.inverse_temperature
        self.update_rows(~self.first_mask)
        if self.is_noisy:
            self.signal_scale = math.sqrt(max(1 - self.median_error, 1e-3))
            self.residual += self.observed * (1 / self.signal_scale - 1) * ~self.first_mask[:, None]
            self.inverse_temperature = max(self.inverse_temperature, self._measure_inverse_temperature())

    def score_candidates(self, rows: Tensor, candidate_ids: Tensor, query_mask: Tensor) -> Tensor:
        """Return the log-likelihoods of `[len(rows), candidate_count]` candidates, and -inf outside `query_mask`."""
        log_likelihoods = self.error.new_full(candidate_ids.shape, -math.inf)
        if query_mask.any():
            query_rows = rows[:, None].expand_as(candidate_ids)[query_mask]
            cosine = (self.observed[query_rows] * self._predict_rows(query_rows, candidate_ids[query_mask])).sum(-1)
            log_likelihoods[query_mask] = self.compute_log_likelihood(compute_angular_error(cosine))
            self.candidate_forward_count += len(query_rows)
        return log_likelihoods

    def compute_log_likelihood(self, error: Tensor) -> Tensor:
        return compute_log_likelihood_ratio(error, self.inverse_temperature)

    def compute_alignment(self, rows: Tensor, candidate_ids: Tensor) -> Tensor:
        observed = self.observed[rows] / self.signal_scale
        residual_scale = math.sqrt(self.settings.likelihood.inverse_temperature / self.inverse_temperature)
        return compute_residual_alignment(
            self.match_score.keys, observed, self.residual[rows], self.token_ids[rows], candidate_ids, residual_scale
        )

    def find_residual_candidates(self, rows: Tensor, count: int) -> Tensor:
        """The residual has the context removed, so it finds tokens that the row alone did not."""
        keys = self.match_score.keys
        queries = keys[self.token_ids[rows]] + self.settings.search.residual_weight * self.residual[rows]
        return find_nearest_tokens(queries, keys, count)

    def _predict_rows(self, rows: Tensor, candidate_ids: Tensor) -> Tensor:
        activations = self.scorer.compute_candidate_activations(
            self.layout, self.token_ids, rows, candidate_ids, self._trunks
        )
        return self._remove_sink_drift(rows, self.match_score.project_rows(activations))

    def _remove_sink_drift(self, rows: Tensor, projections: Tensor) -> Tensor:
        if not len(self._sink_basis):
            return projections
        adjusted = normalize(projections - projections @ self._sink_basis.T @ self._sink_basis)
        return adjusted.where(self._sink_mask[rows, None], projections)

    def _measure_inverse_temperature(self) -> float:
        """Drift points toward a token's nearest alternatives and white noise does not, so noise is better evidence."""
        all_keys = self.match_score.keys
        later_rows = (~self.first_mask).nonzero()[:, 0]
        rows = later_rows[:: len(later_rows) // TEMPERATURE_SAMPLE_SIZE + 1]
        keys = all_keys[self.token_ids[rows]].float()
        steps = all_keys[find_nearest_tokens(keys, all_keys, 5)[:, 1:]].float() - keys[:, None]
        cosines = torch.cosine_similarity(steps, self.residual[rows, None], dim=-1)
        deviation = cosines.abs().median() / NORMAL_MEDIAN_DEVIATION
        estimate = min(float(1 / (2 * deviation.square())), keys.shape[1] / 2)
        return estimate * self.settings.likelihood.noisy_temperature_scale
